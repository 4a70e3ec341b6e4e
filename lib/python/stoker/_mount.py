"""Mounts that last as long as a program uses them.

`stoker run` makes or joins the mount, and its command is a shell that waits for a line on a pipe. So the
rules of sharing are the command's own, and the mount is let go however this process ends.
"""

import atexit
import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import IO

from . import _locate
from ._errors import Error, UsageError

StrPath = str | os.PathLike[str]

# A scheduler warns a whole job with these signals, and the job may still need its files to save its state.
_HOLDER = 'trap "" HUP INT TERM USR1 USR2; printf "%s\\0" "$STOKER_MOUNT"; exec >&-; read -r line'
_EXIT_FAILURE = 1
_EXIT_USAGE = 2


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, given in options.items():
        flag = "--" + name.removesuffix("_").replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                yield flag
            elif isinstance(value, timedelta):
                yield f"{flag}={value.total_seconds():f}"
            elif isinstance(value, os.PathLike | bytes):
                yield f"{flag}={os.fsdecode(value)}"
            elif value is not None and value is not False:
                yield f"{flag}={value}"


def _operand(path: StrPath) -> str:
    text = os.fsdecode(path)
    return f"./{text}" if text.startswith("-") else text


def _read_until_nul(stream: IO[bytes]) -> bytes | None:
    received = b""
    while not received.endswith(b"\0"):
        if not (more := stream.read(4096)):
            return None
        received += more
    return received[:-1]


class Mount:
    """A hold on a mount, from `stoker.mount`. `with` gives its `path`, and closes it at the end."""

    path: Path

    def __init__(self, arguments: list[str]) -> None:
        self._owner = os.getpid()
        self._messages = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts until close)
        try:
            self._runner = subprocess.Popen(
                [_locate.program(), "run", *arguments, "--", "/bin/sh", "-c", _HOLDER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._messages,
                bufsize=0,
                start_new_session=True,  # a program may catch Ctrl-C and go on
            )
        except BaseException:
            self._messages.close()
            raise
        self._heard = 0
        atexit.register(self._close_at_exit)
        assert self._runner.stdout
        with self._runner.stdout as announcement:
            path = _read_until_nul(announcement)
        if path is None:
            cause = self._let_go()
            kind = UsageError if self._runner.returncode == _EXIT_USAGE else Error
            raise kind(cause or f"stoker run ended with status {self._runner.returncode}")
        self.path = Path(os.fsdecode(path))
        if warning := self._new_messages():
            warnings.warn(warning.removeprefix("warning: "), RuntimeWarning, stacklevel=3)

    def _new_messages(self) -> str:
        fd = self._messages.fileno()
        said = os.pread(fd, os.fstat(fd).st_size, self._heard)
        self._heard += len(said)
        return "\n".join(line.removeprefix("stoker: ") for line in os.fsdecode(said).splitlines())

    def _let_go(self) -> str:
        """Returns the last words of `stoker run`."""
        pipe = self._runner.stdin
        assert pipe
        atexit.unregister(self._close_at_exit)
        # Closing the pipe would not do, as forked children have it open too.
        with pipe, contextlib.suppress(BrokenPipeError):
            pipe.write(b"\n")
        with self._messages:
            self._runner.wait()
            return self._new_messages()

    def close(self) -> None:
        """Lets go. The last user waits until the mount has ended. In a forked child this does nothing.

        Raises `Error` unless all that was written is on the share, under the name that it was given.
        """
        if os.getpid() != self._owner or self._runner.stdin is None or self._runner.stdin.closed:
            return
        words = self._let_go()
        if self._runner.returncode == _EXIT_FAILURE:
            raise Error(words)

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except Error as error:
            print(f"stoker: {error}", file=sys.stderr)
            # Python ignores what an exit handler raises. The C library's handlers run once it has cleaned up.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(_EXIT_FAILURE), None)

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<stoker.Mount at {str(self.path)!r}>"


def mount(source: StrPath, mountpoint: StrPath | None = None, **options: object) -> Mount:
    """Mounts `source` until the result is closed or the program ends.

    `options` are the flags of `stoker mount`, as in `read_only=True, cache_size="200G"`. A list repeats a
    flag. Processes of one user that name the same source and options share one mount.
    """
    if options.get("in_place"):
        raise UsageError("in_place: only `stoker run` can do that; pass the source as the mountpoint instead")
    places = [source] if mountpoint is None else [source, mountpoint]
    return Mount([*map(_operand, places), *_flags(options)])
