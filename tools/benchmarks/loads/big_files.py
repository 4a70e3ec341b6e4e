"""One large file that is read in full: a model's weights, or a stream of records."""

import mmap
from collections.abc import Sequence
from pathlib import Path

from rig import GIB, KIB, MIB, Share, make_file

from ..load import LINK, Figures, Load, Workload
from ..readers import Read, in_workers, ranges, read_ranges, shuffled, verify
from ..ways import Way, drop_page_cache, timed

TENSOR_BYTES = 8 * MIB


def load_mapped(root: Path, tensors: Sequence[Read]) -> None:
    """Copies tensors out of a private mapping, as safetensors does."""

    def work(part: Sequence[Read]) -> None:
        with (root / part[0].name).open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for tensor in part:
            verify(root, tensor, mapping[tensor.offset : tensor.offset + tensor.length])

    in_workers(work, [tensors])


def prepare_model(share: Share) -> Workload:
    name = "checkpoint/model.safetensors"
    make_file(share.disk / name, GIB)
    tensors = shuffled(ranges(share.disk, name, TENSOR_BYTES), 0)
    blocks = ranges(share.disk, name, MIB)

    def run(way: Way) -> Figures:
        with way.job(memory=256 * MIB) as job:
            load_mapped(job.root, tensors)
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / GIB}
            drop_page_cache()
            figures["cached_mapped_s"] = timed(lambda: load_mapped(job.root, tensors))
            drop_page_cache()
            figures["cached_streamed_s"] = timed(lambda: read_ranges(job.root, [blocks]))
            job.audit([name])
        return figures

    return Workload(GIB, run)


def prepare_stream(share: Share) -> Workload:
    name, size = "train/records.tfrecord", 512 * MIB
    make_file(share.disk / name, size)
    blocks = ranges(share.disk, name, 256 * KIB)

    def run(way: Way) -> Figures:
        with way.job() as job:
            read_ranges(job.root, [blocks])
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}
        with way.job() as job:
            read_ranges(job.root, [blocks])
            figures["next_job_s"] = job.seconds()
            job.audit([name])
        return figures

    return Workload(size, run)


LOADS = [
    Load(
        "model",
        "1 GiB of weights, mapped and read out of order; then again with a cold page cache",
        prepare_model,
        {"first_s": LINK, "cached_mapped_s": "local", "cached_streamed_s": "local"},
    ),
    Load(
        "stream",
        "one reader, from the start of a 512 MiB file to its end",
        prepare_stream,
        {"first_s": LINK, "next_job_s": "local"},
    ),
]
