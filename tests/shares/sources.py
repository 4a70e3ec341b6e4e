"""Every kind of source, each with two clients."""

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

from rig import Daemon, RcloneMount, Share, SshfsMount, nfs, scratch_directory

HABITS = {
    "simulated": {"silly_rename": True},
    # Like Lustre or CephFS, with a server whose clock is behind.
    "coarse": {
        "whole_seconds": True,
        "skew_seconds": -90,
        "directory_sums": True,
        "listing_attributes": False,
        "keeps_open_files": True,
    },
    # Like a FUSE client of object storage, whose clock is ahead.
    "bucket": {
        "own_inodes": True,
        "whole_seconds": True,
        "no_ctime": True,
        "skew_seconds": 90,
        "frozen_directories": True,
        "listing_attributes": False,
        "close_to_open": False,
        "cache_seconds": 1,
    },
}
NFS = ("nfs3", "nfs4", "nfs3-squashed", "nfs4-squashed")
KINDS = ("plain", *HABITS, "sshfs", "rclone", *NFS)
# A change within one tick of the kernel can escape a bare NFS client, and rclone keeps names as long.
TICK_S = 0.011


@dataclass
class Source:
    """`a` and `b` are where two nodes see the server's `disk`. `clients` are their mounts, if any."""

    kind: str
    disk: Path
    clients: tuple

    @property
    def a(self):
        return self.clients[0].path if self.clients else self.disk

    @property
    def b(self):
        """Waits a tick on NFS, so that a change made there moves the times that `a` has just seen."""
        if self.kind in NFS:
            time.sleep(TICK_S)
        return self.clients[1].path if self.clients else self.disk

    def heal(self):
        for client in self.clients:
            if isinstance(client, Share) and client.process.poll() is None:
                client.heal()


def _simulated_clients(stack, kind, disk, scratch, cached):
    first = stack.enter_context(Share(scratch / "a", disk=disk, server_locks=True))
    first.set(latency_ms=0, bandwidth=0, **HABITS[kind])
    if not cached:
        first.set(cache_seconds=0)
    return first, stack.enter_context(first.second_client(scratch / "b"))


def _real_client(kind, disk, path, is_first, cached):
    if kind == "sshfs":
        uncached = ("dir_cache=no", "attr_timeout=0", "entry_timeout=0")
        return SshfsMount(disk, path, *(() if cached else uncached))
    if kind == "rclone":
        # It caches checksums too. With no time at all for directories, it spins.
        uncached = ("--dir-cache-time=10ms", "--attr-timeout=0s", "--no-checksum")
        return RcloneMount(disk, path, *(() if cached else uncached))
    version = "3" if kind.startswith("nfs3") else "4.2" if is_first else "4.1"
    return nfs.NfsMount(disk, path, version, *(() if cached else ("actimeo=0", "lookupcache=none")))


@contextlib.contextmanager
def open_source(kind, scratch, *, cached=True):
    """Yields an empty Source. Unless `cached`, its clients keep neither names nor attributes."""
    with contextlib.ExitStack() as stack:
        parent = nfs.export(root_squash=kind.endswith("-squashed")) if kind in NFS else scratch
        disk = stack.enter_context(scratch_directory(parent))
        os.chmod(disk, 0o777)
        if kind == "plain":
            clients = ()
        elif kind in HABITS:
            clients = _simulated_clients(stack, kind, disk, scratch, cached)
        else:
            mounts = [_real_client(kind, disk, scratch / name, name == "a", cached) for name in "ab"]
            clients = tuple(map(stack.enter_context, mounts))
        yield Source(kind, disk, clients)
        for client in clients:
            if isinstance(client, Daemon) and client.stderr:
                print(f"the client at {client.path} said:\n{client.stderr}")
