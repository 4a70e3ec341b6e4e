"""The simulated slow share."""

import errno
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote_to_bytes

from .daemon import Daemon
from .errors import RigError
from .programs import BUILD, find_program

# The kinds of call, in the order of slowshare/state.h. "query" is any question about names or attributes,
# "create" any open for writing, "resize" truncate or fallocate, and "close" that of a writable descriptor.
CHANGES = ("create", "write", "resize", "setattr", "mkdir", "link", "rename", "remove", "sync", "close")
CALLS = ("query", "open", "read", "lock", *CHANGES)
GROUPS = {"all": CALLS, "reads": ("read",), "changes": CHANGES}

Calls = str | Iterable[str]  # a kind, a group, or several kinds


def _mask_of(calls: Calls) -> int:
    kinds = set(GROUPS.get(calls, (calls,)) if isinstance(calls, str) else calls)
    if not kinds <= set(CALLS):
        raise ValueError(f"{calls!r} is not among {', '.join([*GROUPS, *CALLS])}")
    return sum(1 << CALLS.index(kind) for kind in kinds)


def _decode(path: str) -> str:
    return os.fsdecode(unquote_to_bytes(path))


class Change(NamedTuple):
    seconds: float  # on the clock of time.monotonic()
    call: str
    path: str
    new_path: str  # empty but for a rename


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
    writes: int  # the kernel sends at most 1 MiB in each
    bytes_written: int
    peak_writes: int  # in flight at once
    peak_writers: int  # processes with a write in flight at once
    syncs: int
    changes: int  # calls of any kind in CHANGES
    faults: int  # calls failed on purpose
    held_calls: int  # held by a hang at this moment


