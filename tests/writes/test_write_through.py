"""With `--writes through`, a call that returns has changed the share, or gives the share's error."""

import contextlib
import errno
import os
import signal
import threading

import pytest
from writing import files_in, fsync_path

from helpers import errno_of, open_files
from rig import KIB, MIB, make_file, wait_for
from stalls import unless_stalled


@pytest.fixture
def through(start_node):
    return start_node("through")


def test_is_the_default(share, mount):
    daemon = mount(share.path)
    share.set(write_errno=errno.EDQUOT)
    assert errno_of((daemon.path / "file").touch) == errno.EDQUOT


def test_needs_no_disk(share, mount):
    daemon = mount(share.path, "--cache-size", 0, cache=None)
    content = os.urandom(MIB)
    (daemon.path / "file").write_bytes(content)
    assert (daemon.path / "file").read_bytes() == (share.disk / "file").read_bytes() == content


def test_what_was_synced_survives_the_servers_loss_of_power(through, share):
    share.set(track_syncs=True)
    with (through.path / "file").open("wb", buffering=0) as file:
        file.write(b"synced")
        os.fsync(file.fileno())
    fsync_path(through.path)
    share.cut_power()
    assert files_in(share.disk) == {"file": b"synced"}


def test_sync_has_nothing_to_wait_for(through):
    (through.path / "file").write_bytes(b"data")
    assert through.try_sync(timeout=30).returncode == 0
    assert through.status()["dirty_bytes"] == 0


@pytest.mark.parametrize("error", ["ENOSPC", "EDQUOT", "EIO", "EACCES", "EROFS"])
def test_each_call_gives_the_shares_error(through, share, error):
    root, number = through.path, getattr(errno, error)
    (root / "file").write_bytes(b"old")
    (root / "directory").mkdir()
    os.setxattr(root / "file", "user.a", b"1")
    with (root / "file").open("r+b", buffering=0) as file:
        calls = {
            "create": (root / "new").touch,
            "open": lambda: (root / "file").open("wb"),
            "write": lambda: file.write(b"new"),
            "truncate": lambda: file.truncate(0),
            "fallocate": lambda: os.posix_fallocate(file.fileno(), 0, 100),
            "fsync": lambda: os.fsync(file.fileno()),
            "fsync of a directory": lambda: fsync_path(root),
            "mkdir": (root / "new").mkdir,
            "rmdir": (root / "directory").rmdir,
            "unlink": (root / "file").unlink,
            "rename": lambda: (root / "file").rename(root / "new"),
            "link": lambda: os.link(root / "file", root / "new"),
            "symlink": lambda: (root / "new").symlink_to("file"),
            "chmod": lambda: (root / "file").chmod(0o600),
            "utime": lambda: os.utime(root / "file"),
            "setxattr": lambda: os.setxattr(root / "file", "user.a", b"2"),
            "removexattr": lambda: os.removexattr(root / "file", "user.a"),
        }
        share.set(write_errno=number)
        found = {name: errno_of(call) for name, call in calls.items()}
        share.heal()
    assert found == dict.fromkeys(calls, number)
    assert files_in(root) == files_in(share.disk) == {"file": b"old"}


def test_close_gives_the_error_that_the_shares_close_gives(through, share):
    """That is where NFS reports a quota."""
    fd = os.open(through.path / "file", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"data")
    share.fail_call(1, errno.EDQUOT, calls="close", lasting=True)
    assert errno_of(lambda: os.close(fd)) == errno.EDQUOT


def test_after_a_full_share_the_mount_shows_what_fitted(through, share):
    content = os.urandom(3 * MIB)
    share.set(space=MIB + 5 * KIB + 1)
    assert errno_of(lambda: (through.path / "file").write_bytes(content)) == errno.ENOSPC
    assert files_in(through.path) == files_in(share.disk) == {"file": content[: MIB + 5 * KIB + 1]}


def test_what_the_share_lacks_is_lacking(through, share):
    share.set(nfs3=True)
    (through.path / "file").write_bytes(b"data")
    assert errno_of(lambda: os.setxattr(through.path / "file", "user.a", b"1")) == errno.EOPNOTSUPP
    with (through.path / "file").open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 8 * KIB)  # the C library writes zeros when it is told so
    assert (share.disk / "file").read_bytes() == b"data".ljust(8 * KIB, b"\0")


def test_a_name_that_is_made_during_a_listing_can_be_renamed(start_node, share):
    """A few lookups start a listing in the background, which ends without the names made meanwhile."""
    for index in range(2000):
        (share.disk / f"{index}.jpg").touch()
    root = start_node("through").path
    share.set(latency_ms=20)
    with contextlib.ExitStack() as stack:
        directories = []
        for index in range(20):
            (root / f"draft-{index}").mkdir()
            directories.append(os.open(root / f"draft-{index}", os.O_PATH))
            stack.callback(os.close, directories[-1])
        share.set(latency_ms=0)
        for index, directory in enumerate(directories):
            (root / f"draft-{index}").rename(root / f"step-{index}")
            os.mkdir("shards", dir_fd=directory)
            assert (share.disk / f"step-{index}/shards").is_dir()


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", ["wb", "rb"])
def test_a_closed_file_is_closed_on_the_share_before_its_directory_is_renamed(share, mount, mode):
    """The supervisor, which has a copy of each descriptor, is made late in closing its own."""
    (share.disk / "draft").mkdir()
    make_file(share.disk / "draft/model.pt", 100 * KIB)
    daemon = mount(share.path)
    supervisor, server = daemon.pid, daemon.status()["pid"]

    def held_by(*pids):
        return [path for pid in pids for path in open_files(pid) if path.endswith("/model.pt")]

    resume = threading.Timer(0.3, os.kill, (supervisor, signal.SIGCONT))
    with (daemon.path / "draft/model.pt").open(mode):
        wait_for(lambda: held_by(supervisor), "the supervisor to have the file")
        os.kill(supervisor, signal.SIGSTOP)
        resume.start()
    try:
        (daemon.path / "draft").rename(daemon.path / "step")
        with unless_stalled():
            assert held_by(supervisor, server) == []
    finally:
        resume.join()
