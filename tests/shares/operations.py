"""What a node can do in a history. Each takes its own root, then the other node's, then its arguments."""

import errno
import fcntl
import mmap
import os
import random
import shutil
import stat as modes
import tempfile
import zlib


def _bytes(size, tag):
    return (b"%d:" % tag + random.Random(tag).randbytes(size))[:size]


def _digest(content):
    return f"{len(content)} bytes, {content.partition(b':')[0][:6]!r}..., CRC {zlib.crc32(content):08x}"


def _put(path, mode, size, tag):
    with open(path, mode) as file:
        file.write(_bytes(size, tag))


def write(here, there, path, size, tag):
    _put(here / path, "wb", size, tag)


def create(here, there, path, size, tag):
    _put(here / path, "xb", size, tag)


def overwrite(here, there, path, size, tag):
    _put(here / path, "r+b", size, tag)


def append(here, there, path, size, tag):
    _put(here / path, "ab", size, tag)


def replace(here, there, path, size, tag):
    _put(here / f"{path}.{tag}.tmp", "wb", size, tag)
    os.rename(here / f"{path}.{tag}.tmp", here / path)


def truncate(here, there, path, size):
    with open(here / path, "r+b") as file:
        file.truncate(size)


def rename(here, there, path, new_path):
    os.rename(here / path, here / new_path)


def move_directory(here, there, path, new_path):
    """To any path, where `rename` gives a directory a free name beside its own."""
    os.rename(here / path, here / new_path)


def link(here, there, path, new_path):
    os.link(here / path, here / new_path, follow_symlinks=False)


def symlink(here, there, path, target):
    os.symlink(target, here / path)


def remove(here, there, path):
    os.unlink(here / path)


def mkdir(here, there, path):
    os.mkdir(here / path)


def rmdir(here, there, path):
    os.rmdir(here / path)


def recreate(here, there, path, size, tag):
    """Makes the directory of `path` anew, with that file alone."""
    shutil.rmtree((here / path).parent)
    (here / path).parent.mkdir()
    _put(here / path, "wb", size, tag)


def read(here, there, path):
    with open(here / path, "rb") as file:
        return os.fstat(file.fileno()).st_size, _digest(file.read())


def read_mapped(here, there, path):
    with open(here / path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return _digest(b"")
        # The kernel touches the pages, so that a fault is EFAULT here and no SIGBUS.
        with (
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages,
            tempfile.TemporaryFile() as copy,
        ):
            copy.write(pages)
            copy.seek(0)
            return _digest(copy.read())


def readlink(here, there, path):
    return os.readlink(here / path)


def listdir(here, there, path):
    return sorted(os.listdir(here / path))


def stat(here, there, path):
    found = os.lstat(here / path)
    return found.st_size if modes.S_ISREG(found.st_mode) else modes.filemode(found.st_mode)[0]


def contend(here, there, path):
    """Whether the other node gets the lock while this one has it, and then afterwards."""
    with open(here / path, "r+b") as ours, open(there / path, "r+b") as theirs:
        answers = []
        for ours_does in fcntl.LOCK_EX, fcntl.LOCK_UN:
            fcntl.flock(ours, ours_does | fcntl.LOCK_NB)
            answers.append(outcome_of(fcntl.flock, theirs, fcntl.LOCK_EX | fcntl.LOCK_NB))
        fcntl.flock(theirs, fcntl.LOCK_UN)
        return answers


def read_under_lock(here, there, path, size, tag):
    """Taking a lock shows what the other node wrote under it, through a descriptor that was open before."""
    with open(here / path, "rb", buffering=0) as ours:
        ours.read()
        with open(there / path, "r+b", buffering=0) as theirs:
            fcntl.flock(theirs, fcntl.LOCK_EX)
            theirs.write(_bytes(size, tag))
            fcntl.flock(theirs, fcntl.LOCK_UN)
        fcntl.flock(ours, fcntl.LOCK_SH)
        ours.seek(0)
        content = ours.read()
        fcntl.flock(ours, fcntl.LOCK_UN)
        return _digest(content)


class Refusal(str):
    """The name of an errno."""


def outcome_of(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return Refusal(errno.errorcode[error.errno])


OBSERVATIONS = (read, read_mapped, readlink, listdir, stat)
LOCKS = (contend, read_under_lock)
NAME_CHANGES = (rename, move_directory, link, symlink, remove, mkdir, rmdir, recreate)
WRITES = (write, create, replace, overwrite, append, truncate)
