"""The mount table, and removing mounts. Nothing here waits for a daemon, which may be hung."""

import contextlib
import ctypes
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

MNT_FORCE = 1
MNT_DETACH = 2
CLONE_NEWNS = 0x20000
AT_FDCWD = -100
SYS_FSCONFIG = 431
SYS_FSPICK = 433
FSPICK_CLOEXEC = 1
FSCONFIG_CMD_RECONFIGURE = 7


@dataclass(frozen=True)
class MountEntry:
    path: Path
    filesystem: str
    device_minor: int


def mount_table() -> list[MountEntry]:
    """Returns the mounts, oldest first."""
    entries = []
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        fields = line.split(b" ")
        path = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), fields[4])
        filesystem = os.fsdecode(fields[fields.index(b"-") + 1])
        entries.append(MountEntry(Path(os.fsdecode(path)), filesystem, int(fields[2].split(b":")[1])))
    return entries


def enter_own_namespace() -> None:
    """Hides our mounts from parallel test runs, and theirs from us. Needs root, and the main thread.

    Otherwise each would list the other's mounts, and a namespace made by one would keep the other's alive.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a mount namespace")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def forget_inodes(path: Path) -> None:
    """Makes the kernel drop the unused names and inodes of the mount at `path`, as memory pressure does.

    Reconfiguring a filesystem, with no change, does that to it alone. Needs root.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    context = libc.syscall(SYS_FSPICK, AT_FDCWD, os.fsencode(path), FSPICK_CLOEXEC)
    if context < 0:
        raise OSError(ctypes.get_errno(), "cannot pick the filesystem", str(path))
    try:
        if libc.syscall(SYS_FSCONFIG, context, FSCONFIG_CMD_RECONFIGURE, None, None, 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot reconfigure the filesystem", str(path))
    finally:
        os.close(context)


def mounts_at(path: Path) -> list[MountEntry]:
    return [entry for entry in mount_table() if entry.path == path]


def is_mounted(path: str | Path) -> bool:
    """Whether something is mounted at `path`, dead or alive. Links in `path` are not followed."""
    return bool(mounts_at(Path(os.path.abspath(path))))


def abort_connection(entry: MountEntry) -> None:
    """Fails the requests that a FUSE mount has pending, where the control filesystem is there to do it."""
    if entry.filesystem.startswith("fuse"):
        with contextlib.suppress(OSError):
            Path(f"/sys/fs/fuse/connections/{entry.device_minor}/abort").write_text("1")


def force_unmount(entry: MountEntry) -> None:
    """Removes a mount however busy it is, and frees the readers that are stuck on it."""
    abort_connection(entry)
    if os.geteuid() == 0:
        ctypes.CDLL(None).umount2(os.fsencode(entry.path), MNT_FORCE | MNT_DETACH)
    else:
        subprocess.run(["fusermount3", "-uzq", entry.path], check=False)


def unmount_below(directory: Path) -> None:
    """Forces off every mount at or below `directory`."""
    entries = [entry for entry in mount_table() if entry.path.is_relative_to(directory)]
    # The way to one mountpoint can lead through another mount, which must not be left hanging.
    for entry in entries:
        abort_connection(entry)
    for entry in reversed(entries):
        force_unmount(entry)
