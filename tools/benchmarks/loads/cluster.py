"""Several mounts of one share as the nodes of a cluster. Times include the start of mpirun."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from rig import (
    KIB,
    MIB,
    RigError,
    Share,
    make_file,
    make_samples,
    run_stoker,
    stoker_program,
    wait_for,
)
from rig.hosts import Hosts
from rig.mpi import TUNING, MpiJob, stoker_mpi_program

from ..load import LINK, Figures, Load, Workload
from ..readers import compare_fully
from ..ways import Way, drop_page_cache, timed


def output_of(job: MpiJob) -> str:
    result = job.finish(timeout=600)
    if result.returncode != 0:
        raise RigError(result.stderr)
    return result.stdout


@contextmanager
def cluster(way: Way, count: int, *flags: str) -> Iterator[tuple[Hosts, list[Path]]]:
    with way.cluster(count, *flags) as (hosts, nodes):
        way.share.reset()
        yield hosts, [node.path for node in nodes]


def warm_load(share: Share, names: list[str]) -> Workload:
    size = sum((share.disk / name).stat().st_size for name in names)

    def run(way: Way) -> Figures:
        with cluster(way, 4, *way.stoker_flags) as (hosts, nodes):
            seconds = timed(lambda: output_of(hosts.stoker_mpi("warm", nodes)))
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


BLOCK_RANKS = Path(__file__).with_name("_block_ranks.py")


def mpi_library() -> str:
    return str(stoker_program().parents[1] / "lib/mpi/libstoker-mpi.so")


def prepare_blocks(share: Share) -> Workload:
    """$BIGFILE_MPI may name a shared library of upstream's bigfile with its MPI calls, to compare with."""
    mib_by_rank = (128, 64, 0, 64)
    libraries = {"stoker": mpi_library()}
    if upstream := os.environ.get("BIGFILE_MPI"):
        libraries["upstream"] = upstream

    def run(way: Way) -> Figures:
        figures: Figures = {}
        for name, library in libraries.items():
            for action in "write", "read":
                drop_page_cache()
                words = [sys.executable, BLOCK_RANKS, name, library, action, share.path / name]
                figures[f"{name}_{action}_s"] = json.loads(
                    output_of(MpiJob([[*words, mib * KIB] for mib in mib_by_rank]))
                )
            shutil.rmtree(share.path / name)
        for action in ("write", "read") if upstream else ():
            figures[f"{action}_over_upstream"] = (
                figures[f"stoker_{action}_s"] / figures[f"upstream_{action}_s"]
            )
        return figures

    return Workload(sum(mib_by_rank) * MIB, run)


def prepare_pieces(share: Share) -> Workload:
    ranks, kib = 16, 4

    def count_writes(name: str, aggregate: int) -> Figures:
        share.reset()
        share.set(trace=True)
        words = [sys.executable, BLOCK_RANKS, "stoker", mpi_library()]
        settings = {"BLOCK_FILES": "1", "BLOCK_AGGREGATE": str(aggregate)}
        output_of(MpiJob([[*words, "write", share.path / name, kib]] * ranks, settings))
        written = [change.path for change in share.trace() if change.call == "write"]
        output_of(MpiJob([[*words, "read", share.path / name, kib]] * ranks, settings))
        shutil.rmtree(share.path / name)
        of_data = written.count(f"{name}/block/000000")
        return {f"{name}_data_writes": of_data, f"{name}_metadata_writes": len(written) - of_data}

    return Workload(ranks * kib * KIB, lambda way: count_writes("gathered", MIB) | count_writes("apart", 0))


SHARDS_MIB = (320, 192, 192, 128, 64, 64, 48, 16)
FIVE_SHARDS_MIB = (140,) * 5
CROWDING = 0.25  # W writers together get the link's rate / (1 + CROWDING * (W - 2))


def save_checkpoint(nodes: list[Path], directory: str, shards_mib: tuple[int, ...]) -> None:
    """All nodes write at once, as a job's do."""
    block = os.urandom(MIB)

    def save(rank: int) -> None:
        (nodes[rank] / directory).mkdir(exist_ok=True)
        with (nodes[rank] / directory / f"shard{rank}").open("wb", buffering=0) as file:
            for _ in range(shards_mib[rank]):
                file.write(block)
            os.fsync(file.fileno())

    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(save, range(len(nodes))))
    (nodes[0] / directory / ".metadata").write_text("whole")


