"""What several test files do to mounts and their readers."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rig import run_stoker, wait_for

both_modes = pytest.mark.parametrize("mode", [(), ("--read-only",)], ids=["default", "read-only"])


def errno_of(call):
    with pytest.raises(OSError) as caught:
        call()
    return caught.value.errno


def drop_pages(*paths):
    """Makes the kernel ask the daemon again."""
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(fd)


def read_or_none(path):
    try:
        return path.read_bytes()
    except OSError:
        return None


def wait_until_reads(path, content, timeout=30):
    wait_for(lambda: read_or_none(path) == content, f"the new content of {path}", timeout, 0.02)


def overwrite(path, content, offset=0):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def await_cached(path):
    """A reader gets its bytes before the cache does."""

    def is_cached():
        facts = json.loads(run_stoker("inspect", path, "--json", check=True).stdout)
        return facts["cached_bytes"] == path.stat().st_size

    wait_for(is_cached, f"{path.name} to reach the cache")


def cache_files(daemon, pattern="*"):
    return sorted(path for path in daemon.cache.rglob(pattern) if path.is_file())


def files_in(root):
    """The bytes of every regular file, by relative path. A daemon may be renaming and removing some."""
    found = {}
    for path in root.rglob("*"):
        try:
            if path.is_file() and not path.is_symlink():
                found[str(path.relative_to(root))] = path.read_bytes()
        except FileNotFoundError:
            if os.path.lexists(path):
                raise
    return found


def disk_usage(root):
    """A walk is no snapshot: it may count room both before it is freed and after it is used again."""

    def walk():
        blocks = 0
        for path in root, *root.rglob("*"):
            with contextlib.suppress(FileNotFoundError):
                blocks += path.lstat().st_blocks
        return blocks * 512

    return min(walk(), walk())


def open_files(pid):
    """What the descriptors of a process lead to, of those that it does not close meanwhile."""
    targets = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(link))
    return targets


def start_python(code, *args, **options):
    return subprocess.Popen(
        [sys.executable, "-S", "-c", code, *map(str, args)], stdout=subprocess.PIPE, text=True, **options
    )


@contextlib.contextmanager
def running(process):
    try:
        yield process
    finally:
        process.kill()
        process.communicate(timeout=20)


def as_user(uid, *groups):
    """The words that run a command as a user who needs no account."""
    extra = [f"--groups={','.join(map(str, groups))}"] if groups else ["--clear-groups"]
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", *extra]
