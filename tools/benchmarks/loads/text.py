"""How much text a byte of cache holds."""

from pathlib import Path

from rig import KIB, MIB, Share, make_text

from ..load import LINK, Figures, Load, Workload
from ..readers import WORKERS, ranges, read_ranges, total_bytes
from ..ways import Way


def disk_usage(directory: Path) -> int:
    return sum(path.lstat().st_blocks * 512 for path in directory.rglob("*"))


def prepare(share: Share) -> Workload:
    names = [f"train/part-{index:05}.jsonl" for index in range(WORKERS)]
    for name in names:
        make_text(share.disk / name, 32 * MIB)
    parts = [ranges(share.disk, name, 256 * KIB) for name in names]
    size = sum(map(total_bytes, parts))

    def run(way: Way) -> Figures:
        with way.job() as job:
            read_ranges(job.root, parts)
            figures = {"first_s": job.seconds()}
        used = disk_usage(way.cache)
        # What the next job has to fetch again was not held.
        with way.job() as job:
            read_ranges(job.root, parts)
            figures["next_job_s"] = job.seconds()
            held = size - job.bytes_fetched()
            job.audit(names)
        if used:
            figures["held_per_cache_byte"] = held / used
        return figures

    return Workload(size, run)


LOADS = [Load("text", "128 MiB of JSON lines", prepare, {"first_s": LINK, "next_job_s": "local"})]
