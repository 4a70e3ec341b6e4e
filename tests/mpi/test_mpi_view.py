"""Joined collective mounts have one view of the files that are not flushed yet."""

import contextlib
import ctypes
import errno
import mmap
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from mpi_helpers import PATIENCE, flush, report_of, tree_of

from helpers import errno_of, running, start_python
from mounting import node_mounter
from rig import make_file, make_samples, run_stoker, wait_for
from rig.mpi import joined
from turns import contents_of, describe, edit, outcome_of, random_action, save

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", "1")))
STEPS = 15 * len(SEEDS)
LARGE_SET = 600
LIBC = ctypes.CDLL(None)  # Python's own maps keep a descriptor
LIBC.mmap.restype = ctypes.c_void_p
TENSOR = b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
READ = "import sys; print(open(sys.argv[1]).read())"

each_freshness = pytest.mark.parametrize("freshness", [(), ("--stable", "run")], ids=["strict", "stable"])


@pytest.fixture
def clients():
    """Outlasts the mounts, if it is asked for before them."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def cluster_of(share, clients, mount, scratch):
    """Gives the nodes, and the directory `run` on each. All have cached its one file, `old`.

    Each has the share at the same path, through a client of its own that caches names and attributes.
    """
    mount_as_node = node_mounter(mount, scratch)
    share.set(latency_ms=0, bandwidth=0, cache_seconds=30)
    (share.disk / "run").mkdir()
    (share.disk / "run/old").write_text("old")

    def start_node(number, flags, prefix):
        client = clients.enter_context(share.second_client(scratch / f"client{number}"))
        node = mount_as_node(client.path, *flags, prefix=prefix)
        node.client = client
        return node

    def start(count, *flags, names=("old",), prefix=()):
        flags = "--writes", "collective", "--drain-timeout", "10", "--ttl", "8", *flags
        cluster = [start_node(number, flags, prefix) for number in range(count)]
        tops = [node.path / "run" for node in cluster]
        assert all(sorted(os.listdir(top)) == [*names] and (top / "old").read_text() == "old" for top in tops)
        return cluster, tops

    return start


@contextlib.contextmanager
def following(cluster):
    with joined(cluster), flush(cluster, "--follow") as follower:
        yield
        wait_for(lambda: not any(node.status()["dirty_changes"] for node in cluster), "the last round")
        follower.process.send_signal(signal.SIGUSR1)
        assert report_of(follower)["conflicts"] == 0


@contextlib.contextmanager
def waiting_reader(path):
    with running(start_python(READ, path)) as reader:
        with pytest.raises(subprocess.TimeoutExpired):
            reader.wait(0.5)
        yield reader


def restart(node):
    before = node.status()["pid"]
    os.kill(before, signal.SIGKILL)
    wait_for(lambda: str(before) not in run_stoker("status", node.path, "--json").stdout, "a successor")


# Against a plain directory


# With no flusher but `share`, changes pile up until one is waited for.
@pytest.mark.parametrize(
    ("flags", "habits", "start"),
    [
        ((), {}, following),
        (("--stable", "run"), {}, joined),
        (("--allow-other",), {"own_inodes": True}, joined),
    ],
    ids=["strict", "stable", "renumbered"],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_nodes_that_take_turns_see_what_one_directory_shows(
    cluster_of, share, scratch, flags, habits, start, seed
):
    share.set(**habits)
    cluster, tops = cluster_of(3, *flags)
    plain = shutil.copytree(share.disk / "run", scratch / "plain")
    rng, history = random.Random(f"{flags}{seed}"), []
    with start(cluster):
        for turn in range(300):
            (words, action), node = random_action(rng), rng.randrange(len(tops))
            history.append(f"{node}: {words}")
            if start is joined and turn % 100 == 50:
                history.append(f"{node}: restart")
                restart(cluster[node])
            assert outcome_of(action, tops[node]) == outcome_of(action, plain), "\n".join(history[-100:])
    report = report_of(flush(cluster))
    assert report["conflicts"] == 0 and contents_of(share.disk / "run") == contents_of(plain)


# What waits


@each_freshness
@pytest.mark.usefixtures("patient_peers")
def test_savers_look_at_each_others_files_and_wait_for_no_round(cluster_of, share, freshness):
    cluster, tops = cluster_of(3, *freshness)
    with joined(cluster):
        for size in 10, 20:
            for rank, top in enumerate(tops):
                (top / "last").mkdir(exist_ok=True)
                assert os.access(top / "last/.metadata", os.R_OK) == (size == 20)
                (top / f"last/shard{rank}").write_bytes(bytes(size))
            assert {path.name: path.stat().st_size for path in (tops[0] / "last").glob("shard*")} == {
                f"shard{rank}": size for rank in range(3)
            }
            (tops[0] / "last/.metadata").unlink(missing_ok=True)
            save(tops[0] / "last/.metadata", b"%d" % size)
        (tops[0] / "last").rename(tops[0] / "step-2")
        (tops[1] / "old").unlink()
        for top in tops:
            assert (
                os.listdir(top) == ["step-2"] and not (top / "last").exists() and not (top / "old").exists()
            )
        assert tree_of(share.disk / "run") == {"old": b"old"}
        report_of(flush(cluster))
        saved = {"step-2/.metadata": b"20", **{f"step-2/shard{rank}": bytes(20) for rank in range(3)}}
        assert all(tree_of(top) == saved for top in [share.disk / "run", *tops])


def test_a_file_keeps_its_number_between_stat_and_open(cluster_of, scratch):
    cluster, (here, there) = cluster_of(2)
    with following(cluster):
        for step in range(3):
            (here / "model").write_text(f"step {step}")
            subprocess.run(["cp", there / "model", scratch / "copy"], check=True)
            assert (scratch / "copy").read_text() == f"step {step}"


@pytest.mark.usefixtures("patient_peers")
def test_share_alone_runs_the_rounds_that_are_waited_for_and_no_others(cluster_of, share):
    cluster, (here, there) = cluster_of(2)
    with joined(cluster) as job:
        for before, text in ("old", "new"), ("new", "newer"):
            (here / "old").write_text(text)
            restart(cluster[0])
            assert (there / "old").stat().st_size == len(text)
            assert (share.disk / "run/old").read_text() == before
            assert (there / "old").read_text() == text
        job.process.send_signal(signal.SIGUSR1)
        report_of(job)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("patient_peers")
@pytest.mark.parametrize("is_renamed", [False, True], ids=["closed", "renamed"])
def test_a_file_that_stays_open_is_seen_neither_old_nor_torn(cluster_of, share, is_renamed):
    cluster, (here, there) = cluster_of(2, "--drain-timeout", PATIENCE)
    with joined(cluster):
        with (here / ("temporary" if is_renamed else "old")).open("wb", buffering=0) as file:
            file.write(b"half")
            if is_renamed:
                (here / "temporary").rename(here / "old")
            else:
                os.close(os.dup(file.fileno()))
            assert errno_of((there / "old").read_bytes) == errno.EIO
            assert (there / "old").stat().st_size == 4
            assert (share.disk / "run/old").read_text() == "old"
            file.write(b" and half")
        assert (there / "old").read_text() == "half and half"


def test_a_directory_that_goes_from_a_store_goes_on_all_nodes(cluster_of, share, scratch):
    make_file(scratch / "x.safetensors", 0).write_bytes(len(TENSOR).to_bytes(8, "little") + TENSOR + b"x")
    run_stoker("import", scratch / "x.safetensors", share.disk / "run/store", check=True)
    make_samples(share.disk / "run/store", LARGE_SET, 2, classes=1)
    cluster, (here, there) = cluster_of(2, "--stable", "run", "--ttl", 60, names=["old", "store"])
    with joined(cluster):
        for path in (there / "store/train/class0000").iterdir():
            path.stat()
        time.sleep(1)  # then the kernel asks again, and is told of a large set
        assert (there / "store/train/class0000").is_dir()
        (here / "store/train").rename(here / "store/moved")
        assert not (there / "store/train/class0000").exists()
        assert (there / "store/moved/class0000").is_dir()
        shutil.rmtree(here / "store/moved")
        assert not (there / "store/moved").exists()


def test_an_edit_shows_under_the_files_other_name(cluster_of, share):
    cluster, (here, there) = cluster_of(2, "--stable", "run")
    os.link(share.disk / "run/old", share.disk / "run/other")
    for node in cluster:
        run_stoker("refresh", node.path, check=True)
    with following(cluster):
        assert (there / "other").read_text() == "old"
        edit(here / "old", b"new")
        assert (there / "other").read_text() == "new"


@each_freshness
def test_nodes_rename_side_by_side_while_they_read_each_other(cluster_of, share, freshness):
    share.set(keeps_open_files=True)
    cluster, tops = cluster_of(2, *freshness)
    saved, faults = [0, 0], []

    def work(rank):
        for step in range(1, STEPS + 1):
            (tops[rank] / f"temporary{rank}").write_text(str(step))
            (tops[rank] / f"temporary{rank}").rename(tops[rank] / f"shard{rank}")
            saved[rank] = step
            least = saved[1 - rank]
            seen = outcome_of(lambda top: int((top / f"shard{1 - rank}").read_text()), tops[rank])
            if least and (isinstance(seen, str) or seen < least):
                faults.append((seen, least))

    with following(cluster):
        threads = [threading.Thread(target=work, args=(rank,)) for rank in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert saved == [STEPS, STEPS] and not faults


# Joining, losses and restarts


def test_what_was_staged_before_the_join_is_seen(cluster_of):
    cluster, (here, there) = cluster_of(2, "--stable", "run")
    (here / "old").write_text("new")
    (here / "more").write_text("more")
    with following(cluster):
        assert tree_of(there) == {"old": b"new", "more": b"more"}


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGUSR1], ids=["killed", "ended"])
@pytest.mark.usefixtures("patient_peers")
def test_a_use_waits_without_ranks_and_through_restarts(cluster_of, ending):
    cluster, (here, there) = cluster_of(2, "--stable", "run")
    with joined(cluster) as job:
        restart(cluster[0])
        (here / "old").write_text("new")
        for pid in job.ranks().values():
            os.kill(pid, ending)
        job.finish()
    with waiting_reader(there / "old") as reader:
        reader.kill()
        reader.wait(10)
    with waiting_reader(there / "old") as reader:
        for node in cluster:
            restart(node)
        report_of(flush(cluster[1:]))
        with pytest.raises(subprocess.TimeoutExpired):
            reader.wait(0.3)
        report_of(flush(cluster))
        assert reader.stdout.read() == "new\n"


@each_freshness
def test_what_cannot_be_told_is_on_the_share_before_it_is_answered(cluster_of, share, freshness):
    cluster, (here, there) = cluster_of(2, *freshness)
    with joined(cluster):
        pass
    wait_for(lambda: not cluster[0].status()["peers"], "the loss")
    for node in cluster:
        restart(node)
    (here / "old").write_text("new")
    assert (there / "old").read_text() == "new"
    save(there / ".metadata", b"whole")
    (here / "old").unlink()
    assert tree_of(share.disk / "run") == tree_of(here) == tree_of(there) == {".metadata": b"whole"}
    (here / "DONE").write_bytes(b"")
    assert (there / "DONE").exists()


@pytest.mark.parametrize("holder", ["descriptor", "map"])
def test_what_cannot_be_told_lands_at_its_last_close(cluster_of, share, holder):
    cluster, (here, there) = cluster_of(2)
    with joined(cluster):
        pass
    with (here / "old").open("w+b", buffering=0) as file:
        file.write(b"half....")
        if holder == "map":
            address = LIBC.mmap(None, 8, mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
        else:
            copy = os.dup(file.fileno())
    assert (share.disk / "run/old").read_text() == "old"
    if holder == "map":
        ctypes.memmove(address + 4, b"full", 4)
        LIBC.munmap(ctypes.c_void_p(address), 8)
        wait_for(lambda: (share.disk / "run/old").read_text() != "old", "the landing")
    else:
        os.pwrite(copy, b"full", 4)
        os.close(copy)
    assert (there / "old").read_text() == "halffull"


def test_so_does_the_file_of_a_process_that_the_daemon_cannot_see(cluster_of, share):
    cluster, (here, there) = cluster_of(2, prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    with joined(cluster):
        pass
    share.set(latency_ms=50)
    (here / "old").write_text("new")
    assert (share.disk / "run/old").read_text() == (there / "old").read_text() == "new"


@pytest.mark.concurrent
@pytest.mark.parametrize(
    "loss", ["killed", *(pytest.param(rank, marks=pytest.mark.exhaustive) for rank in ("writer", "reader"))]
)
def test_a_node_that_is_cut_off_takes_nothing_for_stable(cluster_of, share, loss):
    """In a large set, a check would otherwise hold for --ttl. The ranks are killed, or one is stopped."""
    names = make_samples(share.disk / "run", LARGE_SET, 10, classes=1)
    module = make_file(share.disk / "site-packages/module.py", 10).relative_to(share.disk)
    cluster, tops = cluster_of(2, "--stable", "run", "--ttl", 16, names=["old", "train"])
    here, there = ((top / names[0]).parent for top in tops)
    changed, removed, later = (os.path.basename(name) for name in names[:3])

    def look():
        sizes = {name: outcome_of(describe, there / name) for name in (changed, removed, later, "new.jpg")}
        return sizes, (there / changed).read_bytes(), set(os.listdir(there))

    with joined(cluster) as job:
        ranks = job.ranks()
        sizes, _, listing = look()
        assert look()[0] == sizes and len((cluster[1].path / module).read_bytes()) == 10
        if loss == "killed":
            for pid in ranks.values():
                os.kill(pid, signal.SIGKILL)
        else:
            stopped = ranks[loss == "reader"]
            os.kill(stopped, signal.SIGSTOP)
            threads = list(Path(f"/proc/{stopped}/task").glob("*/stat"))
            wait_for(lambda: all(") T " in each.read_text() for each in threads), "the rank to stop")
        (here / changed).write_bytes(bytes(100))
        (here / removed).unlink()
        (here / "new.jpg").write_bytes(bytes(200))
        sizes |= {changed: describe(here / changed), removed: "ENOENT", "new.jpg": describe(here / "new.jpg")}
        assert look() == (sizes, bytes(100), listing - {removed} | {"new.jpg"})
        (cluster[0].path / module).write_text("new")
        assert (cluster[1].path / module).read_text() == "new"
        (here / later).write_bytes(bytes(300))

    def is_stable():
        share_calls = cluster[1].client.calls()["open"]
        (there / changed).read_bytes()
        return cluster[1].client.calls()["open"] == share_calls

    wait_for(lambda: all("has gone" in node.stderr for node in cluster), "the loss")
    with joined(cluster):
        wait_for(is_stable, "a new lease", interval=0.1)
        assert (there / later).read_bytes() == bytes(300)


def test_a_marker_that_cannot_be_told_waits_for_the_others_shards(cluster_of, share):
    cluster, (here, there) = cluster_of(2)
    with joined(cluster):
        (there / "shard").write_text("shard")
    with running(start_python("import sys; open(sys.argv[1], 'w').write('x')", here / "DONE")) as saver:
        with pytest.raises(subprocess.TimeoutExpired):
            saver.wait(0.5)
        assert not (share.disk / "run/DONE").exists()
        report_of(flush(cluster))
        assert saver.wait(30) == 0
    assert sorted(os.listdir(share.disk / "run")) == ["DONE", "old", "shard"]


def test_a_forced_sync_gives_up_on_a_node_that_has_gone(cluster_of):
    cluster, (here, there) = cluster_of(2)
    with joined(cluster):
        (here / "old").write_text("new")
    cluster[0].kill()
    with waiting_reader(there / "old") as reader:
        run_stoker("sync", "--force", cluster[1].path, check=True)
        assert reader.stdout.read() == "old\n"


@pytest.mark.exhaustive
def test_a_node_whose_rank_stands_still_gets_no_old_bytes(cluster_of):
    cluster, (here, there) = cluster_of(2)
    with joined(cluster) as job:
        os.kill(job.ranks()[1], signal.SIGSTOP)
        for text in "new", "newer":
            (here / "old").write_text(text)
            assert (there / "old").read_text() == text
        os.kill(job.ranks()[1], signal.SIGCONT)

        def is_staged_again():
            (here / "more").write_text("more")
            return cluster[0].status()["dirty_changes"]

        wait_for(is_staged_again, "a change that is told", interval=0.2)
        assert (there / "more").stat().st_size == 4
        report_of(flush(cluster))
