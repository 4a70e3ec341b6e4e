"""Each POSIX write operation has its effect on the mount at once, and on the share after a sync."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from writing import LONG_AGO_NS, each_mode_and_bare, files_in, fsync_path

from helpers import drop_pages, errno_of, overwrite
from rig import GIB, KIB, MIB, make_file

pytestmark = each_mode_and_bare

libc = ctypes.CDLL(None, use_errno=True)
AT_FDCWD = -100
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
KEEP_SIZE, PUNCH_HOLE = 1, 2


def check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def fallocate(file, flags, offset, length):
    check(libc.fallocate(file.fileno(), flags, ctypes.c_int64(offset), ctypes.c_int64(length)))


def rename(old, new, flags):
    check(libc.renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), flags))


def both_sides(node):
    """Yields the mount while its changes are unflushed, and then the share once they have landed."""
    yield node.path
    node.release_flusher()
    yield node.disk
    yield node.path


@pytest.fixture
def node(node):
    node.hold_flusher()
    return node


@pytest.fixture(params=["new", "on the share"])
def existing(request, node):
    """Makes a file through the mount, or puts it on the share and reads it. Returns its path and bytes."""

    def make(name, size):
        root = node.path if request.param == "new" else node.disk
        content = make_file(root / name, size).read_bytes()
        assert (node.path / name).read_bytes() == content
        return node.path / name, content

    return make


def test_files_of_every_size_and_name(node):
    sizes = [0, 1, 4095, 4096, 64 * KIB + 1, MIB, 3 * MIB + 17]
    names = ["a b", "é\N{SNOWMAN}", os.fsdecode(b"\xff\n\"'\\"), "-", ".hidden", "n" * 255, "%s%n"]
    expected = {name: os.urandom(size) for name, size in zip(names, sizes, strict=True)}
    for name, content in expected.items():
        (node.path / name).write_bytes(content)
    assert errno_of((node.path / ("n" * 256)).touch) == errno.ENAMETOOLONG
    for root in both_sides(node):
        assert files_in(root) == expected


def test_edits_appends_and_truncation(node, existing):
    path, content = existing("data.bin", 300 * KIB)
    overwrite(path, b"edit" * 100, 64 * KIB - 7)
    os.truncate(path, 200 * KIB + 1)
    os.truncate(path, 250 * KIB)
    with path.open("ab") as file:
        file.write(b"tail")
    expected = bytearray(content[: 200 * KIB + 1].ljust(250 * KIB, b"\0") + b"tail")
    expected[64 * KIB - 7 : 64 * KIB + 393] = b"edit" * 100
    for root in both_sides(node):
        drop_pages(root / "data.bin")
        assert (root / "data.bin").read_bytes() == bytes(expected)


def test_an_open_reader_sees_each_write(node, existing):
    path, content = existing("train/sample.jpg", 100 * KIB)
    with path.open("rb", buffering=0) as reader, path.open("r+b", buffering=0) as editor:
        assert reader.read() == content
        editor.write(b"new")
        assert os.pread(reader.fileno(), 5, 0) == b"new" + content[3:5]
        with path.open("ab", buffering=0) as appender:
            appender.write(b"more")
            assert reader.read() == b"more"
        path.write_bytes(b"short")
        assert os.pread(reader.fileno(), 100, 0) == b"short"
        assert os.fstat(editor.fileno()).st_size == 5
        node.release_flusher()
        drop_pages(path)
        assert os.pread(reader.fileno(), 100, 0) == b"short"


def test_holes_stay_holes(node):
    with (node.path / "sparse").open("wb") as file:
        file.write(b"head")
        file.seek(5 * GIB)
        file.write(b"middle")
        file.truncate(1024 * GIB)
    for root in both_sides(node):
        with (root / "sparse").open("rb") as file:
            assert os.pread(file.fileno(), 10, 5 * GIB - 2) == b"\0\0middle\0\0"
            assert os.pread(file.fileno(), 10, 1024 * GIB - 3) == b"\0\0\0"
    assert (node.disk / "sparse").stat().st_blocks * 512 < 4 * MIB
    assert node.share.counters().bytes_written < 4 * MIB


def test_fallocate_grows_reserves_and_punches(node, existing):
    path, content = existing("file", 200 * KIB)
    with path.open("r+b") as file:
        fallocate(file, KEEP_SIZE, 0, MIB)
        assert os.fstat(file.fileno()).st_size == len(content)
        fallocate(file, 0, 0, 300 * KIB)
        fallocate(file, KEEP_SIZE | PUNCH_HOLE, 1000, 128 * KIB)
    expected = (content[:1000] + bytes(128 * KIB) + content[1000 + 128 * KIB :]).ljust(300 * KIB, b"\0")
    for root in both_sides(node):
        assert (root / "file").read_bytes() == expected


def test_renames_replace_files_and_move_trees(node, existing):
    first, content = existing("a/deep/first", 100 * KIB)
    second, _ = existing("b/second", 10)
    with second.open("rb") as replaced:
        first.rename(second)
        assert os.fstat(replaced.fileno()).st_size == 10
    (node.path / "b").rename(node.path / "a/deep/b")
    (node.path / "a").rename(node.path / "c")
    (node.path / "a").mkdir()
    (node.path / "a/again").write_bytes(b"new")
    assert errno_of(lambda: (node.path / "a").rename(node.path / "c")) == errno.ENOTEMPTY
    for root in both_sides(node):
        assert files_in(root) == {"c/deep/b/second": content, "a/again": b"new"}


def test_rename_flags(node, existing):
    (a, first), (b, second) = existing("a", 10), existing("b", 20)
    assert errno_of(lambda: rename(a, b, RENAME_NOREPLACE)) == errno.EEXIST
    rename(a, node.path / "c", RENAME_NOREPLACE)
    try:
        rename(b, node.path / "c", RENAME_EXCHANGE)
        first, second = second, first
    except OSError as error:
        assert (node.mode, error.errno) == ("back", errno.EINVAL)  # as on NFS
    for root in both_sides(node):
        assert files_in(root) == {"c": first, "b": second}


def test_hard_links_are_one_file(node, existing):
    path, content = existing("last.pt", 70 * KIB)
    os.link(path, node.path / "best.pt")
    os.link(path, node.path / "epoch-3.pt")
    overwrite(node.path / "best.pt", b"edit")
    assert path.stat().st_nlink == 3
    path.unlink()
    for root in both_sides(node):
        assert files_in(root) == dict.fromkeys(["best.pt", "epoch-3.pt"], b"edit" + content[4:])
        assert (root / "best.pt").samefile(root / "epoch-3.pt")
        assert (root / "best.pt").stat().st_nlink == 2


def test_symbolic_links_and_fifos(node):
    (node.path / "blob").write_bytes(b"data")
    (node.path / "latest").symlink_to("nowhere")
    (node.path / "new").symlink_to("blob")
    (node.path / "new").rename(node.path / "latest")
    os.mkfifo(node.path / "pipe", 0o600)
    for root in both_sides(node):
        assert os.readlink(root / "latest") == "blob"
        assert (root / "latest").read_bytes() == b"data"
        assert (root / "pipe").lstat().st_mode == stat.S_IFIFO | 0o600


def test_an_unlinked_file_lives_while_it_is_open(node, existing):
    path, content = existing("file", 200 * KIB)
    with path.open("r+b", buffering=0) as file:
        path.unlink()
        path.write_bytes(b"another")
        node.release_flusher()
        file.write(b"edit")
        file.truncate(150 * KIB)
        os.fchmod(file.fileno(), 0o600)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(file.fileno(), MIB, 0) == b"edit" + content[4 : 150 * KIB]
        assert os.fstat(file.fileno()).st_nlink == 0
    for root in both_sides(node):
        assert files_in(root) == {"file": b"another"}


def test_directories(node, existing):
    path, _ = existing("a/b/file", 10)
    assert errno_of((node.path / "a/b").mkdir) == errno.EEXIST
    assert errno_of((node.path / "a/b").rmdir) == errno.ENOTEMPTY
    assert errno_of(lambda: os.close(os.open(path, os.O_CREAT | os.O_EXCL))) == errno.EEXIST
    path.unlink()
    (node.path / "a/b").rmdir()
    (node.path / "a/b").mkdir(0o750)
    (node.path / "a/c").touch()
    fsync_path(node.path / "a")
    for root in both_sides(node):
        assert {entry.name: entry.is_dir() for entry in os.scandir(root / "a")} == {"b": True, "c": False}
        assert os.listdir(root / "a/b") == []
        assert stat.S_IMODE((root / "a/b").stat().st_mode) == 0o750


def test_a_directorys_mtime_follows_its_names(node):
    """Python's import system relies on it."""
    (node.path / "package").mkdir()
    module = node.path / "package/module.py"
    for change in module.touch, lambda: module.rename(module.with_name("b")), module.with_name("b").unlink:
        os.utime(module.parent, ns=(LONG_AGO_NS, LONG_AGO_NS))
        change()
        assert module.parent.stat().st_mtime_ns > LONG_AGO_NS


