"""Temporary directories that may hold mounts."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import RigError
from .mounts import mount_table, unmount_below
from .waiting import wait_for


def remove_tree(path: Path) -> None:
    """Goes on until `path` is absent for a moment, though a daemon may be making and removing files in it."""

    def is_gone() -> bool:
        shutil.rmtree(path, ignore_errors=True)
        return not os.path.lexists(path)

    wait_for(is_gone, f"the removal of {path}")


@contextmanager
def scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yields a new directory that every user may enter, and removes it along with any mounts in it.

    The default parent is $TMPDIR or /var/tmp, since /tmp is often memory and not a disk.
    """
    path = Path(tempfile.mkdtemp(prefix="rig-", dir=parent or os.environ.get("TMPDIR") or "/var/tmp"))
    path = path.resolve()
    path.chmod(0o755)
    try:
        yield path
    finally:
        unmount_below(path)
        if any(entry.path.is_relative_to(path) for entry in mount_table()):
            raise RigError(f"{path}: not removed, because something in it cannot be unmounted")
        remove_tree(path)  # a daemon in the background may still be ending
