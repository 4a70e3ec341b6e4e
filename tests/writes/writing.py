"""Writable mounts, and what the tests of writes do with them."""

import contextlib
import errno
import json
import os
import signal
import stat
import uuid
from pathlib import Path
from typing import NamedTuple

import pytest

import helpers
from rig import run_stoker, wait_for

MODES = ["through", "back"]
each_mode = pytest.mark.parametrize("mode", MODES)
# The bare share runs these too, which proves both it and the test.
each_mode_and_bare = pytest.mark.parametrize("mode", ["bare", *MODES])

SEEDS = int(os.environ.get("STOKER_TEST_SEEDS", "2"))  # scales the random tests
GATE = "gate"
LONG_AGO_NS = 1_000_000_000_123_456_789


class Node:
    """A mount of a share, as one node of a cluster has it. `disk` shows the share's files without delay."""

    def __init__(self, mount, share, mode, flags, options):
        self.share = share
        self.disk = share.disk
        self.mode = mode
        self.path = share.path
        self._mount = mount
        self._flags = flags
        self._options = options
        if mode != "bare":
            self.start()

    def start(self, *flags):
        """Mounts again with the same cache directory. `flags` replace the first ones."""
        flags = flags or ("--writes", self.mode, *self._flags)
        self.daemon = self._mount(self.share.path, *flags, "--no-restart", **self._options)
        self.path = self.daemon.path
        self.pid = self.status()["pid"]
        self.staging = self.daemon.cache / "stoker-writes"
        self._options |= {"path": self.path, "cache": self.daemon.cache}

    def reboot(self):
        """The next daemon finds that the node has been down."""
        self._options["env"] = self._options.get("env", {}) | {"STOKER_BOOT_ID": str(uuid.uuid4())}

    def status(self):
        return self.daemon.status()

    def try_sync(self, *flags, timeout=0.3):
        return run_stoker("sync", self.path, "--timeout", timeout, *flags)

    def sync(self):
        """With `through` there is nothing to wait for, so nothing is done."""
        if self.mode == "back":
            result = self.try_sync(timeout=40)
            assert result.returncode == 0, result.stdout + result.stderr

    def drain(self):
        """A sync after which nothing is unsent, though not all need have landed. Returns its notes."""
        result = self.try_sync("--json", timeout=40)
        report = json.loads(result.stdout)
        assert (result.returncode, report["unsent_count"]) == (bool(report["incident_count"]), 0), (
            result.stderr
        )
        return report["notes"]

    def hold_flusher(self):
        """Writes a file that cannot land, which holds back all later changes until the share is healed."""
        if self.mode == "back":
            self.share.set(only=GATE, write_errno=errno.EIO)
            (self.path / GATE).write_bytes(os.urandom(8))

    def release_flusher(self):
        self.share.heal()
        self.sync()

    def crash(self):
        """Kills the daemon, unless it is dead already, and leaves its mount dead."""
        if not has_ended(self.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.daemon.kill()
        wait_for(lambda: has_ended(self.pid), "the daemon to end", interval=0.002)


def has_ended(pid):
    """A process shows as a zombie before its last thread has gone, and with that its locks."""
    try:
        is_zombie = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
        return is_zombie and len(os.listdir(f"/proc/{pid}/task")) == 1
    except (FileNotFoundError, ProcessLookupError):
        return True


def fsync_path(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def files_in(root):
    return {name: data for name, data in helpers.files_in(root).items() if os.path.basename(name) != GATE}


class Entry(NamedTuple):
    mode: str
    content: bytes | str | None
    links: int | None
    mtime_ns: int | None
    xattrs: dict


def describe(path):
    """All that two copies of a file should have in common. Only an mtime that was set counts."""
    info = path.lstat()
    mtime_ns = info.st_mtime_ns if info.st_mtime_ns < LONG_AGO_NS * 1.1 else None
    if stat.S_ISLNK(info.st_mode):
        return Entry("link", os.readlink(path), None, mtime_ns, {})
    xattrs = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    if stat.S_ISREG(info.st_mode):
        return Entry(stat.filemode(info.st_mode), path.read_bytes(), info.st_nlink, mtime_ns, xattrs)
    return Entry(stat.filemode(info.st_mode), None, None, mtime_ns, xattrs)


def tree_of(root):
    paths = [Path(top, name) for top, directories, files in os.walk(root) for name in directories + files]
    return {str(path.relative_to(root)): describe(path) for path in paths if path.name != GATE}


def assert_same_tree(found_root, expected_root):
    found, expected = tree_of(found_root), tree_of(expected_root)
    assert sorted(found) == sorted(expected)
    for name, entry in expected.items():
        for field, value in entry._asdict().items():
            assert getattr(found[name], field) == value, f"the {field} of {found_root / name}"
