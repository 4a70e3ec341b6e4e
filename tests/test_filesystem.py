"""The mount looks and behaves like its source."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import subprocess

import pytest

from helpers import both_modes, overwrite, running, start_python, wait_until_reads
from rig import GIB, KIB, MIB, make_file, wait_for
from stalls import unless_stalled

FIELDS = "st_mode st_ino st_nlink st_uid st_gid st_size st_rdev st_mtime_ns st_ctime_ns".split()  # noqa: SIM905
ODD_NAMES = [b"with space", b"new\nline", b"bad\xff\xfeutf8", b"x" * 255, b"a,b", b"back\\slash", b"-dash"]


def describe(root):
    """Everything that a program can learn of a tree, in the order in which it is listed."""
    facts = []
    for entry in os.scandir(root):
        info = entry.stat(follow_symlinks=False)
        facts.append((entry.name, entry.inode(), [getattr(info, field) for field in FIELDS]))
        if entry.is_symlink():
            facts.append(os.readlink(entry))
        elif entry.is_dir():
            facts.append(describe(entry.path))
        elif entry.is_file():
            with open(entry, "rb") as file:
                facts.append(file.read())
    return facts


def make_odd_tree(root):
    for name in ODD_NAMES:
        make_file(root / os.fsdecode(name) / os.fsdecode(name), 3000)
    for size in 0, 1, 4096, 64 * KIB - 1, 64 * KIB, 64 * KIB + 1, MIB, MIB + 1:
        make_file(root / f"size-{size}", size)
    (root / "empty").mkdir(0o1750)
    os.link(root / "size-1", root / "empty/hard")
    os.mkfifo(root / "fifo")
    (root / "dangling").symlink_to("nowhere")
    (root / "loop").symlink_to("loop")
    (root / "to-dir").symlink_to("empty")
    (root / "size-4096").chmod(0o4711)
    os.chown(root / "size-0", 1234, 5678)
    os.utime(root / "size-1", ns=(1, -1_234_567_891))
    os.utime(root / "size-0", ns=(1, 10_000_000_000_123_456_789 // 10))


@both_modes
def test_tree_is_the_sources(share, mount, mode):
    make_odd_tree(share.disk)
    daemon = mount(share.path, *mode)
    assert describe(daemon.path) == describe(share.disk)
    assert (daemon.path / "empty/hard").samefile(daemon.path / "size-1")
    for name, expected in ("dangling", errno.ENOENT), ("loop", errno.ELOOP), ("y" * 256, errno.ENAMETOOLONG):
        with pytest.raises(OSError) as raised:
            (daemon.path / name).read_bytes()
        assert raised.value.errno == expected


def test_source_without_attributes_in_listings(share, mount):
    for index in range(200):
        make_file(share.disk / f"{index}.jpg", 100 + index)
    share.set(listing_attributes=False)
    daemon = mount(share.path, "--read-only")
    assert sum(entry.is_file() for entry in os.scandir(daemon.path)) == 200
    with unless_stalled():
        assert share.counters().round_trips < 100
    assert describe(daemon.path) == describe(share.disk)


def test_types_come_with_listings(share, mount):
    make_odd_tree(share.disk)
    daemon = mount(share.path, "--read-only")
    libc = ctypes.CDLL(None)
    libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
    stream, types = ctypes.c_void_p(libc.opendir(bytes(daemon.path))), {}
    while entry := libc.readdir(stream):
        types[ctypes.string_at(entry + 19)] = ctypes.string_at(entry + 18, 1)[0]
    libc.closedir(stream)
    assert len(types) == len(os.listdir(share.disk)) + 2
    for name, kind in types.items():
        assert kind << 12 == stat.S_IFMT(os.lstat(share.disk / os.fsdecode(name)).st_mode)


def test_rewinding_a_directory_shows_it_anew(share, mount):
    daemon = mount(share.path)
    fd = os.open(daemon.path, os.O_RDONLY)
    assert os.listdir(fd) == []
    (share.disk / "late").touch()
    assert os.listdir(fd) == ["late"]
    os.close(fd)


@both_modes
def test_maps_sendfile_and_direct_reads(share, mount, scratch, mode):
    content = make_file(share.disk / "data.bin", 3 * MIB + 17).read_bytes()
    daemon = mount(share.path, *mode)
    with (daemon.path / "data.bin").open("rb") as file, (scratch / "copy").open("wb") as copy:
        for flags in mmap.MAP_SHARED, mmap.MAP_PRIVATE:
            with mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ) as mapped:
                assert mapped[-5000:] == content[-5000:]
                assert mapped[:] == content
        while os.sendfile(copy.fileno(), file.fileno(), None, MIB):
            pass
    assert (scratch / "copy").read_bytes() == content
    fd = os.open(daemon.path / "data.bin", os.O_RDONLY | os.O_DIRECT)
    assert os.pread(fd, 2 * MIB, 12345) == content[12345 : 12345 + 2 * MIB]
    assert os.pread(fd, 100, len(content) - 7) == content[-7:]
    os.close(fd)


def test_file_past_4_gib(share, mount):
    with (share.disk / "sparse.bin").open("wb") as file:
        for offset in 100, 4 * GIB - 3, 5 * GIB + 100:
            file.seek(offset)
            file.write(b"mark%d" % offset)
    with (mount(share.path).path / "sparse.bin").open("rb") as file:
        for offset in 100, 4 * GIB - 3, 5 * GIB + 100:
            assert os.pread(file.fileno(), 64, offset).rstrip(b"\0") == b"mark%d" % offset


def test_path_longer_than_the_kernels_limit(scratch, mount):
    def descend(top, make):
        fd = os.open(top, os.O_RDONLY)
        for _ in range(20):
            if make:
                os.mkdir("d" * 250, dir_fd=fd)
            fd, parent = os.open("d" * 250, os.O_RDONLY, dir_fd=fd), fd
            os.close(parent)
        leaf = os.open("leaf", os.O_CREAT | os.O_RDWR if make else os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        return os.fdopen(leaf, "wb" if make else "rb")

    (scratch / "deep").mkdir()
    with descend(scratch / "deep", make=True) as file:
        file.write(b"bottom")
    with descend(mount(scratch / "deep").path, make=False) as file:
        assert file.read() == b"bottom"


def test_statfs_and_access(share, mount):
    make_file(share.disk / "plain", 1)
    make_file(share.disk / "program", 1).chmod(0o755)
    daemon = mount(share.path)
    ours, theirs = os.statvfs(daemon.path), os.statvfs(share.path)
    assert (ours.f_blocks, ours.f_frsize, ours.f_namemax) == (theirs.f_blocks, theirs.f_frsize, 255)
    assert os.access(daemon.path / "plain", os.R_OK)
    assert not os.access(daemon.path / "plain", os.X_OK)
    assert os.access(daemon.path / "program", os.X_OK)


@pytest.mark.parametrize("mode", [["--read-only"], ["--immutable"]])
def test_a_read_only_mount_refuses_writes(share, mount, mode):
    make_file(share.disk / "file", 10)
    root = mount(share.path, *mode).path
    for write in (
        lambda: (root / "file").open("r+b"),
        (root / "new").touch,
        lambda: (root / "file").chmod(0o600),
        lambda: (root / "file").rename(root / "other"),
        lambda: os.truncate(root / "file", 0),
        (root / "dir").mkdir,
        (root / "file").unlink,
    ):
        with pytest.raises(OSError) as raised:
            write()
        assert raised.value.errno == errno.EROFS


def test_mount_can_cover_its_source(scratch, mount):
    content = make_file(scratch / "data/sub/file.jpg", 200 * KIB).read_bytes()
    (scratch / "data/absolute").symlink_to(scratch / "data/sub/file.jpg")
    daemon = mount(scratch / "data", path=scratch / "data")
    assert (scratch / "data/absolute").read_bytes() == content
    assert daemon.status()["source_read_bytes"] == len(content)


def test_links_lead_where_they_lead_on_the_source(scratch, mount):
    source = scratch / "top/source"
    inside, outside = make_file(source / "dir/inside", 10), make_file(scratch / "top/blobs/outside", 20)
    (source / "dir/absolute").symlink_to(inside)
    (source / "dir/out").symlink_to("../../blobs/outside")
    (source / "dir/out-and-back").symlink_to("../../source/dir/inside")
    daemon = mount(source)
    assert os.readlink(daemon.path / "dir/absolute") == str(daemon.path / "dir/inside")
    assert os.readlink(daemon.path / "dir/out-and-back") == str(daemon.path / "dir/inside")
    assert daemon.status()["outward_links"] == 0
    assert os.readlink(daemon.path / "dir/out") == str(outside)
    assert (daemon.path / "dir/out").read_bytes() == outside.read_bytes()
    assert daemon.status()["outward_links"] > 0
    assert daemon.status()["source_read_bytes"] == 0


def test_follow_symlinks_caches_what_lies_outside(scratch, mount):
    outside = make_file(scratch / "elsewhere/file.jpg", 5000)
    (scratch / "source").mkdir()
    (scratch / "source/file").symlink_to(outside)
    (scratch / "source/dir").symlink_to("../elsewhere")
    (scratch / "source/dangling").symlink_to("/no/such/place")
    daemon = mount(scratch / "source", "--follow-symlinks")
    assert (daemon.path / "file").read_bytes() == outside.read_bytes()
    assert (daemon.path / "dir/file.jpg").read_bytes() == outside.read_bytes()
    assert (daemon.path / "dangling").is_symlink()
    assert daemon.status()["source_read_bytes"] == 5000


def test_daemon_does_not_follow_a_link_put_in_a_directorys_place(scratch, mount):
    make_file(scratch / "source/dir/known.jpg", 10)
    make_file(scratch / "private/secret.jpg", 10)
    daemon = mount(scratch / "source", "--immutable")
    assert (daemon.path / "dir").is_dir()
    (scratch / "source/dir").rename(scratch / "source/moved")
    (scratch / "source/dir").symlink_to(scratch / "private")
    assert not (daemon.path / "dir/secret.jpg").exists()


# Locks

TRY_LOCK = """
import fcntl, sys
kind, path, wait = sys.argv[1:]
file = open(path, "r+b" if wait == "write" else "rb")
if kind == "flock":
    fcntl.flock(file, fcntl.LOCK_EX | (0 if wait == "wait" else fcntl.LOCK_NB))