class Share(Daemon):
    """Shows `disk` (by default `directory`/disk) slowly at `path` (`directory`/share).

    Locks hold within this mount and cost nothing. With `server_locks` they cost a round trip and are taken
    on `disk`, where other such mounts meet them; a close then frees a lock a moment after it returns.
    """

    def __init__(self, directory: Path, *, disk: Path | None = None, server_locks: bool = False) -> None:
        self.disk = disk or directory / "disk"
        if disk is None:
            self.disk.mkdir(parents=True, exist_ok=True)
        program = find_program("SLOWSHARE", BUILD / "tools/rig/slowshare/slowshare")
        command = [program, self.disk, directory / "share", *["--server-locks"] * server_locks]
        super().__init__(list(map(str, command)), directory / "share", piped=True)
        self._server_locks = server_locks
        self._control_lock = threading.Lock()
        self._lasting_settings: dict[str, float | None] = {}

    @contextmanager
    def second_client(self, directory: Path) -> Iterator["Share"]:
        """Mounts the same disk at `directory`/share, with the settings that this mount has now."""
        with Share(directory, disk=self.disk, server_locks=self._server_locks) as other:
            other._lasting_settings = dict(self._lasting_settings)
            other._set(**other._lasting_settings)
            yield other

    @property
    def bandwidth(self) -> float:
        chosen = self._lasting_settings.get("bytes_per_second")
        return 200e6 if chosen is None else chosen

    def counters(self) -> Counters:
        return Counters(**self._ask("counters"))

    def paths_read(self) -> dict[str, int]:
        """Returns the bytes read since the last reset, by path relative to the share."""
        return {_decode(path): size for path, size in self._ask("paths").items()}

    def calls(self) -> dict[str, int]:
        """Returns the number of calls of each kind since the last reset."""
        return self._ask("calls")

    def trace(self) -> list[Change]:
        """Returns the changes that succeeded since the last reset, after `set(trace=True)`."""
        changes = self._ask("trace")["changes"]
        return [Change(seconds, call, _decode(path), _decode(new)) for seconds, call, path, new in changes]

    def reset(self) -> None:
        self._ask("reset")

    def set(
        self,
        *,
        latency_ms: float | None = None,
        bandwidth: float | None = None,
        stream_bandwidth: float | None = None,
        cache_seconds: float | None = None,
        listing_attributes: bool | None = None,
        nfs3: bool | None = None,
        whole_seconds: bool | None = None,
        skew_seconds: int | None = None,
        no_ctime: bool | None = None,
        own_inodes: bool | None = None,
        frozen_directories: bool | None = None,
        directory_sums: bool | None = None,
        close_to_open: bool | None = None,
        keeps_open_files: bool | None = None,
        root_squash: bool | None = None,
        silly_rename: bool | None = None,
        sequential_writes: bool | None = None,
        crowding: float | None = None,
        crowding_from: int | None = None,
        track_syncs: Literal[True] | None = None,
        trace: bool | None = None,
        space: int | None = None,
        read_errno: int | None = None,
        write_errno: int | None = None,
        call_errno: int | None = None,
        close_errno: int | None = None,
        hang: Calls | Literal[False] | None = None,
        only: str | None = None,
    ) -> None:
        """Changes the settings that are named.

        latency_ms          a round trip; 2 at first. A write pays none, and its sync or close pays one
        bandwidth           bytes a second for reads and writes together; 200e6 at first, 0 for no limit
        stream_bandwidth    bytes a second for the writes through one descriptor; 0 at first, for no limit
        cache_seconds       how long the kernel keeps the names and attributes that it gets from now on; 30
        listing_attributes  whether attributes come with listings (NFS) or cost a trip each (Lustre)
        nfs3                takes away fallocate, SEEK_HOLE, rename's flags and user xattrs
        whole_seconds       shows times without their fractions, as Lustre does
        skew_seconds        how far the server's clock is ahead of ours; a time that is set shows as given
        no_ctime            shows the mtime as the ctime, as SFTP does
        own_inodes          counts inode numbers for each mount, and anew once the kernel forgets a file
        frozen_directories  a directory's times, size and link count never change, as in a bucket
        directory_sums      a directory's size is that of all the files below it, as on CephFS
        close_to_open       whether an open renews the attributes that the kernel keeps; True at first
        keeps_open_files    an open file outlives its removal by another client (NFSv4), and gives no ESTALE
        root_squash         root has the rights of nobody
        silly_rename        a file that is removed or replaced while open stays as .nfs* until its close
        sequential_writes   refuses a write but at the end (ESPIPE), and a new size but 0 (EPERM)
        crowding            W processes writing get bandwidth / (1 + crowding * (W - crowding_from))
        crowding_from       the most writers that still get the full bandwidth; 2 at first
        track_syncs         remembers from now on what has not been synced, for cut_power()
        trace               records changes, for trace()
        space               bytes that may yet be written before ENOSPC; removals free none; -1 for no limit
        read_errno          fails reads of data; 0 heals
        write_errno         fails every change; 0 heals
        call_errno          fails every call; 0 heals
        close_errno         fails a close after writes, and loses half of the file; fsync passes; 0 heals
        hang                holds those calls until it is False again, or their caller is killed
        only                keeps hangs and errors to paths that match: "run/*"; a rename's new path counts
        """
        if only is not None:
            self._ask(f"only {only}")
        lasting = {
            "latency_us": None if latency_ms is None else latency_ms * 1000,
            "bytes_per_second": bandwidth,
            "stream_bytes_per_second": stream_bandwidth,
            "cache_ms": None if cache_seconds is None else cache_seconds * 1000,
            "listing_attributes": listing_attributes,
            "nfs3": nfs3,
            "whole_seconds": whole_seconds,
            "skew_s": skew_seconds,
            "no_ctime": no_ctime,
            "own_inodes": own_inodes,
            "frozen_directories": frozen_directories,
            "directory_sums": directory_sums,
            "close_to_open": close_to_open,
            "keeps_open_files": keeps_open_files,
            "root_squash": root_squash,
            "silly_rename": silly_rename,
            "sequential_writes": sequential_writes,
            "crowding_percent": None if crowding is None else crowding * 100,
            "crowding_from": crowding_from,
            "track_syncs": track_syncs,
            "trace": trace,
        }
        self._set(**lasting)
        self._lasting_settings |= {name: value for name, value in lasting.items() if value is not None}
        self._set(space=space, read_errno=read_errno, write_errno=write_errno, call_errno=call_errno)
        self._set(close_errno=close_errno, hang_calls=None if hang is None else _mask_of(hang or ()))

    def fail_call(
        self, nth: int, error: int = errno.EIO, *, calls: Calls = "all", lasting: bool = False, kill: int = 0
    ) -> None:
        """Fails the `nth` of `calls` from now, counted from 1, and if `lasting` all later ones until heal().

        The process `kill` gets SIGKILL at that call. `counters().faults` tells whether it has come.
        """
        self._set(
            fault_calls=0, fault_countdown=nth, fault_errno=error, fault_lasts=lasting, fault_victim=kill
        )
        self._set(fault_calls=_mask_of(calls))

    def heal(self) -> None:
        """Ends every fault."""
        self._set(fault_calls=0, space=-1, read_errno=0, write_errno=0, call_errno=0, hang_calls=0)
        self.set(close_errno=0, only="*")

    def cut_power(self, *, seed: int = 0, names: bool = True) -> None:
        """Takes from `disk` what was not synced, and fails every call until restart().

        A `seed` lets a random part survive. Without `names` only data is lost, as on an NFS server.
        tools/rig/slowshare/power.h has the model.
        """
        self.set(only="*")
        self._ask(f"cut {'all' if names else 'data'} {seed}")

    def restart(self) -> None:
        """Mounts afresh, with the same settings and no faults. Descriptors of the old mount go dead."""
        self.stop()
        self.start()
        self._set(**self._lasting_settings)

    def _set(self, **settings: float | None) -> None:
        for name, value in settings.items():
            if value is not None:
                self._ask(f"set {name} {round(value)}")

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
