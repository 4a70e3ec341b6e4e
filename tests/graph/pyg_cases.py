"""Graphs as PyG objects, and a comparison of what PyG's loaders make of two partitions."""

from unittest import mock

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.distributed import LocalFeatureStore, LocalGraphStore
from torch_geometric.distributed.partition import load_partition_info

CASES = [
    "homo",
    "homo_no_edge_attr",
    "homo_node_time",
    "homo_edge_time",
    "hetero",
    "hetero_node_time",
    "hetero_edge_time",
]


def to_data(graph):
    """Types are in the order of the dict."""
    data = Data() if "edge_index" in graph else HeteroData()
    for name, array in graph.items():
        owner, _, key = name.rpartition(".")
        storage = data[tuple(owner.split("__")) if "__" in owner else owner] if owner else data
        storage[key] = torch.from_numpy(array)
    return data


def make_case(case):
    """Symmetric, and within what PyG's Partitioner can write."""
    rng = np.random.default_rng(CASES.index(case))

    def distinct_pairs(sources, targets):
        return np.array(np.nonzero(rng.random((sources, targets)) < 0.08))

    knows = distinct_pairs(50, 50)
    knows = knows[:, knows[0] < knows[1]]
    edges = {"": np.concatenate([knows, knows[::-1]], axis=1)}
    nodes = {"": (50, 4)}
    if case.startswith("hetero"):
        buys = distinct_pairs(50, 30)
        edges = {"user__buys__item.": buys, "item__sold__user.": buys[::-1], "user__knows__user.": edges[""]}
        nodes = {"user.": (50, 4), "item.": (30, 3)}

    graph = {}
    for prefix, shape in nodes.items():
        graph[f"{prefix}x"] = rng.random(shape, "f4")
        if case.endswith("node_time"):
            graph[f"{prefix}time"] = rng.integers(20, size=shape[0])
    for prefix, ends in edges.items():
        graph[f"{prefix}edge_index"] = ends[:, rng.permutation(ends.shape[1])]
        if not case.endswith(("no_edge_attr", "node_time")):
            graph[f"{prefix}edge_attr"] = rng.random((ends.shape[1], 2), "f4")
        if case.endswith("edge_time"):
            graph[f"{prefix}edge_time"] = rng.integers(20, size=ends.shape[1])
    return graph


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def compare_graphs(ours, theirs, features):
    """`features` are ours, for the times that edges are sorted by. Ties are in no particular order."""
    assert ours.get_all_edge_attrs() == theirs.get_all_edge_attrs()
    for attr in theirs.get_all_edge_attrs():
        ids, ends = ours.get_edge_id(attr), ours.get_edge_index(attr)
        their_ids, their_ends = theirs.get_edge_id(attr), theirs.get_edge_index(attr)
        assert_equal(ids.sort().values, their_ids.sort().values)
        assert_equal(ends[:, ids.argsort()], their_ends[:, their_ids.argsort()])
        assert_equal(ends[1], their_ends[1])
        source_time = features._feat.get((attr.edge_type and attr.edge_type[0], "time"))
        if source_time is not None:
            assert_equal(source_time[ends[0]], source_time[their_ends[0]])


def compare_features(ours, theirs):
    assert ours._feat.keys() == theirs._feat.keys()
    assert ours._global_id.keys() == theirs._global_id.keys()
    for (group, key), expected in theirs._feat.items():
        actual = ours.get_tensor(group_name=group, attr_name=key)
        if key in ("time", "edge_time"):
            assert_equal(actual, expected)
        if key == "time":
            continue
        ids = theirs.get_global_id(group)
        assert_equal(ours.get_global_id(group).sort().values, ids.sort().values)
        actual = ours.get_tensor_from_global_id(group_name=group, attr_name=key, index=ids)
        if key == "x":  # PyG pads it to the widest type
            actual = torch.nn.functional.pad(actual, (0, expected.shape[1] - actual.shape[1]))
        assert_equal(actual, expected)


def compare_partitions(ours, theirs):
    def load(root, part):
        kinds = LocalGraphStore, LocalFeatureStore
        return load_partition_info(str(root), part), *(kind.from_partition(str(root), part) for kind in kinds)

    def loading(**options):
        return mock.patch("torch_geometric.io.fs.torch_load", lambda path: torch.load(path, **options))

    assert {path.relative_to(theirs) for path in theirs.rglob("*.pt")} <= {
        path.relative_to(ours) for path in ours.rglob("*.pt")
    }
    for part in range(len(list(theirs.glob("part_*")))):
        with loading(weights_only=False):  # PyG's own edge_feats.pt needs this
            their_info, their_graph, their_features = load(theirs, part)
        with loading(weights_only=True):
            info, graph, features = load(ours, part)
        assert info[:3] == their_info[:3]
        assert_equal(info[3:], their_info[3:])
        compare_graphs(graph, their_graph, features)
        compare_features(features, their_features)
