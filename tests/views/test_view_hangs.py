"""Rows that were written to a view, when the share does not answer their commit."""

import errno
import os
import signal

import numpy as np
import pytest
from viewing import crash, make_store, noise, same

from rig import run_stoker, wait_for
from stoker import Store

HEADER = 4096
# Rows of 400 bytes straddle pages, and the last page is short.
SHAPE = (3000, 100)


def change(view, table):
    """Returns the open descriptor."""
    fd = os.open(view, os.O_RDWR)
    for row in 10, 1500, len(table) - 1:
        table[row, 0] = -1
        os.pwrite(fd, table[row, 0].tobytes(), HEADER + row * table[0].nbytes)
    return fd


def apply(lot, view):
    """As the manual says."""
    kept = Store(lot).restore()
    mapped = np.memmap(view, np.uint8, "r+")
    for offset, page in zip(kept["offsets"], kept["pages"], strict=True):
        mapped[offset : offset + 4096] = page[: len(mapped) - offset]
    mapped.flush()


def lots(daemon):
    return [manifest.parents[1] for manifest in daemon.cache.glob("stoker-refused-*/manifests/1.json")]


def hang_a_commit(share, daemon, table, calls="changes"):
    fd = change(daemon.path / "s/emb.npy", table)
    share.set(hang=calls)
    os.close(fd)
    wait_for(lambda: share.counters().held_calls, "the commit to hang")


@pytest.mark.concurrent
@pytest.mark.parametrize("ending", ["unmount", "signal", "crash and signal"])
def test_a_mount_that_ends_in_a_hang_keeps_the_pages_on_the_node(share, mount, ending):
    table = noise(*SHAPE)
    store = make_store(share.disk / "s", emb=table)
    # The leak check would wait for the thread that the share holds.
    env = {"ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":detect_leaks=0"}
    daemon = mount(share.path, "--drain-timeout", "0", env=env)
    hang_a_commit(share, daemon, table, "all" if "crash" in ending else "changes")
    if "crash" in ending:
        crash(daemon)
    if ending == "unmount":
        run_stoker("unmount", daemon.path)
    daemon.stop()
    (lot,) = lots(daemon)
    assert (
        f"{daemon.path}/s/emb.npy: 3 written pages were not committed, and are kept in {lot}" in daemon.stderr
    )

    share.heal()
    apply(lot, mount(share.path).path / "s/emb.npy")
    assert same(store.restore()["emb"], table)


@pytest.mark.parametrize("crashes", [False, True])
def test_pages_are_saved_early_and_removed_if_their_commit_comes_through(share, mount, crashes):
    table = noise(*SHAPE)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path, "--drain-timeout", "1h")
    hang_a_commit(share, daemon, table, "all" if crashes else "changes")
    if crashes:
        crash(daemon)
    daemon.process.send_signal(signal.SIGTERM)
    wait_for(lambda: lots(daemon), "the pages to be saved")
    share.heal()
    assert daemon.stop() == 0 and not lots(daemon) and same(store.restore()["emb"], table)


def test_sync_fails_while_a_commit_hangs(share, mount):
    table = noise(*SHAPE)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path)
    hang_a_commit(share, daemon, table)
    result = run_stoker("sync", daemon.path, "--timeout", "0.2")
    assert (result.returncode, "has not answered the commit" in result.stderr) == (1, True)
    share.heal()
    run_stoker("sync", daemon.path, "--timeout", "40", check=True)
    assert same(store.restore()["emb"], table)


def test_sync_waits_for_rows_that_a_crash_has_left(share, mount):
    table = noise(*SHAPE)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path)
    hang_a_commit(share, daemon, table)
    share.set(latency_ms=20)
    crash(daemon)
    share.heal()
    run_stoker("sync", daemon.path, check=True)
    assert same(store.restore()["emb"], table)


def test_parts_of_rows_are_kept_where_the_base_cannot_be_read(share, mount):
    table = noise(4, 3000)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path, "--no-prefetch")
    view = daemon.path / "s/emb.npy"
    page = noise(1024, seed=1)
    with view.open("r+b", 0) as file:
        os.pwrite(file.fileno(), page.tobytes(), HEADER + 4096)
        share.set(read_errno=errno.EACCES)
    (refusal,) = wait_for(lambda: daemon.status()["views"]["refused"], "a refusal")
    share.heal()
    apply(refusal["kept_in"], view)
    table[0, 1024:2048] = page
    assert same(store.restore()["emb"], table)
