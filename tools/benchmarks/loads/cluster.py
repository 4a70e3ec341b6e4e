"""Several mounts of one share as the nodes of a cluster. Times include the start of mpirun."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rig import KIB, MIB, RigError, Share, StokerMount, make_file, make_samples, stoker_program
from rig.mpi import MpiJob, stoker_mpi

from ..load import LINK, Figures, Load, Workload
from ..readers import compare_fully
from ..ways import Way, drop_page_cache, timed


def output_of(job: MpiJob) -> str:
    result = job.finish(timeout=600)
    if result.returncode != 0:
        raise RigError(result.stderr)
    return result.stdout


@contextmanager
def cluster(way: Way, count: int, *flags: str) -> Iterator[list[Path]]:
    way.forget()
    way.cache.mkdir()
    drop_page_cache()
    with ExitStack() as mounts:
        nodes = [
            StokerMount(way.share.path, way.directory / f"node{node}", *flags, cache=way.cache / str(node))
            for node in range(count)
        ]
        paths = [mounts.enter_context(node).path for node in nodes]
        way.share.reset()
        yield paths


def warm_load(share: Share, names: list[str]) -> Workload:
    size = sum((share.disk / name).stat().st_size for name in names)

    def run(way: Way) -> Figures:
        with cluster(way, 4, *way.stoker_flags) as nodes:
            seconds = timed(lambda: output_of(stoker_mpi("warm", nodes)))
            fetched = share.counters().bytes_read
            for node in nodes:
                compare_fully(node, share.disk, names)
            later = share.counters().bytes_read - fetched
        return {"warm_s": seconds, "traffic": fetched / size, "next_epoch_traffic": later / size}

    return Workload(size, run)


def prepare_shards(share: Share) -> Workload:
    names = [f"train/shard{index:02}.tar" for index in range(8)]
    for name in names:
        make_file(share.disk / name, 64 * MIB)
    return warm_load(share, names)


def prepare_images(share: Share) -> Workload:
    return warm_load(share, make_samples(share.disk, 4000, 110 * KIB))


def prepare_blocks(share: Share) -> Workload:
    """$BIGFILE_MPI may name a shared library of upstream's bigfile with its MPI calls, to compare with."""
    mib_by_rank = (128, 64, 0, 64)
    libraries = {"stoker": str(stoker_program().parents[1] / "lib/mpi/libstoker-mpi.so")}
    if upstream := os.environ.get("BIGFILE_MPI"):
        libraries["upstream"] = upstream
    ranks = Path(__file__).with_name("_block_ranks.py")

    def run(way: Way) -> Figures:
        figures: Figures = {}
        for name, library in libraries.items():
            for action in "write", "read":
                drop_page_cache()
                words = [sys.executable, ranks, name, library, action, share.path / name]
                figures[f"{name}_{action}_s"] = json.loads(
                    output_of(MpiJob([[*words, mib] for mib in mib_by_rank]))
                )
            shutil.rmtree(share.path / name)
        for action in ("write", "read") if upstream else ():
            figures[f"{action}_over_upstream"] = (
                figures[f"stoker_{action}_s"] / figures[f"upstream_{action}_s"]
            )
        return figures

    return Workload(sum(mib_by_rank) * MIB, run)


LOADS = [
    Load("mpi-warm", "stoker-mpi warm of 8 shards on 4 nodes", prepare_shards, {"warm_s": LINK}, ("stoker",)),
    Load("mpi-images", "the same of 4,000 images", prepare_images, {"warm_s": LINK}, ("stoker",)),
    Load(
        "mpi-blocks",
        "a bigfile block, written and read by 4 uneven ranks, 2 at a time",
        prepare_blocks,
        dict.fromkeys(("stoker_write_s", "stoker_read_s"), LINK),
        ("stoker",),
    ),
]