else:
    fcntl.lockf(file, (fcntl.LOCK_EX if wait == "write" else fcntl.LOCK_SH) | fcntl.LOCK_NB, 10, 5)
print("locked", flush=True)
sys.stdin.read()
"""


def can_lock(kind, path, how="try"):
    process = start_python(TRY_LOCK, kind, path, how, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return process.communicate(timeout=30)[0] == "locked\n"


@both_modes
def test_flock_excludes_until_closed(share, mount, mode):
    make_file(share.disk / "data.h5", 10)
    path = mount(share.path, *mode).path / "data.h5"
    with path.open("rb") as first, path.open("rb") as second:
        fcntl.flock(first, fcntl.LOCK_SH)
        fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert not can_lock("flock", path)
        waiter = start_python(TRY_LOCK, "flock", path, "wait", stdin=subprocess.DEVNULL)
    assert waiter.communicate(timeout=30)[0] == "locked\n"
    wait_for(lambda: can_lock("flock", path), "the last holder's release")


@pytest.mark.parametrize("name", ["lock.txt", "data.h5"])
def test_locks_are_decided_on_the_source(scratch, mount, name):
    real = make_file(scratch / "source" / name, 100)
    path = mount(real.parent).path / name
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        fcntl.lockf(file, fcntl.LOCK_SH, 10, 5)
        assert not can_lock("flock", real)
        assert not can_lock("lockf", real, "write")
    wait_for(lambda: can_lock("flock", real) and can_lock("lockf", real, "write"), "the locks to end")

    with running(start_python(TRY_LOCK, "lockf", real, "write", stdin=subprocess.PIPE)) as holder:
        assert holder.stdout.readline() == "locked\n"
        assert not can_lock("lockf", path)
    assert can_lock("lockf", path)


def test_waiting_for_a_lock_ends_with_a_signal(scratch, mount):
    real = make_file(scratch / "source/lock", 1)
    daemon = mount(real.parent)
    with real.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        waiter = start_python(TRY_LOCK, "flock", daemon.path / "lock", "wait")
        wait_for(lambda: daemon.status()["requests"]["setlkw"], "the waiter")
        waiter.terminate()
        assert waiter.communicate(timeout=20)[0] == ""


def test_a_lock_rechecks_any_class(scratch, mount):
    real = make_file(scratch / "source/train/0001.jpg", 100)
    path = mount(scratch / "source", "--ttl", "1h").path / "train/0001.jpg"
    wait_until_reads(path, real.read_bytes())
    with path.open("rb", buffering=0) as file:
        overwrite(real, b"changed under a lock" * 10)
        fcntl.flock(file, fcntl.LOCK_SH)
        assert file.read() == real.read_bytes()
