"""The kernel's NFS client and server. These work inside the guest (see rig.guest) and nowhere else."""

import ctypes
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from . import guest
from .errors import RigError
from .mounts import MNT_DETACH, mounts_at

SERVER_ROOT = Path("/srv")
SERVER_THREADS = 8


def _require_guest() -> None:
    if not guest.is_inside():
        raise RigError("NFS is served only inside tools/guest")


def export(*, root_squash: bool = False) -> Path:
    """An exported directory, on the server's own disk."""
    _require_guest()
    return SERVER_ROOT / ("squashed" if root_squash else "open")


@contextmanager
def outage() -> Iterator[None]:
    """Stops the server, and starts it again, as a reboot would."""
    _require_guest()
    subprocess.run(["rpc.nfsd", "0"], check=True)
    try:
        yield
    finally:
        subprocess.run(["rpc.nfsd", str(SERVER_THREADS)], check=True)


class NfsMount:
    """Shows `disk`, which is in an export, at `path`, with caches of its own.

    The server takes all mounts of one `version` of NFSv4 for one client, so two nodes need 4.1 and 4.2.
    """

    def __init__(self, disk: Path, path: Path, version: str, *options: str) -> None:
        self.disk, self.path = disk, path
        self._remote = disk if version == "3" else "/" / disk.relative_to(SERVER_ROOT)
        callback = [] if version == "3" else ["clientaddr=127.0.0.1"]
        self._options = ",".join([f"vers={version}", "addr=127.0.0.1", "nosharecache", *callback, *options])

    def __enter__(self) -> "NfsMount":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> "NfsMount":
        _require_guest()
        self.path.mkdir(parents=True, exist_ok=True)
        source, target = os.fsencode(f"127.0.0.1:{self._remote}"), os.fsencode(self.path)
        if ctypes.CDLL(None, use_errno=True).mount(source, target, b"nfs", 0, self._options.encode()) != 0:
            raise RigError(
                f"cannot mount {self._remote} with {self._options}: {os.strerror(ctypes.get_errno())}"
            )
        return self

    def stop(self) -> None:
        """Whoever still has a file open keeps the old mount."""
        if mounts_at(self.path):
            ctypes.CDLL(None).umount2(os.fsencode(self.path), MNT_DETACH)

    def calls(self) -> Counter[str]:
        """The calls that this mount has made, by their names in the protocol."""
        for section in Path("/proc/self/mountstats").read_text().split("\ndevice "):
            if f" mounted on {self.path} with fstype nfs" in section:
                counts = re.findall(r"^\s*([A-Z_]+): (\d+) ", section.partition("per-op statistics")[2], re.M)
                return +Counter({name: int(count) for name, count in counts})
        raise RigError(f"{self.path}: not an NFS mount")
