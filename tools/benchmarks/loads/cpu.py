"""The daemon's processor time, which is the limit on a fast link. The source is a tmpfs.

The local way is the processor time of a plain copy to the cache disk, with its sync.
"""

import mmap
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from rig import GIB, KIB, MIB, Share, make_file, make_samples

from ..load import Figures, Load, Workload
from ..readers import (
    in_workers,
    ranges,
    read_files,
    read_ranges,
    shuffled,
    verify,
    walk,
    whole_files,
)
from ..usage import cpu_seconds, cpu_seconds_once_quiet, source_in_memory, threads_waiting_for_a_mutex
from ..ways import Way, drop_page_cache

FILES = 20_000
READERS = 64
READ_BYTES = 64 * KIB
READING_S = 3


def cpu_seconds_of_script(script: str, *words: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(["sh", "-ec", script, *words], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cold_and_cached(
    source: Path, read: Callable[[Path], object], copy_script: str, unit: str, scale: float
) -> Callable[[Way], Figures]:
    def copy(way: Way) -> float:
        way.forget()
        way.cache.mkdir()
        return cpu_seconds_of_script(copy_script, source, way.cache)

    def run(way: Way) -> Figures:
        if way.name == "local":
            # The better of two: a virtual machine's memory and disk are slow at first touch.
            seconds = min(copy(way) for _ in range(2))
            return {f"{state}_{unit}": seconds * scale for state in ("cold", "cached")}
        figures = {}
        with way.job(source=source, memory=256 * MIB) as job:
            pid = job.serving_pid()
            for state in "cold", "cached":
                drop_page_cache()
                before = cpu_seconds_once_quiet(pid)
                read(job.root)
                figures[f"{state}_{unit}"] = (cpu_seconds_once_quiet(pid) - before) * scale
        return figures

    return run


def prepare_stream(share: Share) -> Workload:
    source, name, size = source_in_memory(share), "train/records.tfrecord", 2 * GIB
    make_file(source / name, size)
    blocks = ranges(source, name, MIB)
    copy = f'dd if="$0/{name}" of="$1/copy" bs=1M conv=fsync status=none'
    return Workload(
        0, cold_and_cached(source, lambda root: read_ranges(root, [blocks]), copy, "s_a_gib", GIB / size)
    )


def prepare_files(share: Share) -> Workload:
    source = source_in_memory(share)
    reads = shuffled(whole_files(source, make_samples(source, FILES, 4000, classes=50)), 0)

    def read(root: Path) -> None:
        walk(root, FILES)
        read_files(root, reads)

    copy = 'cp -r "$0/." "$1"; sync -f "$1"'
    return Workload(0, cold_and_cached(source, read, copy, "us_a_file", 1e6 / FILES))


def prepare_readers(share: Share) -> Workload:
    source = source_in_memory(share)
    names = [f"train/shard-{index:03}.bin" for index in range(READERS)]
    for name in names:
        make_file(source / name, 4 * MIB)
    files = [ranges(source, name, READ_BYTES) for name in names]

    def run(way: Way) -> Figures:
        start = multiprocessing.Barrier(READERS + 1)
        waiting = multiprocessing.RawValue("d")

        def sample(end: float) -> None:
            samples: list[int] = []
            while time.monotonic() < end or not samples:
                samples.append(threads_waiting_for_a_mutex(pid))
                time.sleep(0.01)
            waiting.value = statistics.mean(samples)

        def read(index: int, end: float) -> int:
            # O_DIRECT brings every read to the daemon.
            descriptor = os.open(job.root / names[index], os.O_RDONLY | os.O_DIRECT)
            buffer, generator, count = mmap.mmap(-1, READ_BYTES), random.Random(index), 0
            while time.monotonic() < end:
                wanted = generator.choice(files[index])
                verify(job.root, wanted, buffer[: os.preadv(descriptor, [buffer], wanted.offset)])
                count += 1
            return count

        def work(index: int) -> float:
            start.wait(60)
            end = time.monotonic() + READING_S
            if index < READERS:
                return read(index, end)
            sample(end)
            return 0

        with way.job(source=source) as job:
            pid = job.serving_pid()
            read_ranges(job.root, [[read for reads in files for read in reads]])
            before = cpu_seconds_once_quiet(pid)
            count = in_workers(work, range(READERS + 1))
            return {
                "reads_a_second": count / READING_S,
                "cpu_us_a_read": (cpu_seconds(pid) - before) * 1e6 / count,
                "threads_waiting_for_a_lock": waiting.value,
            }

    return Workload(0, run)


LOADS = [
    Load(
        "cpu-stream",
        "processor time to stream 2 GiB, against dd conv=fsync",
        prepare_stream,
        {"cold_s_a_gib": "local", "cached_s_a_gib": "local"},
        ("local", "stoker"),
    ),
    Load(
        "cpu-files",
        "processor time for 20,000 shuffled files of 4 KB, against cp and sync",
        prepare_files,
        {"cold_us_a_file": "local", "cached_us_a_file": "local"},
        ("local", "stoker"),
    ),
    Load(
        "cpu-readers", "64 readers of cached data, and the waits for locks", prepare_readers, ways=("stoker",)
    ),
]
