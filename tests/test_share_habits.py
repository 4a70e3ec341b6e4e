"""The simulated share has the habits of real ones on request, and the real clients mount."""

import errno
import os
import subprocess
import time

import pytest

from helpers import as_user, errno_of
from rig import MIB, RcloneMount, SshfsMount, forget_inodes, make_file, replace_file, wait_for

NOBODY = 65534
SECOND = 10**9


@pytest.fixture
def share(share):
    share.set(latency_ms=0, bandwidth=0)
    return share


def test_counts_inode_numbers_for_each_mount(share):
    share.set(own_inodes=True)
    for name in "ab":
        (share.disk / name).touch()
    numbers = [(share.path / name).stat().st_ino for name in "ab"]
    share.restart()
    assert [(share.path / name).stat().st_ino for name in "ba"] == numbers == [2, 3]


def test_renumbers_only_what_the_kernel_forgets(share):
    share.set(own_inodes=True)
    for name in "held", "idle":
        (share.disk / name).touch()
    before = {entry.name: entry.stat().st_ino for entry in os.scandir(share.path)}

    def idle_is_renumbered():
        forget_inodes(share.path)
        os.statvfs(share.path)
        return (share.path / "idle").stat().st_ino != before["idle"]

    with open(share.path / "held", "rb"):
        wait_for(idle_is_renumbered, "a new number")
        assert (share.path / "held").stat().st_ino == before["held"]


def test_shows_whole_seconds_and_no_ctime(share):
    share.set(whole_seconds=True, no_ctime=True)
    os.utime(make_file(share.disk / "file", 1), ns=(0, 5 * SECOND + 7))
    shown = (share.path / "file").stat()
    assert (shown.st_mtime_ns, shown.st_ctime_ns) == (5 * SECOND, 5 * SECOND)


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_skewed_clock_dates_changes_but_not_given_times(share, skew):
    share.set(skew_seconds=skew)
    (share.path / "file").write_bytes(b"data")
    assert (share.path / "file").stat().st_mtime == pytest.approx(time.time() + skew, abs=600)
    os.utime(share.path / "file", (5, 5))
    assert (share.path / "file").stat().st_mtime == 5


def test_frozen_directories_show_no_change(share):
    share.set(frozen_directories=True, cache_seconds=0)
    before = share.path.stat()
    (share.disk / "new").mkdir()
    assert os.listdir(share.path) == ["new"]
    assert share.path.stat() == before


def test_a_directory_can_be_as_large_as_its_contents(share):
    share.set(directory_sums=True)
    make_file(share.disk / "a/b/one", 1000)
    make_file(share.disk / "a/two", 234)
    assert [(share.path / name).stat().st_size for name in (".", "a", "a/b")] == [1234, 1234, 1000]


def test_neither_a_listing_nor_an_open_need_renew_attributes(share):
    share.set(listing_attributes=False, close_to_open=False, cache_seconds=3600)
    os.utime(make_file(share.disk / "file", 3), (1, 1))
    (share.path / "file").read_bytes()
    (share.path / "file").stat()
    (share.disk / "file").write_bytes(b"new")

    assert os.listdir(share.path) == ["file"]
    with open(share.path / "file", "rb") as file:
        assert os.fstat(file.fileno()).st_mtime == 1
        assert file.read() == b"new"


def test_an_open_file_can_outlive_its_replacement(share):
    share.set(keeps_open_files=True, cache_seconds=0)
    content = make_file(share.disk / "file", MIB).read_bytes()
    with open(share.path / "file", "rb") as file:
        replace_file(share.disk / "file", b"new")
        assert (share.path / "file").read_bytes() == b"new"
        assert file.read() == content


