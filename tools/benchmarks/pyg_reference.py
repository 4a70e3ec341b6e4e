"""PyG's own Partitioner, as the yardstick of the benchmarks and the tests.

As a script: pyg_reference.py INPUT OUT PARTS partitions a directory of arrays, and prints figures as JSON.
"""

import ctypes
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.distributed import Partitioner

# Takes the graph's CSR pointers and indices, and the number of parts.
Metis = Callable[..., torch.Tensor]


def system_metis(starts: torch.Tensor, neighbours: torch.Tensor, parts: int, recursive: bool) -> torch.Tensor:
    """The call that pyg-lib would make, on the system's METIS. PyPI has no pyg-lib."""
    library = ctypes.CDLL("libmetis.so.5")
    nodes = len(starts) - 1
    graph = [np.array([nodes], "i4"), np.array([1], "i4"), starts.int().numpy(), neighbours.int().numpy()]
    result = np.empty(nodes, "i4")
    arguments = [
        *graph,
        None,
        None,
        None,
        np.array([parts], "i4"),
        None,
        None,
        None,
        np.empty(1, "i4"),
        result,
    ]
    function = library.METIS_PartGraphRecursive if recursive else library.METIS_PartGraphKway
    if function(*(None if array is None else array.ctypes for array in arguments)) != 1:
        raise RuntimeError("METIS failed")
    return torch.from_numpy(result).long()


def partition(
    data: Any, parts: int, root: Path, *, recursive: bool = False, metis: Metis = system_metis
) -> None:
    with (
        mock.patch.multiple(torch_geometric.typing, WITH_METIS=True, WITH_TORCH_SPARSE=False),
        mock.patch(
            "torch_geometric.loader.cluster.pyg_lib", SimpleNamespace(partition=SimpleNamespace(metis=metis))
        ),
    ):
        Partitioner(data, parts, str(root), recursive).generate_partition()


def memory_bytes(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def main(source: Path, out: Path, parts: int) -> None:
    imported = memory_bytes("VmRSS")
    data = Data(**{path.stem: torch.from_numpy(np.load(path)) for path in source.glob("*.npy")})
    figures: dict[str, float] = {}
    metis: Metis = (
        torch_geometric.typing.pyg_lib.partition.metis if torch_geometric.typing.WITH_METIS else system_metis
    )

    def timed_metis(*arguments: Any, **options: Any) -> torch.Tensor:
        started = time.monotonic()
        result = metis(*arguments, **options)
        figures["metis_seconds"] = time.monotonic() - started
        return result

    started = time.monotonic()
    partition(data, parts, out, metis=timed_metis)
    figures["seconds"] = time.monotonic() - started
    figures["peak_bytes"] = memory_bytes("VmHWM") - imported
    figures["written_bytes"] = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    ends = torch.load(out / "node_map.pt")[data.edge_index]
    figures["edge_cut"] = int((ends[0] != ends[1]).sum())
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
