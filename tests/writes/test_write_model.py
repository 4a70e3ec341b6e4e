"""Seeded random operations give on the mount what they give on a plain directory."""

import errno
import mmap
import os
import random
import stat

import pytest
from writing import LONG_AGO_NS, SEEDS, assert_same_tree, each_mode_and_bare, fsync_path

from rig import KIB, make_file

STEPS = 400
DIRECTORIES = ["d", "e", "d/e", "e/d"]
FILES = ["a", "b.pt", "c.log"]
SLOTS = 3
OPEN_FLAGS = [
    os.O_RDONLY,
    os.O_RDWR,
    os.O_RDWR | os.O_CREAT,
    os.O_RDWR | os.O_TRUNC,
    os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    os.O_WRONLY | os.O_CREAT | os.O_APPEND,
]


def noise(length):
    return random.Random(length).randbytes(length)


class Player:
    """Does operations in a directory. Each returns what must be the same everywhere."""

    def __init__(self, root):
        self.root = root
        self.fds = {}

    def play(self, name, *arguments):
        try:
            return getattr(self, name)(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def fd(self, slot):
        return self.fds.get(slot, 1 << 20)

    def open(self, slot, path, flags):
        self.close(slot)
        if (self.root / path).is_dir():
            return
        self.fds[slot] = os.open(self.root / path, flags, 0o664)

    def close(self, slot):
        if slot in self.fds:
            os.close(self.fds.pop(slot))

    def write(self, slot, length):
        return os.write(self.fd(slot), noise(length + 1))

    def pwrite(self, slot, length, offset):
        return os.pwrite(self.fd(slot), noise(length + 1), offset)

    def pread(self, slot, length, offset):
        return os.pread(self.fd(slot), length, offset)

    def forget_pages(self, slot):
        os.posix_fadvise(self.fd(slot), 0, 0, os.POSIX_FADV_DONTNEED)

    # Filesystems differ on whether these three change the mtime, so they set it.
    def ftruncate(self, slot, length):
        os.ftruncate(self.fd(slot), length)
        os.utime(self.fd(slot))

    def fallocate(self, slot, length, offset):
        os.posix_fallocate(self.fd(slot), offset, length + 1)
        os.utime(self.fd(slot))

    def store_in_map(self, slot, offset):
        if size := os.fstat(self.fd(slot)).st_size:
            with mmap.mmap(self.fd(slot), size) as mapped:
                mapped[offset % size] ^= 0xFF
                mapped.flush()
            os.utime(self.fd(slot))

    def fsync(self, slot):
        os.fsync(self.fd(slot))

    def fstat(self, slot):
        info = os.fstat(self.fd(slot))
        return info.st_mode, info.st_size, info.st_nlink

    def save(self, path, length):
        (self.root / path).write_bytes(noise(length))

    def append(self, path, length):
        with (self.root / path).open("ab") as file:
            file.write(noise(length))

    def load(self, path):
        return (self.root / path).read_bytes()

    def truncate(self, path, length):
        if (self.root / path).stat().st_size != length:
            os.truncate(self.root / path, length)

    def stat(self, path):
        info = (self.root / path).lstat()
        return (info.st_mode, info.st_size, info.st_nlink) if stat.S_ISREG(info.st_mode) else info.st_mode

    def rename(self, path, other):
        (self.root / path).rename(self.root / other)

    def link(self, path, other):
        os.link(self.root / path, self.root / other, follow_symlinks=False)

    def symlink(self, path, other):
        (self.root / path).symlink_to(other)

    def unlink(self, path):
        (self.root / path).unlink()

    def chmod(self, path, mode):
        (self.root / path).chmod(mode)

    def utime(self, path, offset):
        os.utime(self.root / path, ns=(LONG_AGO_NS, LONG_AGO_NS + offset))

    def setxattr(self, path, length):
        os.setxattr(self.root / path, f"user.{length % 2}", noise(length % 100))

    def removexattr(self, path):
        os.removexattr(self.root / path, "user.0")

    def mkdir(self, directory):
        (self.root / directory).mkdir()

    def rmdir(self, directory):
        (self.root / directory).rmdir()

    def move_directory(self, directory, other_directory):
        self.rename(directory, other_directory)

    def empty(self, directory):
        for name in FILES:
            (self.root / directory / name).unlink(missing_ok=True)

    def listdir(self, directory):
        return sorted((entry.name, entry.is_symlink()) for entry in os.scandir(self.root / directory))

    def fsync_directory(self, directory):
        fsync_path(self.root / directory)


WEIGHTS = {
    **dict.fromkeys(["open", "save", "rename"], 8),
    **dict.fromkeys(["close", "write", "pwrite", "pread", "load", "append", "mkdir"], 4),
    **dict.fromkeys(["forget_pages", "ftruncate", "fsync", "fstat", "stat", "link", "unlink", "listdir"], 2),
    **dict.fromkeys(["move_directory", "rmdir", "store_in_map", "truncate"], 2),
    **dict.fromkeys(["fallocate", "symlink", "chmod", "utime", "setxattr", "removexattr", "empty"], 1),
    "fsync_directory": 1,
}


def choose_operation(generator):
    """Each parameter's name says what kind of value it takes."""
    choice = generator.choice

    def path():
        return choice(["", "", "", "d/", "d/", "e/", "d/e/", "e/d/"]) + choice(FILES)

    def size():
        return choice(
            [0, generator.randrange(100), generator.randrange(200 * KIB), choice([4, 64, 128]) * KIB]
        )

    values = {
        "slot": lambda: generator.randrange(SLOTS),
        "flags": lambda: choice(OPEN_FLAGS),
        "mode": lambda: choice([0o600, 0o644, 0o755]),
        "path": path,
        "other": path,
        "length": size,
        "offset": size,
        "directory": lambda: choice(DIRECTORIES),
        "other_directory": lambda: choice(DIRECTORIES),
    }
    [name] = generator.choices(list(WEIGHTS), list(WEIGHTS.values()))
    code = getattr(Player, name).__code__
    return name, *(values[parameter]() for parameter in code.co_varnames[1 : code.co_argcount])


@each_mode_and_bare
@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.concurrent), *range(1, 3 * SEEDS)])
def test_the_mount_agrees_at_every_step_and_the_share_after_sync(scratch, node, seed):
    generator = random.Random(seed)
    model, player = Player(scratch / "model"), Player(node.path)
    for root in model.root, node.disk:
        for name in "a", "c.log", "d/b.pt":
            make_file(root / name, 150 * KIB, seed=name)

    try:
        for step in range(STEPS):
            # In turn, the flusher runs beside the operations or finds them all waiting.
            if step % 100 == 0 and (seed + step // 100) % 2:
                node.hold_flusher()
            operation = choose_operation(generator)
            expected = model.play(*operation)
            print(step, *operation, "->", repr(expected)[:40])
            assert player.play(*operation) == expected

            if step % 100 == 99:
                assert_same_tree(node.path, model.root)
                if generator.random() < 0.5:
                    for slot in range(SLOTS):
                        model.close(slot)
                        player.close(slot)
                node.release_flusher()
                print("synced")
                assert_same_tree(node.disk, model.root)
                assert_same_tree(node.path, model.root)
    finally:
        for slot in range(SLOTS):
            model.play("close", slot)
            player.play("close", slot)