def test_modes_owners_and_times(node, existing):
    path, _ = existing("d/file", 10)
    (node.path / "d/link").symlink_to("file")
    for name in "d/file", "d/link", "d":
        os.chown(node.path / name, 4001, 4002, follow_symlinks=False)
        os.utime(node.path / name, ns=(LONG_AGO_NS, LONG_AGO_NS), follow_symlinks=False)
    path.chmod(0o4510)
    path.parent.chmod(0o2750)
    for root in both_sides(node):
        found = [(root / name).lstat() for name in ("d/file", "d/link", "d")]
        assert {(info.st_uid, info.st_gid, info.st_mtime_ns) for info in found} == {(4001, 4002, LONG_AGO_NS)}
        assert [stat.S_IMODE(info.st_mode) for info in found] == [0o4510, 0o777, 0o2750]


def test_a_flush_changes_neither_mtime_nor_inode_number(node):
    """The cache keys of `datasets` hold the mtime, and git's index holds both."""
    (node.path / "file").write_bytes(b"data")
    before = (node.path / "file").stat()
    for root in both_sides(node):
        assert (root / "file").stat().st_mtime_ns == before.st_mtime_ns
    assert (node.path / "file").stat().st_ino == before.st_ino


def test_user_xattrs(node, existing):
    path, _ = existing("d/file", 10)
    for target in path, path.parent:
        os.setxattr(target, "user.kept", b"\0binary\xff")
        os.setxattr(target, "user.empty", b"")
        os.setxattr(target, "user.removed", b"x")
        os.removexattr(target, "user.removed")
    assert errno_of(lambda: os.setxattr(path, "user.kept", b"", os.XATTR_CREATE)) == errno.EEXIST
    assert errno_of(lambda: os.setxattr(path, "user.absent", b"", os.XATTR_REPLACE)) == errno.ENODATA
    path.write_bytes(b"rewritten")
    for root in both_sides(node):
        for target in root / "d/file", root / "d":
            found = {name: os.getxattr(target, name) for name in os.listxattr(target)}
            assert found == {"user.kept": b"\0binary\xff", "user.empty": b""}
        assert errno_of(lambda root=root: os.getxattr(root / "d/file", "user.removed")) == errno.ENODATA


