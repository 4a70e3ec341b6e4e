"""A cleaner of /tmp takes the staging directory, the journal or data files from under a running mount."""

import contextlib
import errno
import fcntl
import os

import pytest
from writing import files_in, fsync_path

from helpers import drop_pages, errno_of
from rig import KIB, remove_tree, run_stoker, wait_for

CONTENT = os.urandom(300 * KIB)
each_victim = pytest.mark.parametrize("victim", ["journal", "*.data", "staging", "cache"])


def clean(node, victim):
    if victim in ("staging", "cache"):
        remove_tree(node.staging if victim == "staging" else node.daemon.cache)
    else:
        for path in list(node.staging.glob(victim)):
            path.unlink(missing_ok=True)


def recover(node):
    node.crash()
    node.share.heal()
    node.start()
    node.sync()


@pytest.mark.parametrize("victim", ["staging", "cache"])
def test_an_idle_mount_goes_on_saving(back, victim):
    for index in range(3):
        clean(back, victim)
        (back.path / f"{index}.pt").write_bytes(CONTENT)
        back.sync()
    assert files_in(back.disk) == {f"{index}.pt": CONTENT for index in range(3)}


@each_victim
@pytest.mark.parametrize("synced", ["the open file", "an old file again", "the directory"])
def test_an_fsync_is_answered_only_when_all_is_back(back, victim, synced):
    (back.disk / "table.bin").write_bytes(b"0000")
    back.hold_flusher()
    (back.path / "shard.pt").write_bytes(CONTENT)
    with (back.path / "table.bin").open("r+b", 0) as table:
        table.write(b"11")
        os.fsync(table.fileno())
    with (back.path / "model.pt").open("wb", 0) as file:
        file.write(CONTENT[:KIB])
        clean(back, victim)
        file.write(CONTENT[KIB:])
        if synced == "the open file":
            os.fsync(file.fileno())
    if synced != "the open file":
        fsync_path(back.path / "table.bin" if synced == "an old file again" else back.path)
    recover(back)
    assert files_in(back.disk) == {"shard.pt": CONTENT, "model.pt": CONTENT, "table.bin": b"1100"}


@each_victim
def test_a_backlog_is_put_back_unasked(back, victim):
    back.hold_flusher()
    expected = {f"{index}.pt": os.urandom(100) for index in range(150)}
    for name, content in expected.items():
        (back.path / name).write_bytes(content)
    names = set(os.listdir(back.staging))
    clean(back, victim)
    drop_pages(back.path / "0.pt")
    assert (back.path / "0.pt").read_bytes() == expected["0.pt"]
    wait_for(lambda: all((back.staging / name).exists() for name in names), "the files to be back")
    recover(back)
    assert files_in(back.disk) == expected


def test_an_fsync_fails_if_nothing_can_be_put_back(back):
    with (back.path / "model.pt").open("wb", 0) as file:
        file.write(CONTENT)
        obstacle = back.daemon.cache / "obstacle"
        obstacle.touch()
        while obstacle.exists():
            clean(back, "staging")
            with contextlib.suppress(IsADirectoryError):  # it has been put back already
                obstacle.rename(back.staging)
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO
        back.staging.unlink()
        os.fsync(file.fileno())
    back.sync()
    assert files_in(back.disk) == {"model.pt": CONTENT}


def test_the_directory_stays_locked(back, scratch):
    """That is how systemd-tmpfiles is told to stay away."""
    fd = os.open(back.staging, os.O_RDONLY)
    assert errno_of(lambda: fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)) == errno.EWOULDBLOCK
    os.close(fd)
    remove_tree(back.daemon.cache / "stoker-cache")
    flags = "--writes", "back", "--cache-dir", back.daemon.cache
    run_stoker("run", back.share.path, scratch / "second", *flags, "--", "true", check=True)
    assert (back.daemon.cache / "stoker-job-2").is_dir()
