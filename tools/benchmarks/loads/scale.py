"""What the number of files costs the daemon. $BENCH_SCALE_FILES replaces the million, for a quick look."""

import os
import re
import time
from pathlib import Path

from rig import MIB, RigError, Share

from ..load import Figures, Load, Workload
from ..readers import Read, fingerprint, read_files, shuffled, total_bytes, verify, walk
from ..ways import Way

FILES_PER_DIRECTORY = 1000
MEMORY = 16 * MIB
FEW_DESCRIPTORS = ("prlimit", "--nofile=1024:1024")
IDLE_S = 5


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


def peak_resident_bytes(pid: int) -> int:
    found = re.search(r"^VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    if found is None:
        raise RigError(f"the daemon (process {pid}) has died")
    return int(found[1]) * 1024


def cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def daemon_figures(pid: int, files: int) -> Figures:
    time.sleep(IDLE_S)  # for the last writes to the cache
    before = cpu_seconds(pid)
    time.sleep(IDLE_S)
    peak = peak_resident_bytes(pid)
    return {
        "idle_cpu_percent": 100 * (cpu_seconds(pid) - before) / IDLE_S,
        "peak_rss_mib": peak / MIB,
        "rss_bytes_per_file": max(0, peak - MEMORY) / files,
    }


def prepare(share: Share) -> Workload:
    count = int(os.environ.get("BENCH_SCALE_FILES", "1000000"))
    # Without latency the times are the daemon's own, and not a million round trips.
    share.set(latency_ms=0)
    trees = {
        "tenth": make_tree(share.disk, "tenth", count // 10, FILES_PER_DIRECTORY),
        "full": make_tree(share.disk, "full", count, FILES_PER_DIRECTORY),
    }
    wide = make_tree(share.disk, "wide", count // 2, count)

    def run(way: Way) -> Figures:
        figures = {}
        for top, reads in trees.items():
            way.forget()
            with way.job(memory=MEMORY, prefix=FEW_DESCRIPTORS) as job:
                walk(job.root / top, len(reads))
                read_files(job.root, reads)
                figures[f"{top}_s"] = job.seconds()
                if top == "full" and job.stoker is not None:
                    figures |= daemon_figures(job.stoker.status()["pid"], count)
        figures["full_over_tenth"] = figures["full_s"] / figures["tenth_s"]

        with way.job(memory=MEMORY, prefix=FEW_DESCRIPTORS) as job:
            sample = trees["full"][0]
            verify(job.root, sample, (job.root / sample.name).read_bytes())
            figures["second_mount_s"] = job.seconds()

        way.forget()
        with way.job(memory=MEMORY, prefix=FEW_DESCRIPTORS) as job:
            walk(job.root / "wide", len(wide))
            read_files(job.root, wide[:1000])
            figures["wide_directory_s"] = job.seconds()
        return figures

    return Workload(total_bytes(trees["full"]), run)


LOADS = [
    Load(
        "scale",
        "100,000 and a million files, walked and read; 500,000 in one directory",
        prepare,
        dict.fromkeys(("tenth_s", "full_s", "wide_directory_s"), "share"),
        ("local", "share", "stoker"),
    )
]