def land_checkpoint(way: Way, mode: str, shards_mib: tuple[int, ...] = SHARDS_MIB) -> Figures:
    def flush(nodes: list[Path]) -> float:
        return timed(
            lambda: output_of(hosts.stoker_mpi("flush", nodes, "--writers", 2, env=dict.fromkeys(TUNING)))
        )

    figures: Figures = {}
    with cluster(way, len(shards_mib), "--writes", mode) as (hosts, nodes):
        if mode == "collective":
            flush(nodes)  # brings MPI's libraries back into memory
            figures["launch_s"] = flush(nodes)
        save_s = timed(lambda: save_checkpoint(nodes, mode, shards_mib))
        if mode == "collective":
            flush_s = flush(nodes)
        else:
            flush_s = timed(lambda: [run_stoker("sync", node, check=True) for node in nodes])
        peak = way.share.counters().peak_writers
        sizes = tuple(
            (way.share.disk / mode / f"shard{rank}").stat().st_size // MIB for rank in range(len(nodes))
        )
    if sizes != shards_mib:
        raise RigError(f"the share has shards of {sizes} MiB")
    shutil.rmtree(way.share.path / mode)
    return figures | {"flush_s": flush_s, "total_s": save_s + flush_s, "peak_writers": peak}


def prepare_flush(share: Share) -> Workload:
    return Workload(sum(SHARDS_MIB) * MIB, lambda way: land_checkpoint(way, "collective"))


def prepare_five(share: Share) -> Workload:
    return Workload(
        sum(FIVE_SHARDS_MIB) * MIB, lambda way: land_checkpoint(way, "collective", FIVE_SHARDS_MIB)
    )


def prepare_crowded(share: Share) -> Workload:
    share.set(crowding=CROWDING, crowding_from=2)

    def run(way: Way) -> Figures:
        figures = {
            f"{mode}_{name}": value
            for mode in ("collective", "back")
            for name, value in land_checkpoint(way, mode).items()
            if name not in ("flush_s", "launch_s")
        }
        return figures | {"collective_over_back": figures["collective_total_s"] / figures["back_total_s"]}

    return Workload(sum(SHARDS_MIB) * MIB, run)


def prepare_idle(share: Share) -> Workload:
    def cpu_seconds(pid: int) -> float:
        return (
            sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}/task").glob("*/schedstat"))
            / 1e9
        )

    def busiest_percent(job: MpiJob) -> float:
        before = {pid: cpu_seconds(pid) for pid in job.ranks().values()}
        seconds = timed(lambda: time.sleep(5))
        return max(100 * (cpu_seconds(pid) - before[pid]) / seconds for pid in before)

    def run(way: Way) -> Figures:
        with (
            cluster(way, 8, "--writes", "collective") as (hosts, nodes),
            hosts.stoker_mpi("flush", nodes, "--follow") as job,
        ):
            (nodes[0] / "first").write_text("a round shows that the ranks are up")
            run_stoker("sync", nodes[0], check=True)
            figures = {"busiest_rank_cpu_percent": busiest_percent(job)}

        goes_on, started = way.directory / "goes-on", way.directory / "started"
        goes_on.touch()
        command = ["sh", "-c", 'touch "$1"; while test -e "$0"; do sleep 0.5; done', goes_on, started]
        words = [stoker_mpi_program(), "run", share.path, "--writes", "collective", "--cache-dir"]
        ranks = [[*words, way.cache / str(node), "--", *command] for node in range(8)]
        with way.hosts(8) as hosts, hosts.start(ranks) as job:
            wait_for(started.exists, "the commands")
            figures["busiest_run_rank_cpu_percent"] = busiest_percent(job)
            goes_on.unlink()
            output_of(job)
        started.unlink()
        return figures

    return Workload(0, run)


LOADS = [
    Load(
        "mpi-flush", "uneven shards from 8 nodes, 2 at a time", prepare_flush, {"flush_s": LINK}, ("stoker",)
    ),
    Load("mpi-five", "700 MiB from 5 nodes, 2 at a time", prepare_five, {"flush_s": LINK}, ("stoker",)),
    Load(
        "mpi-crowded", "the same and --writes back, on a share that crowds", prepare_crowded, {}, ("stoker",)
    ),
    Load("mpi-idle", "flush --follow, and run, on 8 nodes with nothing to do", prepare_idle, {}, ("stoker",)),
    Load("mpi-warm", "stoker-mpi warm of 8 shards on 4 nodes", prepare_shards, {"warm_s": LINK}, ("stoker",)),
    Load("mpi-images", "the same of 4,000 images", prepare_images, {"warm_s": LINK}, ("stoker",)),
    Load(
        "mpi-blocks",
        "a bigfile block, written and read by 4 uneven ranks, 2 at a time",
        prepare_blocks,
        dict.fromkeys(("stoker_write_s", "stoker_read_s"), LINK),
        ("stoker",),
    ),
    Load(
        "mpi-pieces", "writes on the share for 4 KiB from each of 16 ranks", prepare_pieces, {}, ("stoker",)
    ),
]