def test_squashed_root_is_nobody(share):
    share.set(root_squash=True)
    share.disk.chmod(0o777)
    make_file(share.disk / "secret", 1).chmod(0o600)
    make_file(share.disk / "home/file", 1)
    os.chown(share.disk / "home", 4001, 4001)
    (share.disk / "home").chmod(0o700)

    subprocess.run([*as_user(4001), "cat", share.path / "home/file"], check=True, capture_output=True)
    assert errno_of((share.path / "home/file").stat) == errno.EACCES
    assert errno_of((share.path / "secret").read_bytes) == errno.EACCES
    assert errno_of(lambda: (share.path / "secret").chmod(0o644)) == errno.EPERM
    (share.path / "made").touch()
    assert (share.disk / "made").stat().st_uid == NOBODY


def test_an_error_at_close_loses_data_that_fsync_accepted(share):
    share.set(close_errno=errno.EDQUOT, only="bad")
    fd = os.open(share.path / "bad", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"12345678")
    os.fsync(fd)
    assert errno_of(lambda: os.close(fd)) == errno.EDQUOT
    assert (share.disk / "bad").read_bytes() == b"1234"
    (share.path / "good").write_bytes(b"whole")
    share.heal()
    (share.path / "bad").write_bytes(b"whole")
    assert (share.disk / "bad").read_bytes() == (share.disk / "good").read_bytes() == b"whole"


def test_a_hang_can_spare_other_paths(share):
    for name in "dead", "alive":
        (share.disk / name).write_bytes(b"data")
    share.set(hang="reads", only="dead")
    with subprocess.Popen(["cat", share.path / "dead"], stdout=subprocess.PIPE) as reader:
        wait_for(lambda: share.counters().held_calls, "the reader to be held")
        assert (share.path / "alive").read_bytes() == b"data"
        share.heal()
        assert reader.stdout.read() == b"data"


@pytest.mark.parametrize("replaces", [False, True])
def test_an_open_file_that_loses_its_name_blocks_rmdir(share, replaces):
    share.set(silly_rename=True)
    directory = share.path / "d"
    content = make_file(share.disk / "d/file", 100).read_bytes()
    with open(directory / "file", "rb") as file:
        if replaces:
            replace_file(directory / "file", b"new")
        (directory / "file").unlink()
        [hidden] = directory.iterdir()
        assert hidden.name.startswith(".nfs")
        assert errno_of(hidden.unlink) == errno.EBUSY
        assert errno_of(directory.rmdir) == errno.ENOTEMPTY
        assert file.read() == content
    directory.rmdir()


def test_takes_only_sequential_writes(share):
    share.set(sequential_writes=True)
    with open(share.path / "file", "wb", buffering=0) as file:
        file.write(b"one")
        assert errno_of(lambda: os.pwrite(file.fileno(), b"x", 0)) == errno.ESPIPE
        assert errno_of(lambda: os.pwrite(file.fileno(), b"x", 9)) == errno.ESPIPE
        assert errno_of(lambda: file.truncate(100)) == errno.EPERM
        file.write(b"two")
    assert (share.disk / "file").read_bytes() == b"onetwo"


def test_a_second_client_has_the_same_habits_and_its_own_cache(share, scratch):
    share.set(own_inodes=True, listing_attributes=False, cache_seconds=3600)
    with share.second_client(scratch / "other") as other:
        (share.path / "file").write_bytes(b"one")
        assert (other.path / "file").stat().st_ino == 2
        (share.path / "file").write_bytes(b"longer")
        assert (other.path / "file").stat().st_size == 3
        assert (other.path / "file").read_bytes() == b"longer"


@pytest.mark.parametrize("client", [SshfsMount, RcloneMount])
def test_real_clients_share_a_directory_and_remount(scratch, client):
    disk = scratch / "remote"
    disk.mkdir()
    with client(disk, scratch / "a") as a, client(disk, scratch / "b") as b:
        (a.path / "file").write_bytes(b"one")
        assert (b.path / "file").read_bytes() == b"one"
        (a.path / "file").write_bytes(b"longer")
        b.stop()
        assert os.listdir(b.path) == []
        b.start()
        assert (b.path / "file").read_bytes() == b"longer"
