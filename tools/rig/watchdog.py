"""A deadline that holds even when the process under it is stuck on a hung mount.

A reader of a FUSE file can be beyond the reach of signals, and hold Python's lock meanwhile. So another
process keeps the time, and frees the reader by forcing the mounts off. It does the same if its parent dies.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .mounts import unmount_below

REPEAT_S = 30


class Watchdog:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    @contextmanager
    def guard(self, directories: Sequence[Path], seconds: float) -> Iterator[None]:
        """After `seconds` in the block, sends us SIGALRM and forces off the mounts below `directories`."""
        self._send(directories, seconds)
        try:
            yield
        finally:
            self._send([], None)

    def close(self) -> None:
        self._process.communicate()

    def _send(self, directories: Sequence[Path], seconds: float | None) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps([list(map(str, directories)), seconds]).encode() + b"\n")


def _watch() -> None:
    parent = os.getppid()
    directories: list[str] = []
    seconds: float | None = None
    with open(sys.stdin.fileno(), "rb", buffering=0) as orders:
        parent_lives = True
        while parent_lives:
            if select.select([orders], [], [], seconds)[0]:
                if line := orders.readline():
                    directories, seconds = json.loads(line)
                    continue
                parent_lives = False
            elif parent_lives := os.getppid() == parent:
                os.kill(parent, signal.SIGALRM)
                seconds = REPEAT_S
            for directory in directories:
                unmount_below(Path(directory))


if __name__ == "__main__":
    _watch()
