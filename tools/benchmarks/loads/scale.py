"""What the number of files costs the daemon. The source is a tmpfs, with no share between.

A kernel reclaims the inodes and pages of a large set by itself, and not those of a small one, whose reads
then never reach the daemon. So at both sizes nothing is pushed, and the kernel is made to forget the mount's
files before each tenth of the reads. `reads_a_file` shows that this has left the two alike.
"""

import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from rig import MIB, Share

from ..load import Figures, Load, Workload
from ..readers import Read, fingerprint, read_files, shuffled, verify, walk
from ..usage import cpu_seconds, cpu_seconds_once_quiet, peak_resident_bytes, source_in_memory
from ..ways import Way

FILES_PER_DIRECTORY = 1000
MEMORY = 16 * MIB
FEW_DESCRIPTORS = ("prlimit", "--nofile=1024:1024")
IDLE_S = 2
PARTS = 10


def make_tree(disk: Path, top: str, count: int, files_per_directory: int) -> list[Read]:
    """Each file holds its own name."""
    reads = []
    for index in range(count):
        name = f"{top}/class{index // files_per_directory:04}/{index:08}.jpg"
        if index % files_per_directory == 0:
            (disk / name).parent.mkdir(parents=True)
        content = name.encode()
        (disk / name).write_bytes(content)
        reads.append(Read(name, 0, len(content), fingerprint(content)))
    return shuffled(reads, 0)


def make_kernel_forget(mountpoint: Path) -> None:
    """A remount drops the unused names, inodes and pages of this mount, and leaves all others theirs."""
    subprocess.run(["mount", "--internal-only", "-o", "remount", mountpoint], check=True)


def prepare(share: Share, *, count: int) -> Workload:
    source = source_in_memory(share)
    trees = {
        "tenth": make_tree(source, "tenth", count // 10, FILES_PER_DIRECTORY),
        "full": make_tree(source, "full", count, FILES_PER_DIRECTORY),
    }
    wide = make_tree(source, "wide", count // 2, count)

    def run(way: Way) -> Figures:
        way = replace(way, stoker_flags=[*way.stoker_flags, "--disable", "push"])
        start_job = partial(way.job, source=source, memory=MEMORY, prefix=FEW_DESCRIPTORS)
        figures = {}
        for top, reads in trees.items():
            way.forget()
            with start_job() as job:
                pid = job.serving_pid()
                walk(job.root / top, len(reads))
                for part in range(PARTS):
                    make_kernel_forget(job.root)
                    read_files(job.root, reads[part::PARTS])
                figures[f"{top}_s"] = job.seconds()
                figures[f"{top}_cpu_s"] = cpu_seconds_once_quiet(pid)
                figures[f"{top}_peak_mib"] = peak_resident_bytes(pid) / MIB
                assert job.stoker is not None
                figures[f"{top}_reads_a_file"] = job.stoker.status()["requests"]["read"] / len(reads)
                if top == "full":
                    time.sleep(IDLE_S)
                    figures["idle_cpu_percent"] = 100 * (cpu_seconds(pid) - figures["full_cpu_s"]) / IDLE_S
        figures["cpu_full_over_tenth"] = figures["full_cpu_s"] / figures["tenth_cpu_s"]
        figures["bytes_a_file_beyond_memory"] = max(0, figures["full_peak_mib"] * MIB - MEMORY) / count
        growth = (figures["full_peak_mib"] - figures["tenth_peak_mib"]) * MIB
        figures["bytes_each_further_file"] = growth / (count - count // 10)

        with start_job() as job:
            sample = trees["full"][0]
            verify(job.root, sample, (job.root / sample.name).read_bytes())
            figures["second_mount_s"] = job.seconds()

        way.forget()
        with start_job() as job:
            walk(job.root / "wide", len(wide))
            read_files(job.root, wide[:1000])
            figures["wide_directory_s"] = job.seconds()
        return figures

    return Workload(0, run)


LOADS = [
    Load(
        name,
        f"{count // 10:,} and {count:,} files, walked and read; {count // 2:,} in one directory",
        partial(prepare, count=count),
        ways=("stoker",),
    )
    for name, count in (("scale", 100_000), ("scale-million", 1_000_000))
]
