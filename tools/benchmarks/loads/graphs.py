"""Partitioning beside PyG's Partitioner, and workers that want one part or one row shard.

$BENCH_PYG_PYTHON names another interpreter for PyG, such as one that has pyg-lib.
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from rig import MIB, RigError, Share, run_stoker

from ..footprint import measure_stoker
from ..load import LINK, Figures, Load, Workload
from ..ways import Way

NODES = 200_000
COMMUNITIES = 200
PAIRS_PER_NODE = 5
WORKER = 3


def make_graph(directory: Path, nodes: int, internal: float, width: int = 64) -> int:
    """A symmetric graph under shuffled ids, of which a share of the edges is `internal` to communities."""
    rng = np.random.default_rng(0)
    size = nodes // COMMUNITIES
    first, second = rng.integers(nodes, size=(2, PAIRS_PER_NODE * nodes))
    second = np.where(rng.random(len(first)) < internal, first // size * size + second % size, second)
    first, second = rng.permutation(nodes)[np.stack([first, second])[:, first != second]]
    keys = np.sort(np.concatenate([first * nodes + second, second * nodes + first]))
    directory.mkdir()
    np.save(directory / "edge_index.npy", np.divmod(keys[np.diff(keys, prepend=-1) > 0], nodes))
    np.save(directory / "x.npy", rng.random((nodes, width), np.float32))
    os.sync()
    return sum(path.stat().st_size for path in directory.iterdir())


def measure_pyg(source: Path, out: Path, parts: int) -> dict[str, float]:
    script = Path(__file__).parents[1] / "pyg_reference.py"
    command = [
        os.environ.get("BENCH_PYG_PYTHON", sys.executable),
        "-I",
        *map(str, (script, source, out, parts)),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RigError(f"PyG failed: {result.stderr.strip()}")
    figures: dict[str, float] = json.loads(result.stdout)
    return figures


def headline(costs: dict[str, float]) -> Figures:
    return {
        "metis_s": costs["metis_seconds"],
        "outside_s": costs["seconds"] - costs["metis_seconds"],
        "peak_mib": costs["peak_bytes"] / MIB,
        "written_mib": costs["written_bytes"] / MIB,
        "edge_cut": costs["edge_cut"],
    }


def prepare_partition(nodes: int, internal: float, share: Share) -> Workload:
    source = share.disk / "graph"
    size = make_graph(source, nodes, internal)

    def run(way: Way) -> Figures:
        way.cache.mkdir()
        ours = headline(measure_stoker("partition", source, way.cache / "store", "--parts", 4))
        theirs = headline(measure_pyg(source, way.cache / "pyg", 4))
        figures: Figures = {}
        for name, value in ours.items():
            figures |= {name: value, f"pyg_{name}": theirs[name], f"{name}_ratio": value / theirs[name]}
        return figures

    return Workload(size, run)


def prepare_wide(share: Share) -> Workload:
    """The assignment is supplied, or METIS's own peak would hide that of the features."""
    source, assignment = share.disk / "graph", share.disk / "parts.npy"
    size = make_graph(source, NODES, 0.9, width=512)
    budget = NODES * 512 * 4 // 4
    np.save(assignment, np.random.default_rng(0).integers(8, size=NODES))
    flags = "--parts", 8, "--assignment", assignment, "--memory", budget

    def run(way: Way) -> Figures:
        way.cache.mkdir()
        bare = measure_stoker("partition", source / "edge_index.npy", way.cache / "bare", *flags)
        full = measure_stoker("partition", source, way.cache / "full", *flags)
        return {
            "partition_s": full["seconds"],
            "budget_mib": budget / MIB,
            "edges_alone_mib": bare["peak_bytes"] / MIB,
            "peak_mib": full["peak_bytes"] / MIB,
            "peak_over_allowed": full["peak_bytes"] / (budget + bare["peak_bytes"]),
        }

    return Workload(size, run)


def one_worker(expected: dict[str, bytes]) -> Workload:
    size = sum(map(len, expected.values()))

    def run(way: Way) -> Figures:
        with way.job() as job:
            contents = {name: (job.root / name).read_bytes() for name in expected}
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}
        # A view may pad its header otherwise than NumPy does.
        for name, content in contents.items():
            if not (content.endswith(expected[name]) if name.endswith(".npy") else content == expected[name]):
                raise RigError(f"{job.root / name} has the wrong bytes")
        return figures

    return Workload(size, run)


def prepare_part(share: Share) -> Workload:
    source, plain = share.disk / "graph", share.disk / "plain"
    make_graph(source, 2 * NODES, 0.9, width=256)
    run_stoker("partition", source, share.disk / "store", "--parts", 8, check=True)
    run_stoker("export", share.disk / "store", plain, "--format", "pyg", check=True)
    paths = [plain / "META.json", *plain.glob("*_map.pt"), *plain.glob(f"part_{WORKER}/*")]
    expected = {f"store/{path.relative_to(plain)}": path.read_bytes() for path in paths}
    shutil.rmtree(source)
    shutil.rmtree(plain)
    return one_worker(expected)


def prepare_shard(share: Share) -> Workload:
    rng = np.random.default_rng(0)
    rows = 2_000_000
    table: dict[str, np.ndarray] = {
        "x": rng.random((rows, 64), np.float32),
        "y": rng.integers(1000, size=rows),
    }
    for name, column in table.items():
        np.save(share.disk / f"{name}.npy", column)
    run_stoker("import", *(share.disk / f"{name}.npy" for name in table), share.disk / "store", check=True)
    mine = slice(rows * WORKER // 8, rows * (WORKER + 1) // 8)
    return one_worker(
        {f"store/shards/{WORKER}-of-8/{name}.npy": table[name][mine].tobytes() for name in table}
    )


LOADS = [
    *(
        Load(
            name,
            f"four parts of {summary}, beside PyG",
            functools.partial(prepare_partition, *graph),
            ways=("local",),
        )
        for name, summary, graph in [
            ("partition", "200,000 nodes in communities", (NODES, 0.9)),
            ("partition-random", "200,000 nodes with random edges", (NODES, 0.0)),
            ("partition-large", "2,000,000 nodes in communities", (10 * NODES, 0.9)),
        ]
    ),
    Load("partition-wide", "features of four times --memory", prepare_wide, ways=("local",)),
    Load(
        "graph-part",
        "one of a graph's eight parts, and the maps",
        prepare_part,
        {"first_s": LINK},
        ("stoker",),
    ),
    Load("row-shard", "one of a table's eight row shards", prepare_shard, {"first_s": LINK}, ("stoker",)),
]
