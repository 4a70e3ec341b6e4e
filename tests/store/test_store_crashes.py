"""Real kills and power cuts at each call of a commit or a compaction. tests/unit/store fails each call."""

import itertools
import shutil
import signal
import subprocess

import numpy as np
import pytest
from storing import bits, noise

from rig.stoker import stoker_program
from stoker import Store


@pytest.fixture(params=["import", "compact"])
def case(request, scratch):
    """A store, the words of a command that changes it, and its contents before and after."""
    old = {"table": noise((2000, 16)), "step": np.array(1)}
    store = Store(scratch / "pristine")
    store.persist(old)
    old["table"][5] = 0
    store.persist(old, dirty={"table": [5]})
    if request.param == "compact":
        return ["compact", "--keep=1", "--grace=0"], old, old
    new = {"table": noise((2000, 16), seed=1), "step": np.array(2)}
    np.savez(scratch / "new.npz", **new)
    return ["import", scratch / "new.npz"], old, new


def start_stopped(*words):
    """It runs once it is sent a line."""
    return subprocess.Popen(
        ["sh", "-c", 'read go; exec "$@"', "sh", stoker_program(), *words],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("power_cut", [False, True])
def test_a_death_at_any_step_leaves_the_old_generation_or_the_new(scratch, share, case, power_cut):
    words, old, new = case
    share.set(latency_ms=0, bandwidth=0)
    seen = set()
    for step in itertools.count(1):
        disk = shutil.copytree(scratch / "pristine", share.disk / str(step))
        if power_cut:
            share.set(track_syncs=True)
        process = start_stopped(*words, share.path / str(step))
        share.fail_call(step, calls="changes", lasting=True, kill=process.pid)
        process.communicate(b"\n", timeout=60)
        if power_cut:
            share.cut_power(seed=step % 2 * step)
            share.restart()
        share.heal()

        store = Store(disk)
        newest = store.generations()[-1]
        seen.add(newest)
        assert bits(store.restore()) == bits({2: old, 3: new}[newest]), step
        assert store.verify()["ok"], step
        if process.returncode == 0:
            break
        assert process.returncode == -signal.SIGKILL
        store.persist({"step": np.array(3)})
        store.compact(keep=1, grace_seconds=0)
        assert len(list((disk / "blocks").iterdir())) == 2, step
    assert seen == {2, 3}
    assert newest == 3


def test_of_racing_committers_each_generation_has_one_winner(scratch, share):
    share.set(latency_ms=5)
    Store(share.disk / "store").persist({"first": np.array(0)})
    for rank in range(4):
        np.save(scratch / f"rank{rank}.npy", noise((2000, 16), seed=rank))
    racers = [
        subprocess.Popen(
            [stoker_program(), "import", scratch / f"rank{rank}.npy", share.path / "store"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(4)
    ]
    errors = [racer.communicate(timeout=60)[1] for racer in racers]
    winners = {f"rank{rank}" for rank, racer in enumerate(racers) if racer.returncode == 0}
    assert winners
    assert sum("another writer committed" in error for error in errors) == 4 - len(winners)

    store = Store(share.disk / "store")
    assert set(store.restore()) == {"first", *winners}
    assert len(store.generations()) == len(list((share.disk / "store/blocks").iterdir())) == 1 + len(winners)
