"""The ways in which a job can reach the data."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from rig import Daemon, Share, StokerMount
from rig.hosts import Hosts, network_hosts
from rig.programs import find_program

from .readers import compare_fully
from .staging import copy_tree

WAYS = ("local", "share", "stage", "rclone", "stoker")
QUIET_S = 0.5


def drop_page_cache(*, keep_names: bool = False) -> None:
    os.sync()
    Path("/proc/sys/vm/drop_caches").write_text("1" if keep_names else "3")


def timed(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return time.monotonic() - start


@dataclass(frozen=True)
class Job:
    """One job's access to the data. Its clock starts before the mount or the copy."""

    root: Path
    share: Share
    stoker: StokerMount | None
    started: float

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def serving_pid(self) -> int:
        assert self.stoker is not None
        return int(self.stoker.status()["pid"])

    def bytes_fetched(self) -> int:
        """Bytes over the link since the share's last reset, once any prefetching has died down."""
        previous = -1
        while (fetched := self.share.counters().bytes_read) != previous:
            previous = fetched
            time.sleep(QUIET_S)
        return fetched

    def audit(self, names: Iterable[str]) -> None:
        """Checks every byte that Stoker serves; the timed reads only take samples."""
        if self.stoker is not None:
            compare_fully(self.root, self.share.disk, names)


@dataclass(frozen=True)
class Way:
    """A way to the share's data. What one job leaves in `directory` is there for the next."""

    name: str
    share: Share
    directory: Path
    stoker_flags: Sequence[str]
    is_over_tcp: bool = False  # between the nodes of a cluster

    @property
    def cache(self) -> Path:
        return self.directory / "cache"

    def forget(self) -> None:
        if self.cache.exists():
            shutil.rmtree(self.cache)

    def hosts(self, count: int) -> AbstractContextManager[Hosts]:
        return network_hosts(count) if self.is_over_tcp else nullcontext(Hosts())

    @contextmanager
    def cluster(self, count: int, *flags: object) -> Iterator[tuple[Hosts, list[StokerMount]]]:
        """Mounts the share on each of `count` hosts, with cold caches."""
        self.forget()
        self.cache.mkdir()
        drop_page_cache()
        with ExitStack() as stack:
            hosts = stack.enter_context(self.hosts(count))
            nodes = [
                StokerMount(
                    self.share.path,
                    self.directory / f"node{node}",
                    *flags,
                    cache=self.cache / str(node),
                    prefix=hosts.entering(node),
                )
                for node in range(count)
            ]
            for node in nodes:
                stack.enter_context(node)
            yield hosts, nodes

    @contextmanager
    def job(
        self,
        *,
        source: Path | None = None,
        cache_size: int | None = None,
        memory: int | None = None,
        prefix: Sequence[str] = (),
        writes: str | None = None,
    ) -> Iterator[Job]:
        """Starts a job with a cold page cache. `source`, `memory` and `prefix` apply to Stoker alone.

        With `writes`, which names Stoker's mode, the mounts are writable.
        """
        drop_page_cache()
        self.share.reset()
        started = time.monotonic()
        with ExitStack() as mounts:
            stoker = None
            if self.name == "stoker":
                stoker = mounts.enter_context(
                    self._stoker(source or self.share.path, cache_size, memory, prefix, writes)
                )
                root = stoker.path
            elif self.name == "rclone":
                root = mounts.enter_context(self._rclone(cache_size, writes is not None)).path
            elif self.name == "stage":
                root = self.cache
                if not root.exists():
                    copy_tree(self.share.path, root)
            else:
                root = self.share.disk if self.name == "local" else self.share.path
            yield Job(root, self.share, stoker, started)

    def _stoker(
        self,
        source: Path,
        cache_size: int | None,
        memory: int | None,
        prefix: Sequence[str],
        writes: str | None,
    ) -> StokerMount:
        flags: list[object] = []
        if cache_size is not None:
            flags += ["--cache-size", cache_size]
        if memory is not None:
            flags += ["--memory", memory]
        if writes is not None:
            flags += ["--writes", writes]
        flags += [flag for flag in self.stoker_flags if writes is None or flag != "--read-only"]
        return StokerMount(source, self.directory / "mount", *flags, cache=self.cache, prefix=prefix)

    def _rclone(self, cache_size: int | None, is_writable: bool) -> Daemon:
        path = self.directory / "mount"
        command: list[str | Path] = [find_program("RCLONE", "rclone"), "mount", self.share.path, path]
        command += ["--vfs-cache-mode=full", "--config=", f"--cache-dir={self.cache}"]
        command += ["--vfs-write-back=1s" if is_writable else "--read-only"]
        if cache_size is not None:
            # rclone enforces the limit only when it polls, by default once a minute.
            command += [f"--vfs-cache-max-size={cache_size}B", "--vfs-cache-poll-interval=1s"]
        # Otherwise rclone reads each file again for its hash. Old versions ignore a variable, but not a flag.
        return Daemon(command, path, env={"RCLONE_VFS_FAST_FINGERPRINT": "true"})
