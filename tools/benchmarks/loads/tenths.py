"""A first shuffled epoch, timed at each tenth: prefetch must not win the end by losing the start.

The clock starts after the mount and before the listing. A paced reader computes after each file for as long
as the link would take for one file of each reader, so that the job leaves a part of the link idle.
"""

import mmap
import multiprocessing
import time
from collections.abc import Sequence
from functools import partial

from rig import KIB, MIB, Share, make_file

from ..load import Figures, Load, Workload
from ..readers import WORKERS, deal, in_workers, ranges, shuffled, verify, walk, whole_files
from ..ways import Way

TENTHS = tuple(f"{percent}%_s" for percent in range(10, 101, 10))
LEAST_COMPUTE_S = 0.004
SETS = {"4k": (4 * KIB, 2000), "128k": (128 * KIB, 2000), "4m": (4 * MIB, 200), "64m": (64 * MIB, 30)}

MODEL_BYTES = 512 * MIB
TENSORS = {"256k": 256 * KIB, "2m": 2 * MIB}


def at_each_tenth(done_at: Sequence[float], started: float) -> dict[str, float]:
    times = sorted(done_at)
    return {name: times[len(times) * tenth // 10 - 1] - started for tenth, name in enumerate(TENTHS, 1)}


def prepare(share: Share, *, size: int, count: int, is_paced: bool) -> Workload:
    suffix = "jpg" if size < MIB else "npz"
    names = [f"train/class{index % 10}/{index:04}.{suffix}" for index in range(count)]
    for name in names:
        make_file(share.disk / name, size)
    reads = shuffled(whole_files(share.disk, names), 0)
    compute_s = max(LEAST_COMPUTE_S, WORKERS * size / share.bandwidth) if is_paced else 0

    def run(way: Way) -> Figures:
        done_at = multiprocessing.RawArray("d", count)

        def work(indexes: Sequence[int]) -> None:
            for index in indexes:
                verify(job.root, reads[index], (job.root / reads[index].name).read_bytes())
                if compute_s:
                    time.sleep(compute_s)
                done_at[index] = time.monotonic()

        with way.job() as job:
            started = time.monotonic()
            walk(job.root, count)
            in_workers(work, deal(range(count)))
            traffic = job.bytes_fetched() / (size * count)
        return {**at_each_tenth(done_at[:], started), "traffic": traffic}

    return Workload(size * count, run)


def prepare_model(share: Share, *, size: int) -> Workload:
    name = "checkpoint/model.safetensors"
    make_file(share.disk / name, MODEL_BYTES)
    tensors = shuffled(ranges(share.disk, name, size), 0)

    def run(way: Way) -> Figures:
        done_at = multiprocessing.RawArray("d", len(tensors))

        def work(path: str) -> None:
            with (job.root / path).open("rb") as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            for index, tensor in enumerate(tensors):
                verify(job.root, tensor, mapping[tensor.offset : tensor.offset + tensor.length])
                done_at[index] = time.monotonic()

        with way.job() as job:
            started = time.monotonic()
            in_workers(work, [name])
            return {**at_each_tenth(done_at[:], started), "traffic": job.bytes_fetched() / MODEL_BYTES}

    return Workload(MODEL_BYTES, run)


LOADS = [
    Load(
        f"{pace}-{label}",
        f"{count:,} shuffled files of {label[:-1]} {label[-1].upper()}iB, timed at each tenth",
        partial(prepare, size=size, count=count, is_paced=pace == "paced"),
        dict.fromkeys(TENTHS, "share"),
        ("share", "stoker"),
        worst_of=TENTHS,
    )
    for pace in ("paced", "unpaced")
    for label, (size, count) in SETS.items()
]
LOADS += [
    Load(
        f"tensors-{label}",
        f"a mapped model's tensors of {label[:-1]} {label[-1].upper()}iB in no order, timed at each tenth",
        partial(prepare_model, size=size),
        dict.fromkeys(TENTHS, "share"),
        ("share", "stoker"),
        worst_of=TENTHS,
    )
    for label, size in TENSORS.items()
]
