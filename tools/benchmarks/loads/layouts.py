"""A shuffled epoch over a set that has about as many directories as files."""

import hashlib
from collections.abc import Callable
from functools import partial

from rig import Share, make_file

from ..load import Figures, Load, Workload
from ..readers import WORKERS, read_files, shuffled, total_bytes, whole_files
from ..ways import Way

FILE_SIZE = 20_000


def in_own_directory(index: int) -> list[str]:
    return [f"train/case_{index:05}/{name}" for name in ("depth.png", "mask.png", "rgb.png", "meta.json")]


def as_frames(index: int) -> list[str]:
    return [f"train/clip_{index:05}/{frame:03}.jpg" for frame in range(8)]


def by_hash(index: int) -> list[str]:
    digest = hashlib.sha256(str(index).encode()).hexdigest()
    return [f"train/{digest[0]}/{digest[1:3]}/{digest[:16]}.jpg"]


def prepare(share: Share, *, count: int, files_of: Callable[[int], list[str]]) -> Workload:
    samples = shuffled([files_of(index) for index in range(count)], 0)
    # Dealt out in turn, these give each worker whole samples.
    rounds = (samples[start : start + WORKERS] for start in range(0, count, WORKERS))
    names = [name for each in rounds for files in zip(*each, strict=True) for name in files]
    for name in names:
        make_file(share.disk / name, FILE_SIZE)
    reads = whole_files(share.disk, names)
    size = total_bytes(reads)

    def run(way: Way) -> Figures:
        with way.job() as job:
            read_files(job.root, reads)
            return {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}

    return Workload(size, run)


BASELINES = {"first_s": "share"}
LOADS = [
    Load(
        "sample-dirs",
        "2,000 directories of three images and a meta.json, shuffled",
        partial(prepare, count=2000, files_of=in_own_directory),
        BASELINES,
    ),
    Load(
        "clips",
        "1,000 directories of eight frames, shuffled, and each read in order",
        partial(prepare, count=1000, files_of=as_frames),
        BASELINES,
    ),
    Load(
        "hashed",
        "6,000 files in two levels of hashed directories, shuffled",
        partial(prepare, count=6000, files_of=by_hash),
        BASELINES,
    ),
]
