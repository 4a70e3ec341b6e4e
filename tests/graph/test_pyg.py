"""stoker.partition, against the installed PyG."""

import numpy as np
import pytest
from graph_cases import Layout, random_graph, save

import stoker

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def exported(store, scratch):
    out = scratch / f"{store.path.name}.pyg"
    store.export(out, format="pyg")
    return out


@pytest.mark.parametrize("recursive", [False, True])
def test_metis_gets_the_graph_that_pyg_gives_it(scratch, recursive):
    import pyg_cases

    from benchmarks import pyg_reference

    data = pyg_cases.to_data(pyg_cases.make_case("hetero"))
    pyg_reference.partition(data, 2, scratch / "theirs", recursive=recursive)
    store = stoker.partition(data, 2, scratch / "store", recursive)
    pyg_cases.compare_partitions(exported(store, scratch), scratch / "theirs")


@pytest.mark.parametrize("typed", [False, True], ids=["Data", "HeteroData"])
def test_every_attribute_is_kept_and_the_loaders_take_absent_types(scratch, typed):
    import pyg_cases
    from torch_geometric.distributed import LocalFeatureStore, LocalGraphStore

    for seed in range(4):
        graph = random_graph(seed, typed=typed)
        store = stoker.partition(pyg_cases.to_data(graph), num_parts=4, root=scratch / f"{seed}", seed=seed)
        out = exported(store, scratch)
        Layout(out).check(graph)
        nodes = 0
        for part in range(4):
            LocalGraphStore.from_partition(str(out), part)
            features = LocalFeatureStore.from_partition(str(out), part)
            nodes += sum(len(value) for (_, key), value in features._feat.items() if key == "train_mask")
        assert nodes == store.report["nodes"]


def test_attributes_as_pyg_users_have_them(scratch):
    import pyg_cases
    import torch
    import torch_geometric as pyg

    ring = torch.stack([torch.arange(6), torch.arange(1, 7) % 6])
    x = torch.rand(4, 8).t().bfloat16().requires_grad_()
    data = pyg.data.Data(
        x=x, edge_index=pyg.EdgeIndex(ring), y=[3] * 8, names=list("abcdefgh"), num_classes=4
    )
    data.hashes = torch.arange(8).to(torch.uint64)
    with pytest.warns(UserWarning, match=r"not kept.*: data\.names$"):
        store = stoker.partition(data, 2, scratch / "store")
    nodes = torch.load(exported(store, scratch) / "part_1/node_feats.pt", weights_only=True)
    ids = nodes["global_id"]
    expected = {"x": x[ids].detach(), "y": torch.full_like(ids, 3), "hashes": ids.to(torch.uint64)}
    pyg_cases.assert_equal(nodes["feats"], expected)
    assert store.restore(names=["num_classes"])["num_classes"] == 4


def test_a_path_is_read_as_the_command_reads_it(scratch):
    graph = random_graph(0, typed=False)
    parts = np.arange(len(graph["x"])) % 3
    store = stoker.partition(save(graph, scratch / "in"), 3, scratch / "store", assignment=parts, memory=200)
    layout = Layout(exported(store, scratch))
    layout.check(graph)
    assert (layout.node_map[""].tolist(), store.report["budget_bytes"]) == (parts.tolist(), 200)


def test_wrong_arguments_are_refused_by_name(scratch):
    import torch
    import torch_geometric as pyg

    def data(**changes):
        return pyg.data.Data(
            **{"x": torch.zeros(3, 2), "edge_index": torch.tensor([[0, 1], [1, 2]]), **changes}
        )

    for message, graph, options in [
        (r"data\.edge_index: edge 1 has the target 3", data(edge_index=torch.tensor([[0, 1], [1, 3]])), {}),
        (r"data\.y: has the shape \(4,\)", data(y=torch.zeros(4)), {}),
        ("data: has no edge_index", data(edge_index=None), {}),
        ("data: must be a PyG Data", [[0, 1]], {}),
        ("at least 2", data(), {"num_parts": 1}),
        ("num_parts: must be a whole number", data(), {"num_parts": 2.0}),
        ("fewer than the 4 parts", data(), {"num_parts": 4}),
        ("seed: must be a whole number", data(), {"seed": -1}),
        ("more than the memory budget of 7", data(), {"memory": 7}),
        ("assignment: row 2 has the part 2", data(), {"assignment": [0, 1, 2]}),
        ("user: has an assignment, but is no node type", data(), {"assignment": {"user": [0, 1, 0]}}),
    ]:
        with pytest.raises(stoker.UsageError, match=message):
            stoker.partition(graph, **{"num_parts": 2, "root": scratch / "store", **options})
        assert not (scratch / "store").exists()
