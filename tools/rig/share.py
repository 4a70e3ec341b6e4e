"""The simulated slow share."""

import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from urllib.parse import unquote_to_bytes

from .daemon import Daemon
from .errors import RigError
from .programs import BUILD, find_program


@dataclass(frozen=True)
class Counters:
    """What has reached the share since its last reset."""

    round_trips: int
    lookups: int
    getattrs: int
    listings: int
    opens: int
    reads: int
    bytes_read: int
    peak_reads: int
    held_calls: int  # held by a hang at this moment


class Share(Daemon):
    """Shows `disk` (by default `directory`/disk), read-only and slowly, at `path` (`directory`/share)."""

    def __init__(self, directory: Path, *, disk: Path | None = None) -> None:
        self.disk = disk or directory / "disk"
        if disk is None:
            self.disk.mkdir(parents=True, exist_ok=True)
        program = find_program("SLOWSHARE", BUILD / "tools/share/slowshare")
        super().__init__([program, self.disk, directory / "share"], directory / "share", piped=True)
        self._control_lock = threading.Lock()

    def counters(self) -> Counters:
        return Counters(**self._ask("counters"))

    def paths_read(self) -> dict[str, int]:
        """Returns the bytes read since the last reset, by path relative to the share."""
        return {os.fsdecode(unquote_to_bytes(path)): size for path, size in self._ask("paths").items()}

    def reset(self) -> None:
        self._ask("reset")

    def set(
        self,
        *,
        latency_ms: float | None = None,
        bandwidth: float | None = None,
        cache_seconds: float | None = None,
        listing_attributes: bool | None = None,
        read_errno: int | None = None,
        call_errno: int | None = None,
        hang: Literal["all", "reads", False] | None = None,
    ) -> None:
        """Changes the settings that are named.

        latency_ms          a round trip; 2 at first
        bandwidth           bytes a second for all reads together; 200e6 at first, 0 for no limit
        cache_seconds       how long the kernel keeps the names and attributes that it gets from now on; 30
        listing_attributes  whether attributes come with listings (NFS) or cost a trip each (Lustre)
        read_errno          fails reads of data; 0 heals
        call_errno          fails every call; 0 heals
        hang                holds calls until it is False again, or their caller is killed
        """
        if hang not in (None, False, "all", "reads"):
            raise ValueError(f"hang is {hang!r}, not 'all', 'reads' or False")
        settings = {
            "latency_us": None if latency_ms is None else latency_ms * 1000,
            "bytes_per_second": bandwidth,
            "cache_ms": None if cache_seconds is None else cache_seconds * 1000,
            "listing_attributes": listing_attributes,
            "read_errno": read_errno,
            "call_errno": call_errno,
            "hang_reads": None if hang is None else bool(hang),
            "hang_calls": None if hang is None else hang == "all",
        }
        for name, value in settings.items():
            if value is not None:
                self._ask(f"set {name} {round(value)}")

    def heal(self) -> None:
        """Ends every fault."""
        self.set(read_errno=0, call_errno=0, hang=False)

    def _ask(self, command: str) -> dict[str, Any]:
        commands, answers = self.process.stdin, self.process.stdout
        assert commands is not None and answers is not None
        with self._control_lock:
            try:
                os.write(commands.fileno(), f"{command}\n".encode())
                line = answers.readline()
            except BrokenPipeError:
                line = b""
        if not line:
            raise RigError(f"the share at {self.path} has ended: {self.stderr}")
        answer: dict[str, Any] = json.loads(line)
        if isinstance(answer.get("error"), str):
            raise RigError(f"slowshare: {command}: {answer['error']}")
        return answer
