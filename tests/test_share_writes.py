"""The simulated share takes writes, fails them and loses them as the other tests assume."""

import errno
import fcntl
import os
import signal
import subprocess
import time

import pytest

from helpers import as_user, errno_of, running
from rig import KIB, MIB, Share, wait_for


@pytest.fixture
def share(share):
    share.set(latency_ms=0, bandwidth=0)
    return share


def sync(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def contents(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def test_counts_and_traces_changes(share):
    share.set(trace=True)
    (share.path / "d").mkdir()
    with open(share.path / "d/tmp", "wb", buffering=0) as file:
        file.write(bytes(1000))
        os.fsync(file.fileno())
    (share.path / "d/tmp").rename(share.path / "file")
    (share.path / "d").rmdir()

    counters = share.counters()
    assert (counters.writes, counters.bytes_written, counters.syncs, counters.peak_writers) == (1, 1000, 1, 1)
    assert counters.changes == 7
    assert share.calls()["close"] == 1
    assert [change[1:] for change in share.trace()] == [
        ("mkdir", "d", ""),
        ("create", "d/tmp", ""),
        ("write", "d/tmp", ""),
        ("sync", "d/tmp", ""),
        ("rename", "d/tmp", "file"),
        ("remove", "d", ""),
    ]
    assert contents(share.disk) == {"file": bytes(1000)}


def test_a_crowd_of_writers_slows_the_link(share):
    share.set(bandwidth=8 * MIB, crowding=1, crowding_from=1, hang="write")
    command = ["dd", "if=/dev/zero", "bs=1M", "count=1", "status=none", "oflag=direct"]
    writers = [subprocess.Popen([*command, f"of={share.path}/{n}"]) for n in range(3)]
    wait_for(lambda: share.counters().held_calls == 3, "every write to reach the share")
    start = time.monotonic()
    share.heal()
    assert [writer.wait(30) for writer in writers] == [0, 0, 0]
    peak = share.counters().peak_writers
    assert peak >= 2
    assert time.monotonic() - start > 0.99 * (3 + peak - 1) / 8


def test_makes_names_as_the_caller(share):
    (share.disk / "open").mkdir()
    (share.disk / "open").chmod(0o777)
    touch = [*as_user(4001), "touch", "open/file", "refused"]
    assert subprocess.run(touch, cwd=share.path, check=False, capture_output=True).returncode == 1
    assert list(contents(share.disk)) == ["open/file"]
    assert (share.disk / "open/file").stat().st_uid == 4001


@pytest.mark.parametrize("lasting", [False, True])
def test_fails_the_nth_call(share, lasting):
    share.fail_call(2, errno.EDQUOT, calls="mkdir", lasting=lasting)
    (share.path / "1").mkdir()
    (share.path / "file").touch()
    assert errno_of((share.path / "2").mkdir) == errno.EDQUOT
    if lasting:
        assert errno_of((share.path / "3").mkdir) == errno.EDQUOT
        share.heal()
    (share.path / "3").mkdir()
    assert share.counters().faults == 1 + lasting
    assert sorted(os.listdir(share.disk)) == ["1", "3", "file"]


def test_keeps_faults_to_some_paths(share):
    (share.path / "bad").mkdir()
    share.set(only="bad/*", write_errno=errno.ENOSPC)
    (share.path / "good").write_bytes(b"data")
    assert errno_of((share.path / "bad/file").touch) == errno.ENOSPC
    assert errno_of(lambda: (share.path / "good").rename(share.path / "bad/file")) == errno.ENOSPC


def test_kills_a_process_at_the_nth_call(share):
    with running(subprocess.Popen(["sleep", "100"])) as victim:
        share.fail_call(1, calls="changes", kill=victim.pid)
        assert errno_of((share.path / "d").mkdir) == errno.EIO
        assert victim.wait(30) == -signal.SIGKILL


def test_fills_up(share):
    share.set(space=10 * KIB)
    assert errno_of(lambda: (share.path / "file").write_bytes(bytes(MIB))) == errno.ENOSPC
    assert (share.disk / "file").stat().st_size == 10 * KIB
    assert os.statvfs(share.path).f_bavail == 0


@pytest.mark.parametrize("lock", [fcntl.flock, fcntl.lockf])
def test_server_locks_hold_between_mounts(scratch, lock):
    def takes(file):
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    with (
        Share(scratch / "a", server_locks=True) as a,
        Share(scratch / "b", disk=a.disk, server_locks=True) as b,
        open(b.path / "lock", "wb") as second,
    ):
        with open(a.path / "lock", "wb") as first:
            assert takes(first)
            assert not takes(second)
        assert wait_for(lambda: takes(second), "the lock")


def leave_changes_unsynced(root):
    for name in "edited", "removed", "replaced", "cut":
        (root / name).write_bytes(b"old " + name.encode())
        sync(root / name)
    (root / "no data").write_bytes(b"lost")
    sync(root)
    before = contents(root) | {"no data": b""}

    with open(root / "edited", "r+b") as file:
        file.write(b"new and longer bytes")
    os.truncate(root / "cut", 2)
    (root / "removed").unlink()
    (root / "d").mkdir()
    (root / "d/no name").write_bytes(b"synced")
    sync(root / "d/no name")
    (root / "d/no name").rename(root / "replaced")
    return before


def test_a_power_cut_drops_what_was_not_synced(share):
    share.set(track_syncs=True)
    before = leave_changes_unsynced(share.path)
    share.cut_power()
    assert errno_of((share.path / "after").mkdir) == errno.EIO
    share.restart()
    assert contents(share.path) == before
    assert not (share.path / "d").exists()


def test_a_power_cut_can_spare_the_names(share):
    share.set(track_syncs=True)
    leave_changes_unsynced(share.path)
    share.cut_power(names=False)
    expected = {"edited": b"old edited", "replaced": b"synced", "cut": b"old cut", "no data": b""}
    assert contents(share.disk) == expected


def test_a_seeded_power_cut_tears_only_what_was_not_synced(share):
    share.set(track_syncs=True)
    tails = set()
    for seed in range(1, 13):
        with open(share.path / "log", "wb", buffering=0) as log:
            log.write(b"synced")
            sync(share.path / "log")
            sync(share.path)
            log.write(b"0123456789")
        share.cut_power(seed=seed)
        share.restart()
        content = (share.disk / "log").read_bytes()
        assert content.startswith(b"synced")
        assert b"synced0123456789".startswith(content.rstrip(b"\0"))
        tails.add(content)
    assert len(tails) > 3
