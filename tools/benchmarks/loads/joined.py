"""Mounts of one share that `stoker-mpi share` joins. Traffic is the sum of their source_read_bytes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rig import GIB, MIB, Share, StokerMount, make_file, make_samples
from rig.mpi import MpiJob, joined

from ..load import LINK, Figures, Load, Workload
from ..readers import Read, in_workers, ranges, shuffled, total_bytes, verify, whole_files
from ..ways import QUIET_S, Way, drop_page_cache, timed
from .big_files import TENSOR_BYTES, load_mapped
from .cluster import output_of
from .imports import start_python

READERS = 16  # in all nodes together, or else one in each


@dataclass(frozen=True)
class Cluster:
    nodes: list[StokerMount]
    job: MpiJob

    def total(self, key: str = "source_read_bytes") -> int:
        """Once any prefetching has died down."""
        previous = -1
        while (now := sum(int(node.status()[key]) for node in self.nodes)) != previous:
            previous = now
            time.sleep(QUIET_S)
        return now

    def leave(self) -> dict[str, int]:
        self.job.process.send_signal(signal.SIGUSR1)
        report: dict[str, int] = json.loads(output_of(self.job))
        return report


@contextmanager
def cluster(way: Way, count: int, *flags: object) -> Iterator[Cluster]:
    with way.cluster(count, *flags) as (hosts, nodes):
        ranks = hosts.stoker_mpi("share", [node.path for node in nodes], "--json")
        with joined(nodes, ranks):
            yield Cluster(nodes, ranks)


def run_epoch(nodes: Sequence[StokerMount], reads: Sequence[Read], epoch: int) -> float:
    """Deals the files out as DistributedSampler does. Returns the longest that one took."""
    order, readers = shuffled(reads, epoch), max(READERS // len(nodes), 1) * len(nodes)
    longest_path = nodes[0].path.with_name("longest")

    def work(reader: int) -> None:
        root, longest = nodes[reader % len(nodes)].path, 0.0
        for read in order[reader::readers]:
            start = time.monotonic()
            content = (root / read.name).read_bytes()
            longest = max(longest, time.monotonic() - start)
            verify(root, read, content)
        with longest_path.open("a") as file:
            print(longest, file=file)

    longest_path.write_text("")
    in_workers(work, range(readers))
    return max(map(float, longest_path.read_text().split()))


def images(share: Share, count: int) -> list[Read]:
    return whole_files(share.disk, make_samples(share.disk, count, 110_000, classes=50))


def prepare_epochs(share: Share) -> Workload:
    reads = images(share, 5000)
    size = total_bytes(reads)

    def run(way: Way) -> Figures:
        flags = [*way.stoker_flags, "--cache-size", size * 4 // 10, "--memory", 32 * MIB]
        with cluster(way, 4, *flags) as job:
            figures = {"first_s": timed(partial(run_epoch, job.nodes, reads, 0))}
            first = job.total()
            later = []
            for epoch in 1, 2, 3:
                drop_page_cache(keep_names=True)
                later.append(timed(partial(run_epoch, job.nodes, reads, epoch)))
            return figures | {
                "first_traffic": first / size,
                "later_s": max(later),
                "later_traffic": (job.total() - first) / size / len(later),
            }

    return Workload(size, run)


def prepare_model(share: Share, *, is_one_order: bool) -> Workload:
    name = "checkpoint/model.safetensors"
    make_file(share.disk / name, GIB)
    tensors = ranges(share.disk, name, TENSOR_BYTES)

    def load(rank_and_root: tuple[int, Path]) -> None:
        rank, root = rank_and_root
        load_mapped(root, shuffled(tensors, 0 if is_one_order else rank))

    def run(way: Way) -> Figures:
        with cluster(way, 4, *way.stoker_flags, "--memory", 256 * MIB) as job:
            ranks = list(enumerate(node.path for node in job.nodes))
            with ThreadPoolExecutor(len(ranks)) as pool:
                seconds = timed(lambda: list(pool.map(load, ranks)))
            return {
                "load_s": seconds,
                "traffic": job.total() / GIB,
                "peer_traffic": job.total("peer_read_bytes") / GIB,
            }

    return Workload(GIB, run)


def prepare_imports(share: Share) -> Workload:
    can_link = Path(sys.prefix).stat().st_dev == share.disk.stat().st_dev
    subprocess.run(["cp", "-al" if can_link else "-a", sys.prefix, share.disk / "env"], check=True)

    def import_on(way: Way, count: int) -> float:
        with cluster(way, count, "--memory", 128 * MIB) as job, ThreadPoolExecutor(count) as pool:
            list(pool.map(start_python, [node.path for node in job.nodes]))
            return job.total() / MIB

    def run(way: Way) -> Figures:
        one, eight = import_on(way, 1), import_on(way, 8)
        return {"one_node_mib": one, "eight_nodes_mib": eight, "traffic": eight / one}

    return Workload(0, run)


def memory_mib(pid: int, field: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


def prepare_scale(share: Share) -> Workload:
    reads = images(share, 2000)
    size = total_bytes(reads)

    def measure(way: Way, count: int) -> Figures:
        with cluster(way, count, *way.stoker_flags, "--memory", 32 * MIB) as job:
            run_epoch(job.nodes, reads, 0)
            traffic, misses = job.total() / size, job.total("peer_read_bytes") / size * len(reads)
            ranks = job.job.ranks().values()
            figures = {
                "traffic": traffic,
                "rank_private_mib": max(memory_mib(pid, "Anonymous") for pid in ranks),
                "rank_shared_mib": max(memory_mib(pid, "Pss_Shmem") for pid in ranks),
            }
            report = job.leave()
        figures |= {f"{key}_a_miss": report[key] / misses for key in ("messages", "sends")}
        return {f"{name}_{count}": value for name, value in figures.items()}

    return Workload(size, lambda way: dict(sorted((measure(way, 4) | measure(way, 32)).items())))


def prepare_faults(share: Share) -> Workload:
    reads = images(share, 3000)
    size = total_bytes(reads)

    def measure(way: Way, victim: str, number: signal.Signals) -> Figures:
        with cluster(way, 4, *way.stoker_flags) as job:
            pid = job.job.ranks()[3] if victim == "rank" else job.nodes[3].status()["pid"]
            blow = threading.Timer(size / share.bandwidth / 3, os.kill, (pid, number))
            blow.start()
            try:
                longest = run_epoch(job.nodes[:3], reads, 0)
            finally:
                blow.join()
                if number == signal.SIGSTOP:
                    os.kill(pid, signal.SIGCONT)
            name = f"{victim}_{'stopped' if number == signal.SIGSTOP else 'killed'}"
            # A killed daemon's count ends with it, so this is the share's.
            return {f"{name}_pause_s": longest, f"{name}_traffic": share.counters().bytes_read / size}

    def run(way: Way) -> Figures:
        figures: Figures = {}
        for victim in "rank", "daemon":
            for number in signal.SIGSTOP, signal.SIGKILL:
                share.reset()
                figures |= measure(way, victim, number)
        return figures

    return Workload(size, run)


def prepare_idle(share: Share) -> Workload:
    def cpu_seconds(pid: int) -> float:
        tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    def run(way: Way) -> Figures:
        with cluster(way, 8, *way.stoker_flags) as job:
            time.sleep(2)
            before = {pid: cpu_seconds(pid) for pid in job.job.ranks().values()}
            seconds = timed(lambda: time.sleep(5))
            busiest = max(cpu_seconds(pid) - before[pid] for pid in before)
            return {"busiest_rank_cpu_percent": 100 * busiest / seconds}

    return Workload(0, run)


LOADS = [
    Load(f"joined-{name}", summary, prepare, dict.fromkeys(on_link, LINK), ("stoker",))
    for name, summary, prepare, on_link in (
        ("epochs", "5,000 images dealt to 4 nodes with room for 40%", prepare_epochs, ("first_s", "later_s")),
        (
            "model",
            "4 nodes map 1 GiB of weights at once",
            partial(prepare_model, is_one_order=True),
            ("load_s",),
        ),
        (
            "orders",
            "the same, each in its own order",
            partial(prepare_model, is_one_order=False),
            ("load_s",),
        ),
        ("imports", "8 nodes import torch at once, against one", prepare_imports, ()),
        ("scale", "an epoch of 2,000 images on 4 nodes and on 32", prepare_scale, ()),
        ("faults", "a rank or a daemon of 4 is stopped or killed in an epoch", prepare_faults, ()),
        ("idle", "8 joined nodes with nothing to do", prepare_idle, ()),
    )
]
