"""A rank, a daemon or mpirun is killed at each step of a round."""

import contextlib
import os
import signal
from concurrent import futures
from pathlib import Path

import pytest
from mpi_helpers import flush, holding, report_of, save_checkpoint, tree_of

from rig import KIB, make_file, wait_for

# The call at which the share stops the round, and the paths that it stops.
STEPS = {
    "hold": None,
    "cut": None,
    "upload": ("write", "*"),
    "publish": (("rename", "link"), "new/shard1"),
    "marker": (("rename", "link"), "new/.metadata"),
    "deletion": (("remove", "rename"), "old/shard1"),
}


def is_in_order(share, new, old):
    now = tree_of(share.disk)
    is_whole = new.items() <= now.items()
    no_part_shows = all(now.get(name, content) == content for name, content in new.items())
    return no_part_shows and (is_whole or ("new/.metadata" not in now and old.items() <= now.items()))


def has_connected(node):
    threads = Path(f"/proc/{node.status()['pid']}/task").glob("*/comm")
    with contextlib.suppress(OSError):
        return any(thread.read_text() == "pulse\n" for thread in threads)


@contextlib.contextmanager
def paused(pid):
    def has_stopped():
        with contextlib.suppress(OSError):  # a thread has just ended
            stats = Path(f"/proc/{pid}/task").glob("*/stat")
            return all(stat.read_text().rpartition(") ")[2].startswith("T") for stat in stats)

    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(has_stopped, "the stop")  # its threads go on until one of them has taken the signal
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def holding_replies(cluster, go_on):
    """The second daemon holds a reply for the first, which stands still until `go_on` is closed."""

    def is_held():
        # The directory is not empty, so the reply is a refusal.
        calls.append(pool.submit((cluster[1].path / "new").rmdir))
        return not futures.wait(calls[-1:], 0.3).done

    first, second = (node.status()["pid"] for node in cluster)
    calls = []
    with futures.ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as running, go_on:
        with paused(second):
            job = running.enter_context(flush(cluster, "--timeout", 30))
            wait_for(lambda: has_connected(cluster[0]), "the first rank")
            go_on.enter_context(paused(first))
        wait_for(is_held, "the hold")
        yield job
    assert isinstance(calls[-1].exception(), OSError)


@contextlib.contextmanager
def stopped_at(step, cluster, share, go_on):
    if step == "hold":
        with holding_replies(cluster, go_on) as job:
            yield job
    elif STEPS[step]:
        share.set(hang=STEPS[step][0], only=STEPS[step][1])
        with flush(cluster, "--timeout", 5) as job:
            wait_for(lambda: share.counters().held_calls, f"the {step}")
            yield job
    else:
        # Another flush has the second node, so this one begins its cut again and again.
        with holding(cluster[1]), flush(cluster, "--timeout", 5) as job:
            wait_for(lambda: has_connected(cluster[0]), "the ranks")
            yield job


@pytest.mark.parametrize("victim", ["rank", "daemon", "mpirun"])
@pytest.mark.parametrize("step", STEPS)
def test_the_next_round_finishes_the_job(nodes, mount, share, step, victim):
    old = {name: make_file(share.disk / name, KIB).read_bytes() for name in ("old/shard0", "old/shard1")}
    cluster = nodes(2, "--writes", "collective")
    new = save_checkpoint(cluster, "new", [100 * KIB] * 2)
    for rank, node in enumerate(cluster):
        (node.path / f"old/shard{rank}").unlink()

    go_on = contextlib.ExitStack()
    with stopped_at(step, cluster, share, go_on) as job:
        if victim == "daemon":
            cluster[1].kill()
        else:
            os.kill(job.process.pid if victim == "mpirun" else job.ranks()[1], signal.SIGKILL)
        assert is_in_order(share, new, old)
        go_on.close()
        if victim == "daemon":
            share.heal()
        assert job.process.wait(30) != 0
        wait_for(lambda: not job.ranks(), "the end of the ranks")
    share.heal()

    if victim == "daemon":
        cluster[1] = mount(share.path, "--writes", "collective", path=cluster[1].path, cache=cluster[1].cache)
    assert is_in_order(share, new, old)
    for rank, node in enumerate(cluster):
        assert (node.path / f"new/shard{rank}").read_bytes() == new[f"new/shard{rank}"]
    assert report_of(flush(cluster))["conflicts"] == 0
    assert tree_of(share.disk) == new


def test_follow_outlasts_a_restart_of_the_serving_process(nodes, share):
    cluster = nodes(2, "--writes", "collective")
    expected = save_checkpoint(cluster, "new", [100 * KIB] * 2)
    share.set(hang=("rename", "link"), only="new/shard1")
    with flush(cluster, "--follow") as job:
        wait_for(lambda: share.counters().held_calls, "the publishing")
        os.kill(cluster[1].status()["pid"], signal.SIGKILL)
        share.heal()
        wait_for(lambda: tree_of(share.disk) == expected, "the next round")
        job.process.send_signal(signal.SIGUSR1)
        assert report_of(job)["conflicts"] == 0
