"""The NFS calls of shuffled epochs, by name. In the guest, its arguments are a way and flags for Stoker."""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig import KIB, RigError, StokerMount, make_samples, nfs, scratch_directory, wait_for

FILES = 640  # enough for Stoker to take them for a large set
MEAN_SIZE = 16 * KIB
VERSIONS = {"v3": "3", "v4": "4.2"}
STOKER_FLAGS = {"stoker": [], "stoker-stable": ["--stable", "train"], "stoker-read-only": ["--read-only"]}
WAYS = ("share", "fscache", *STOKER_FLAGS)
QUIET_S = 3
IDLE_S = 10


@contextmanager
def fscache(directory: Path) -> Iterator[None]:
    (directory / "fscache").mkdir()
    settings = directory / "cachefilesd.conf"
    settings.write_text(f"dir {directory}/fscache\ntag bench\n")
    subprocess.run(["modprobe", "cachefiles"], check=True)
    with subprocess.Popen(["cachefilesd", "-n", "-f", settings]) as daemon:
        try:
            wait_for(lambda: " A bench" in Path("/proc/fs/fscache/caches").read_text(), "FS-Cache to start")
            yield
        finally:
            daemon.terminate()


class Job:
    """New mounts and an empty page cache, over what earlier jobs left in `directory`."""

    def __init__(
        self, stack: ExitStack, disk: Path, directory: Path, version: str, way: str, flags: list[str]
    ) -> None:
        os.sync()
        Path("/proc/sys/vm/drop_caches").write_text("3")
        options = ["fsc"] if way == "fscache" else []
        self.client = stack.enter_context(nfs.NfsMount(disk, directory / "share", version, *options))
        self.root = self.client.path
        self._counted = self.client.calls()
        if way in STOKER_FLAGS:
            # An epoch that takes a second elsewhere can outlast the default TTL here.
            chosen = [*STOKER_FLAGS[way], "--ttl", "1h", *flags]
            mount = StokerMount(self.root, directory / "mount", *chosen, cache=directory / "cache")
            self.root = stack.enter_context(mount).path
        self.paths = [
            Path(parent, name) for parent, _, names in os.walk(self.root / "train") for name in names
        ]

    def epoch(self, contents: dict[str, bytes], seed: int) -> Counter[str]:
        order = random.Random(seed).sample(sorted(self.paths), len(self.paths))
        if {str(path.relative_to(self.root)): path.read_bytes() for path in order} != contents:
            raise RigError(f"{self.root}: the files differ from the server's")
        return self.calls_until_quiet(QUIET_S)

    def calls_until_quiet(self, seconds: float) -> Counter[str]:
        """Those since the last count, with any that prefetching and late closes add."""
        for _ in range(5):
            calls = self.client.calls()
            time.sleep(seconds)
            if self.client.calls() == calls:
                break
        before, self._counted = self._counted, self.client.calls()
        return self._counted - before


def measure(way: str, flags: list[str]) -> dict[str, Counter[str]]:
    counts = {}
    with scratch_directory(nfs.export()) as disk:
        contents = {name: (disk / name).read_bytes() for name in make_samples(disk, FILES, MEAN_SIZE)}
        time.sleep(QUIET_S)  # a dataset is older than its jobs
        for label, version in VERSIONS.items():
            with scratch_directory() as directory, ExitStack() as node:
                if way == "fscache":
                    node.enter_context(fscache(directory))
                with ExitStack() as stack:
                    job = Job(stack, disk, directory, version, way, flags)
                    counts[f"{label}_cold"] = job.epoch(contents, 1)
                    counts[f"{label}_warm"] = job.epoch(contents, 2)
                    counts[f"{label}_idle"] = job.calls_until_quiet(IDLE_S)
                with ExitStack() as stack:
                    counts[f"{label}_next_job"] = Job(stack, disk, directory, version, way, flags).epoch(
                        contents, 3
                    )
    return counts


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2:])))
