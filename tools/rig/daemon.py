"""A FUSE daemon that runs in the foreground as our child."""

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from .errors import RigError
from .mounts import force_unmount, mounts_at
from .waiting import wait_for

Self = TypeVar("Self", bound="Daemon")

STOP_TIMEOUT_S = 20
ORPHAN_TIMEOUT_S = 10

# The children of killed daemons, in /proc. They end by themselves, but until then they answer on the mount
# and hold the cache directory, so a daemon that started at once would be refused.
_orphans: list[Path] = []


def _status_of(process: Path) -> list[bytes]:
    """Its state, its parent and so on; nothing if it has gone."""
    try:
        return (process / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def _note_children(parent: int) -> None:
    _orphans.extend(
        path for path in Path("/proc").glob("[0-9]*") if _status_of(path)[1:2] == [b"%d" % parent]
    )


def _has_ended(process: Path) -> bool:
    status = _status_of(process)
    return not status or (status[0], status[17]) == (b"Z", b"1")  # a zombie may still have other threads


def await_orphans() -> None:
    with contextlib.suppress(RigError):  # one may be stuck on a share that hangs
        wait_for(lambda: all(map(_has_ended, _orphans)), timeout=ORPHAN_TIMEOUT_S, interval=0.002)
    _orphans.clear()


def _is_dead_mount(path: Path) -> bool:
    try:
        os.statvfs(path)  # unlike stat, never answered from the kernel's cache
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


class Daemon:
    """Runs `command`, which mounts `path`. As a context manager it starts and stops itself."""

    def __init__(
        self,
        command: Sequence[str | Path],
        path: Path,
        *,
        env: Mapping[str, str] | None = None,
        piped: bool = False,
    ) -> None:
        self.path = Path(os.path.abspath(path))
        self.killed = False
        self._command = [str(word) for word in command]
        self._env = env or {}
        self._stdio = subprocess.PIPE if piped else subprocess.DEVNULL
        self._mounts_beneath = 0
        self._final_stderr: str | None = None

    def __enter__(self: Self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def stderr(self) -> str:
        """All that the daemon has written to standard error so far."""
        if self._final_stderr is not None:
            return self._final_stderr
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def start(self: Self) -> Self:
        """Returns once the mount answers. A dead mount at the path is the daemon's to clear."""
        await_orphans()
        earlier_mounts = len(mounts_at(self.path))
        replaces_dead_mount = earlier_mounts > 0 and _is_dead_mount(self.path)
        self._mounts_beneath = earlier_mounts - replaces_dead_mount
        if not earlier_mounts:
            self.path.mkdir(parents=True, exist_ok=True)

        self.killed = False
        self._final_stderr = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (stop() closes it)
        # In a session of its own it misses Ctrl-C, so mounts are taken down in order.
        self.process = subprocess.Popen(
            self._command,
            stdin=self._stdio,
            stdout=self._stdio,
            stderr=self._log,
            env={**os.environ, **self._env},
            start_new_session=True,
        )
        try:
            wait_for(lambda: self._answers(replaces_dead_mount), f"a mount at {self.path}", 60, 0.002)
        except BaseException:
            self.kill()
            self.stop()
            raise
        return self

    def _answers(self, replaces_dead_mount: bool) -> bool:
        if self.process.poll() is not None:
            raise RigError(
                f"{shlex.join(self._command)} ended with status {self.process.returncode}: {self.stderr}"
            )
        if replaces_dead_mount and _is_dead_mount(self.path):
            return False
        if len(mounts_at(self.path)) <= self._mounts_beneath:
            return False
        # The call waits for the daemon's first answer; whether that is an error is the caller's business.
        with contextlib.suppress(OSError):
            self.path.stat()
        return True

    def kill(self) -> None:
        """Sends SIGKILL and leaves the dead mount in place, as a crash would."""
        self.killed = True
        _note_children(self.pid)
        self.process.kill()
        self._ends_within(STOP_TIMEOUT_S)

    def stop(self) -> int | None:
        """Sends SIGTERM, then SIGKILL if need be, and leaves no mount. Returns the exit status.

        That is None if the process is stuck in the kernel. A second call does nothing.
        """
        if self._final_stderr is None:
            self.process.send_signal(signal.SIGTERM)
            if not self._ends_within(STOP_TIMEOUT_S):
                self.process.kill()
            self._clear_mountpoint()
            self._ends_within(STOP_TIMEOUT_S)
            self._final_stderr = self.stderr
            for stream in self._log, self.process.stdin, self.process.stdout:
                if stream is not None:
                    with contextlib.suppress(BrokenPipeError):
                        stream.close()
        return self.process.poll()

    def _clear_mountpoint(self) -> None:
        ours = mounts_at(self.path)[self._mounts_beneath :]
        # After a crash, a live mount at the path belongs to a successor.
        if ours and (self.process.poll() is None or _is_dead_mount(self.path)):
            force_unmount(ours[-1])

    def _ends_within(self, seconds: float) -> bool:
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True