@pytest.mark.parametrize("syncs", [True, False], ids=["msync", "munmap"])
def test_a_shared_map_outlives_its_descriptor(node, existing, syncs):
    path, content = existing("table.npy", 300 * KIB + 5)
    fd = os.open(path, os.O_RDWR)
    libc.mmap.restype = ctypes.c_void_p  # Python's own maps keep a descriptor
    size = ctypes.c_size_t(len(content))
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, ctypes.c_int64(0))
    os.close(fd)
    ctypes.memmove(address + 5000, b"row", 3)
    ctypes.memmove(address + len(content) - 3, b"end", 3)
    if syncs:
        check(libc.msync(ctypes.c_void_p(address), size, 4))
    check(libc.munmap(ctypes.c_void_p(address), size))
    for root in both_sides(node):
        assert (root / "table.npy").read_bytes() == content[:5000] + b"row" + content[5003:-3] + b"end"


@pytest.mark.parametrize("flag", ["O_DIRECT", "O_SYNC", "O_DSYNC"])
def test_direct_and_synchronous_writes(node, flag):
    content = os.urandom(256 * KIB)
    fd = os.open(node.path / "file", os.O_WRONLY | os.O_CREAT | getattr(os, flag))
    with open(fd, "wb", buffering=0) as file, mmap.mmap(-1, len(content)) as aligned:
        aligned.write(content)
        assert file.write(aligned) == len(content)
    for root in both_sides(node):
        assert (root / "file").read_bytes() == content


def test_the_kernels_copies(node, existing):
    path, content = existing("original", 200 * KIB)
    with path.open("rb") as original:
        with (node.path / "sent").open("wb") as copy:
            assert os.sendfile(copy.fileno(), original.fileno(), 0, MIB) == len(content)
        subprocess.run(["cp", "-a", path, node.path / "copied"], check=True)
    for root in both_sides(node):
        assert files_in(root) == dict.fromkeys(["original", "sent", "copied"], content)


def test_locks_on_a_file_being_written(node):
    with (node.path / "lock").open("wb") as first, (node.path / "lock").open("r+b") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.lockf(first, fcntl.LOCK_EX, 10)
        for _ in both_sides(node):
            assert errno_of(lambda: fcntl.flock(second, fcntl.LOCK_SH | fcntl.LOCK_NB)) == errno.EAGAIN
            other = (
                "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 9)"
            )
            command = [sys.executable, "-S", "-c", other, node.path / "lock"]
            assert b"BlockingIOError" in subprocess.run(command, capture_output=True, check=False).stderr
        fcntl.flock(first, fcntl.LOCK_UN)
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.concurrent
def test_many_writers_at_once(node):
    def work(worker):
        for step in range(20):
            with (node.path / "shared.log").open("ab", buffering=0) as log:
                log.write(f"{worker} {step}\n".encode())
            overwrite(node.path / "slots", bytes([step]) * 1000, worker * 1000)
            (node.path / f"{worker}.tmp").write_bytes(bytes([step]) * 5000)
            (node.path / f"{worker}.tmp").rename(node.path / f"{worker}")
            assert (node.path / f"{worker}").read_bytes() == bytes([step]) * 5000

    node.release_flusher()
    (node.path / "slots").touch()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    for root in both_sides(node):
        found = files_in(root)
        lines = found.pop("shared.log").decode().splitlines()
        assert sorted(lines) == sorted(f"{worker} {step}" for worker in range(6) for step in range(20))
        assert found == {"slots": b"\x13" * 6000} | {f"{worker}": b"\x13" * 5000 for worker in range(6)}


def test_a_size_that_no_disk_holds_stops_nothing(node, existing):
    path, _ = existing("file", 10)
    try:
        os.truncate(path, 10**15)
    except OSError as error:
        assert error.errno == errno.EFBIG
    size = path.stat().st_size
    for root in both_sides(node):
        assert (root / "file").stat().st_size == size
