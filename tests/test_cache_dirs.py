"""One cache directory serves many sources and jobs, and one mount may have several."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import threading

import pytest

from helpers import disk_usage, drop_pages, files_in, running
from rig import (
    KIB,
    MIB,
    await_orphans,
    make_file,
    make_samples,
    remove_tree,
    run_stoker,
    stoker_program,
    wait_for,
)


def sources_in(*caches):
    report = json.loads(run_stoker("cache", *caches, "--json", check=True).stdout)
    return {row["source"]: row for directory in report["directories"] for row in directory["sources"]}


def read_all(daemon, disk, names):
    for name in names:
        assert (daemon.path / name).read_bytes() == (disk / name).read_bytes(), name
    drop_pages(*(daemon.path / name for name in names))


@contextlib.contextmanager
def mounted(*words):
    subprocess.run(["mount", *words], check=True)
    try:
        yield words[-1]
    finally:
        subprocess.run(["umount", "--lazy", words[-1]], check=True)


def test_three_sources_in_turn_stay_cached_until_one_is_cleared(share, mount, scratch):
    names = {source: make_samples(share.disk / source, 20, 50 * KIB) for source in "abc"}

    sizes = {each: [(share.disk / each / name).stat().st_size for name in names[each]] for each in names}
    whole = [sum(sizes[source]) for source in "abc"]

    def traffic_of(source):
        share.reset()
        daemon = mount(share.path / source, "--read-only", "--cache-size", "16M", cache=scratch / "cache")
        read_all(daemon, share.disk / source, names[source])
        if source == "a":
            run_stoker("warm", daemon.path, "--pin", check=True)
            refused = run_stoker("cache", scratch / "cache", "--clear", share.path / "a")
            assert (refused.returncode, "is mounted" in refused.stderr) == (1, True)
            assert sources_in()[str(share.path / "a")]["mounts"] == 1
        daemon.stop()
        return share.counters().bytes_read

    assert [traffic_of(source) for source in "abcabc"] == [*whole, 0, 0, 0]
    rows = sources_in(scratch / "cache")
    assert list(rows) == [str(share.path / source) for source in "cba"]
    pinned = sum(size + -size % 4096 for size in sizes["a"])
    assert [row["pinned_bytes"] for row in rows.values()] == [0, 0, pinned]
    assert all(row["mounts"] == 0 and 1000 * KIB < row["disk_bytes"] < 1200 * KIB for row in rows.values())
    assert str(share.path / "b") in run_stoker("cache", scratch / "cache", check=True).stdout

    run_stoker("cache", scratch / "cache", "--clear", f"{share.path}/a/", check=True)
    assert [traffic_of(source) for source in "ab"] == [whole[0], 0]
    for words in [scratch / "cache", "--clear", "/no/such/source"], [scratch / "nowhere"]:
        result = run_stoker("cache", *words)
        assert (result.returncode, result.stderr.count("\n"), str(words[-1]) in result.stderr) == (1, 1, True)


def test_a_job_gets_its_share_from_one_that_has_filled_the_cache(share, mount, scratch):
    share.set(bandwidth=0)
    make_file(share.disk / "a/large.tar", 30 * MIB)
    make_file(share.disk / "b/small.tar", 8 * MIB)
    first = mount(share.path / "a", "--cache-size", "24M", cache=scratch / "cache")
    run_stoker("warm", first.path, "--partial", check=True)
    wait_for(lambda: first.status()["disk_bytes"] > 20 * MIB, "the cache to fill")
    second = mount(share.path / "b", "--cache-size", "24M", cache=scratch / "cache")

    def is_on_disk():
        run_stoker("warm", second.path, "--partial")
        return second.status()["disk_bytes"] > 8 * MIB

    wait_for(is_on_disk, "the first job to make way")
    assert first.status()["cache_bytes"] >= 11 * MIB
    first.stop()
    second.stop()
    assert disk_usage(scratch / "cache") <= 24 * MIB


def test_journals_outlast_other_sources_and_reach_their_own(share, mount, scratch):
    for source in "ab":
        (share.disk / source).mkdir()
    make_file(share.disk / "b/large.tar", 12 * MIB)
    flags = "--writes", "back", "--cache-size", "8M", "--no-restart"
    jobs = [mount(share.path / "a", *flags, cache=scratch / "cache") for _ in range(2)]
    share.set(only="*.pt*", write_errno=5)
    for number, job in enumerate(jobs):
        with (job.path / f"{number}.pt").open("wb") as file:
            file.write(bytes([number + 1]) * MIB)
            file.flush()
            os.fsync(file.fileno())
        run_stoker("sync", job.path, "--timeout", "0.2")
    for job in jobs:
        job.kill()
    await_orphans()
    share.heal()

    other = mount(share.path / "b", *flags, cache=scratch / "cache")
    read_all(other, share.disk / "b", ["large.tar"])
    other.stop()
    assert disk_usage(scratch / "cache") <= 8 * MIB
    assert "unflushed" in run_stoker("cache", scratch / "cache", "--clear", share.path / "a").stderr
    assert sources_in(scratch / "cache")[str(share.path / "a")]["unflushed_bytes"] > 2 * MIB
    assert not list((share.disk / "a").glob("*.pt"))

    disks = "--cache-dir", scratch / "new", "--cache-dir", scratch / "cache"
    run_stoker("run", share.path / "a", *disks, "--", "true", check=True)
    assert [(share.disk / f"a/{number}.pt").read_bytes() for number in (0, 1)] == [b"\1" * MIB, b"\2" * MIB]


def test_the_journals_of_several_jobs_are_sent_oldest_first(share, mount, scratch):
    jobs = [mount(share.path, "--writes", "back", "--no-restart", cache=scratch / "cache") for _ in range(3)]
    share.set(only="*.pt*", write_errno=5)
    for number in 1, 2, 0:
        with (jobs[number].path / "model.pt").open("wb") as file:
            file.write(b"%d" % number)
            file.flush()
            os.fsync(file.fileno())
    for job in jobs:
        job.kill()
    await_orphans()
    share.heal()
    run_stoker("run", share.path, "--cache-dir", scratch / "cache", "--", "true")
    assert (share.disk / "model.pt").read_bytes() == b"1"
    assert sorted(path.read_bytes() for path in share.disk.iterdir()) == [b"0", b"1", b"2"]


def test_a_mount_waits_for_the_writes_of_a_daemon_that_has_not_noticed_its_unmount(share, mount, scratch):
    old = mount(share.path, "--writes", "back", cache=scratch / "cache")
    share.set(only="*.pt*", write_errno=5)
    (old.path / "model.pt").write_bytes(b"saved")
    pid = old.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    waking = threading.Timer(1.5, os.kill, (pid, signal.SIGCONT))
    waking.start()
    subprocess.run(["fusermount3", "-u", old.path], check=True)
    share.heal()
    new = mount(share.path, "--writes", "back", cache=scratch / "cache")
    assert (new.path / "model.pt").read_bytes() == b"saved"
    waking.join()


def test_a_running_daemon_of_an_earlier_release_keeps_its_directory(share, scratch):
    (top := scratch / "cache/stoker-cache").mkdir(mode=0o700, parents=True)
    (top / "owner").write_text("stoker cache 1\n")
    job = "run", share.path, "--writes", "back", "--cache-dir", scratch / "cache", "--", "true"
    lock = os.open(top, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = run_stoker(*job)
    finally:
        os.close(lock)
    assert result.returncode and "earlier release" in result.stderr
    assert files_in(scratch / "cache") == {"stoker-cache/owner": b"stoker cache 1\n"}
    run_stoker(*job, check=True)


def test_slurm_jobs_never_share_a_daemon(share, scratch):
    def job(number, *mountpoint):
        script = f'echo "$STOKER_MOUNT" $({stoker_program()} status --json | grep -o \'"pid": [0-9]*\'); cat'
        return subprocess.Popen(
            [stoker_program(), "run", share.path, *mountpoint, "--cache-size", "0", "--", "sh", "-c", script],
            env=os.environ | {"SLURM_JOB_ID": str(number)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def end(process):
        process.communicate("")
        return process.returncode

    with contextlib.ExitStack() as stack:

        def start(*arguments):
            process = stack.enter_context(running(job(*arguments)))
            return process, process.stdout.readline().split()

        (first, usual), (second, beside) = start(1), start(2)
        assert usual[0] != beside[0] and usual[-1] != beside[-1]
        assert end(first) == 0
        (peer, same), (third, again) = start(2), start(3)
        assert (same, again[0]) == (beside, usual[0])
        (fourth, _), (fifth, _) = start(4, scratch / "data"), start(5, scratch / "data")
        assert "another Slurm job" in fifth.stderr.read()
        assert [end(each) for each in (peer, second, third, fourth, fifth)] == [0, 0, 0, 0, 1]


def test_two_disks_each_hold_half_and_one_is_lost_alone(share, mount, scratch):
    share.set(latency_ms=0)
    names = make_samples(share.disk, 600, 16 * KIB)
    one, two = scratch / "one", scratch / "two"
    config = scratch / "config"
    config.write_text(f"cache-dir = {one}\ncache-dir = {two}\ncache-size = 64M\nread-only\nmemory = 1M\n")
    daemon = mount(share.path, "--config", config, cache=None)
    status = daemon.status()
    assert (status["cache_dirs"], status["cache_limit_bytes"]) == ([str(one), str(two)], 64 * MIB)
    read_all(daemon, share.disk, names)
    daemon.stop()
    lost = disk_usage(one)
    assert 0.4 < lost / (lost + disk_usage(two)) < 0.6

    daemon = mount(share.path, "--config", config, cache=None)
    assert daemon.status()["failed_disks"] == 0
    while not one.is_file():  # the daemon may make the directory anew
        remove_tree(one)
        with contextlib.suppress(FileExistsError):
            one.touch(exist_ok=False)
    share.reset()
    read_all(daemon, share.disk, names)
    assert 0.8 * lost < share.counters().bytes_read <= lost
    assert wait_for(lambda: daemon.status()["failed_disks"], "the failure") == 1
    assert str(one) in daemon.status()["last_error"]

    def is_whole_again():
        share.reset()
        read_all(daemon, share.disk, names)
        return share.counters().bytes_read == 0

    wait_for(is_whole_again, "the other disk to take over", 60)


@pytest.mark.parametrize("fault", ["later format", "read-only", "two names"])
def test_an_unfit_directory_gets_one_line_and_loses_nothing(share, mount, scratch, fault):
    make_file(share.disk / "file.tar", MIB)
    cache, alias = scratch / "cache", scratch / "alias"
    daemon = mount(share.path, cache=cache)
    run_stoker("warm", daemon.path, check=True)
    daemon.stop()
    alias.mkdir()
    if fault == "later format":
        (cache / "stoker-cache/owner").write_text("stoker cache 99\n")
    before = files_in(cache)
    with mounted("--bind", "-o", "ro" if fault == "read-only" else "rw", cache, alias):
        first = cache if fault == "two names" else scratch / "fine"
        result = run_stoker("mount", share.path, scratch / "mnt", "--cache-dir", first, "--cache-dir", alias)
    cause = {"later format": "format 99", "read-only": "Read-only", "two names": "twice"}[fault]
    assert result.returncode and result.stderr.count("\n") == 1, result.stderr
    assert str(alias) in result.stderr and cause in result.stderr
    assert files_in(cache) == before


def test_a_full_disk_takes_room_from_idle_sources(share, mount, scratch):
    share.set(bandwidth=0)
    (scratch / "small").mkdir()
    with mounted("-t", "tmpfs", "-o", "size=16m", "tmpfs", scratch / "small") as disk:
        for source in "abb":
            if not (share.disk / source).exists():
                make_file(share.disk / source / "file.tar", 10 * MIB)
            share.reset()
            daemon = mount(share.path / source, "--cache-size", "1G", cache=disk)
            run_stoker("warm", daemon.path, check=True)
            daemon.stop()
    assert share.counters().bytes_read == 0


def test_a_mount_below_the_source_keeps_its_cache_under_another_device_number(mount, scratch):
    below = scratch / "source/below"
    below.mkdir(parents=True)
    subprocess.run(["mkfs.ext4", "-q", "-I256", scratch / "image", "8M"], check=True, capture_output=True)
    with mounted("-o", "loop", scratch / "image", below):
        content = make_file(below / "file.tar", MIB).read_bytes()
    attach = ["losetup", "--find", "--show", "--read-only", scratch / "image"]
    with contextlib.ExitStack() as stack:
        loops = []
        for _ in range(2):
            loops.append(subprocess.check_output(attach, text=True).strip())
            stack.callback(subprocess.run, ["losetup", "--detach", loops[-1]], check=True)

        def traffic_over(loop, daemon):
            with mounted("-o", "ro", loop, below):
                run_stoker("refresh", daemon.path, check=True)
                run_stoker("warm", daemon.path, check=True)
                assert (daemon.path / "below/file.tar").read_bytes() == content
                drop_pages(daemon.path / "below/file.tar")
            return daemon.status()["source_read_bytes"]

        first = mount(scratch / "source")
        assert [traffic_over(loop, first) for loop in loops] == [MIB, MIB]
        first.stop()
        assert traffic_over(loops[1], mount(scratch / "source", cache=first.cache)) == 0
