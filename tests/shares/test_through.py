"""With `--writes through`, a save ends as it does on the bare share, whatever that lacks."""

import ctypes
import errno
import os
import random
import shutil
import subprocess
import sys
import time

import pytest
from sources import NFS

import helpers
from rig import KIB, MIB, wait_for
from stalls import unless_stalled

DATA = random.Random(0).randbytes(3 * MIB + 5)
AT_FDCWD, RENAME_NOREPLACE, RENAME_EXCHANGE = -100, 1, 2


def rename_with(flags, old, new):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), flags) != 0:
        raise OSError(ctypes.get_errno(), "renameat2")


def save(top):
    (top / "new").write_bytes(DATA)


def overwrite(top):
    (top / "old").write_bytes(DATA)


def save_in_small_pieces(top):
    with (top / "new").open("wb", buffering=0) as file:
        for at in range(0, 300 * KIB, 7001):
            file.write(DATA[at : at + 7001])


def save_with_pauses_and_syncs(top):
    with (top / "new").open("wb", buffering=0) as file:
        file.write(DATA)
        time.sleep(0.05)
        file.write(DATA)
        os.fsync(file)
        file.write(b"end")
        assert os.fstat(file.fileno()).st_size == 2 * len(DATA) + 3


def save_and_replace(top):
    with (top / "tmp").open("xb") as file:
        file.write(DATA)
        file.flush()
        os.fsync(file)
    (top / "tmp").replace(top / "old")


def save_read_write(top):
    with (top / "new").open("w+b") as file:
        file.write(DATA)


def save_and_read_back(top):
    with (top / "new").open("w+b") as file:
        file.write(DATA)
        file.seek(0)
        return file.read() == DATA


def save_and_go_back(top):
    with (top / "new").open("wb", buffering=0) as file:
        file.write(DATA)
        os.pwrite(file.fileno(), b"header", 0)


def empty_and_save(top):
    with open(os.open(top / "old", os.O_WRONLY), "wb", buffering=0) as file:
        file.truncate(0)
        file.write(DATA)


def rename_while_open(top):
    with (top / "tmp").open("wb", buffering=0) as file:
        file.write(DATA)
        (top / "tmp").rename(top / "new")


def set_attributes_while_open(top):
    with (top / "new").open("wb", buffering=0) as file:
        file.write(DATA)
        os.fchmod(file.fileno(), 0o640)
        os.utime(file.fileno(), (10**9, 10**9))
    return (top / "new").stat().st_mtime, (top / "new").stat().st_mode


def copy_with_attributes(top):
    shutil.copy2(top / "old", top / "new")


def touch(top):
    (top / "new").touch()
    (top / "old").touch()


def append(top):
    for name in "old", "new", "new":
        with (top / name).open("ab") as file:
            file.write(b"line\n")


def edit(top):
    with (top / "old").open("r+b") as file:
        file.seek(5)
        file.write(b"edit")


def edit_by_mapping(top):
    """In a child, since a mapping's error is SIGBUS."""
    code = "import mmap; f = open('old', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[5:9] = b'edit'; m.flush()"
    if subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=top, capture_output=True, check=False
    ).returncode:
        raise OSError(errno.EIO, "the mapping failed")


def cut(top):
    os.truncate(top / "old", 10)


def preallocate(top):
    with (top / "new").open("wb", buffering=0) as file:
        os.posix_fallocate(file.fileno(), 0, 8 * KIB)


def replace_while_read(top):
    with (top / "old").open("rb") as file:
        file.read(10)
        save_and_replace(top)


def rename_unless_taken(top):
    rename_with(RENAME_NOREPLACE, top / "old", top / "new")


def exchange(top):
    save(top)
    rename_with(RENAME_EXCHANGE, top / "old", top / "new")


def link(top):
    os.link(top / "old", top / "new")


def symlink(top):
    (top / "new").symlink_to("old")


def rotate_directories(top):
    for step in range(3):
        (top / "tmp").mkdir()
        (top / "tmp/model").write_bytes(DATA[step:])
        directory = os.open(top / "tmp", os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
        (top / "tmp").rename(top / f"step-{step}")
        if step:
            assert (top / f"step-{step - 1}/model").read_bytes() == DATA[step - 1 :]
            shutil.rmtree(top / f"step-{step - 1}")


SAVES = [
    save,
    overwrite,
    save_in_small_pieces,
    save_with_pauses_and_syncs,
    save_and_replace,
    save_read_write,
    save_and_read_back,
    save_and_go_back,
    empty_and_save,
    rename_while_open,
    set_attributes_while_open,
    copy_with_attributes,
    touch,
    append,
    edit,
    edit_by_mapping,
    cut,
    preallocate,
    replace_while_read,
    rename_unless_taken,
    exchange,
    link,
    symlink,
    rotate_directories,
]


def outcome(action, top):
    try:
        return action(top)
    except OSError as error:
        return errno.errorcode[error.errno]


def files_in(top):
    return {name: hash(data) for name, data in helpers.files_in(top).items()} | {
        path.name: os.readlink(path) for path in top.iterdir() if path.is_symlink()
    }


@pytest.mark.sources("sshfs", "rclone", "bucket")
def test_what_succeeds_on_the_bare_share_succeeds_alike_and_the_rest_fails(source, mount):
    for way in "bare", "mounted":
        for action in SAVES:
            (source.disk / way / action.__name__).mkdir(parents=True)
            (source.disk / way / action.__name__ / "old").write_bytes(DATA[: 100 * KIB])
    root = mount(source.a / "mounted").path
    differences = {}
    for action in SAVES:
        name = action.__name__
        bare, found = outcome(action, source.b / "bare" / name), outcome(action, root / name)
        if found != bare:
            differences[name] = bare, found
        elif not isinstance(bare, str):
            expected = files_in(source.b / "bare" / name)
            # sshfs hides a replaced file until its last close, which the kernel sends after close() returns.
            wait_for(lambda: files_in(source.disk / "mounted" / name) == expected, name)  # noqa: B023
            if (files := outcome(files_in, root / name)) != expected:
                differences[name] = expected, files
    assert differences == {}


@pytest.mark.sources(*NFS[:2])
@pytest.mark.parametrize(("size", "count"), [(8 * KIB, 200), (MIB, 32)], ids=["small", "large"])
def test_nfs_gathers_the_writes_of_a_writer_that_pauses(source, mount, size, count):
    def calls_to_save(path):
        before = source.clients[0].calls()
        with path.open("wb", buffering=0) as file:
            for _ in range(count):
                file.write(bytes(size))
                time.sleep(0.025)
            os.fsync(file)
        time.sleep(0.5)  # for the last close
        return source.clients[0].calls() - before

    for name in "bare", "mounted":
        (source.disk / name).mkdir()
        os.listdir(source.a / name)
    root = mount(source.a / "mounted").path
    through, bare = calls_to_save(root / "model.pt"), calls_to_save(source.a / "bare/model.pt")
    # Each of the capture's checks costs three calls. Its flushes also cut up large writes, by chance.
    checks = 4 + size * count // (16 * MIB)
    with unless_stalled():
        assert through.total() - through["WRITE"] <= bare.total() - bare["WRITE"] + 3 * checks + 5
        assert through.total() <= (1.5 if size < MIB else 2.5) * bare.total()
