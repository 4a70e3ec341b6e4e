"""Parts and row shards as workers read them: through a mount of a share."""

import numpy as np
import pytest
from graph_cases import Layout, assert_same, random_graph, save

import stoker as package


def test_the_mount_shows_what_an_export_writes(stoker, share, mount, scratch):
    graphs = {"plain": random_graph(5, typed=False), "typed": random_graph(5, typed=True)}
    for name, graph in graphs.items():
        stoker("partition", save(graph, scratch / name), share.disk / name, "--parts", 3, check=True)
    root = mount(share.path, "--read-only").path
    for name, graph in graphs.items():
        Layout(root / name).check(graph)
        out = scratch / f"{name}.pyg"
        stoker("export", root / name, out, "--format", "pyg", check=True)
        for path in out.rglob("*.*"):
            assert (root / name / path.relative_to(out)).read_bytes() == path.read_bytes()
        assert sorted(path.name for path in (root / name).glob("part_*")) == ["part_0", "part_1", "part_2"]
        assert not (root / name / "part_3").exists()
        assert not (root / name / "part_01/graph.pt").exists()


def test_a_graph_is_partitioned_again_through_the_mount(stoker, share, mount, scratch):
    graph = random_graph(6, typed=True)
    root = mount(share.path).path
    stoker("partition", save(graph, scratch / "in"), root / "store", "--parts", 4, check=True)
    Layout(root / "store").check(graph)
    stoker("partition", root / "store", root / "store", "--parts", 2, check=True)
    assert not (root / "store/part_3").exists()
    for path, parts in ("store", 2), ("store/generations/1", 4):
        assert len(Layout(root / path).parts) == parts
        Layout(root / path).check(graph)


def test_a_worker_fetches_its_own_part_and_the_maps(stoker, share, mount, scratch):
    rng = np.random.default_rng(0)
    graph = {"edge_index": rng.integers(8000, size=(2, 20_000)), "x": rng.random((8000, 1024), "f4")}
    stoker("partition", save(graph, scratch / "in"), share.disk / "store", "--parts", 8, check=True)
    daemon = mount(share.path, "--read-only")
    store = daemon.path / "store"
    paths = [store / "META.json", *store.glob("*_map.pt"), *store.glob("part_3/*")]
    size = sum(len(path.read_bytes()) for path in paths)
    daemon.stop()
    assert size > graph["x"].nbytes / 9
    assert share.counters().bytes_read < size + 2**20  # the ends of each range are rounded to checksum units


def test_the_shards_of_any_world_join_to_the_whole(stoker, share, mount, scratch):
    rng = np.random.default_rng(0)
    table = {"x": rng.random((1001, 40), "f4"), "y": rng.integers(9, size=1001), "few": np.arange(3)}
    stoker("import", *save(table, scratch / "in").iterdir(), share.disk / "store", check=True)
    shards = mount(share.path, "--read-only").path / "store/shards"
    for world in 1, 2, 3, 7, 16:
        for name, column in table.items():
            pieces = [np.load(shards / f"{rank}-of-{world}/{name}.npy") for rank in range(world)]
            assert_same(np.concatenate(pieces), column)
            assert [len(piece) for piece in pieces] == np.diff(
                np.arange(world + 1) * len(column) // world
            ).tolist()


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_given_pygs_assignment_its_loaders_find_the_same_parts(share, mount, scratch):
    import pyg_cases
    from torch_geometric.distributed.partition import load_partition_info

    from benchmarks import pyg_reference

    for number, case in enumerate(pyg_cases.CASES):
        data, parts = pyg_cases.to_data(pyg_cases.make_case(case)), 2 + number % 2
        pyg_reference.partition(data, parts, scratch / case)
        assignment = load_partition_info(str(scratch / case), 0)[3]
        package.partition(data, parts, share.disk / case, assignment=assignment)
    root = mount(share.path, "--read-only").path
    for case in pyg_cases.CASES:
        pyg_cases.compare_partitions(root / case, scratch / case)


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_gnn_learns_from_mounted_parts(share, mount):
    """A node's label is the sign of its neighbours' mean, so only edges and rows that match can teach it."""
    import torch
    from torch_geometric.data import Data
    from torch_geometric.distributed import LocalFeatureStore, LocalGraphStore
    from torch_geometric.nn import SAGEConv

    torch.manual_seed(0)
    nodes, parts = 600, 3
    x, edges = torch.randn(nodes, 4), torch.randint(nodes, (2, 4000))
    y = (torch.zeros(nodes).index_add(0, edges[1], x[edges[0], 0]) > 0).long()
    package.partition(Data(x, edges, y=y, train_mask=torch.rand(nodes) < 0.7), parts, share.disk / "store")

    root = str(mount(share.path, "--read-only").path / "store")
    graphs = [LocalGraphStore.from_partition(root, part) for part in range(parts)]
    stores = [LocalFeatureStore.from_partition(root, part) for part in range(parts)]

    def fetch(key, ids):
        """From each node's owner, as workers ask each other."""
        owners = graphs[0].get_partition_ids_from_nids(ids)
        pieces = [
            store.get_tensor_from_global_id(None, key, ids[owners == p]) for p, store in enumerate(stores)
        ]
        return torch.cat(pieces)[owners.argsort(stable=True).argsort()]

    batches = []
    for graph, store in zip(graphs, stores, strict=True):
        own = store.get_global_id(None)
        row, col = graph.get_edge_index(None, "coo")
        sources, row = row.unique(return_inverse=True)
        inputs = (fetch("x", sources), fetch("x", own)), torch.stack([row, torch.searchsorted(own, col)])
        batches.append((inputs, fetch("y", own), fetch("train_mask", own)))

    model = SAGEConv(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    losses = []
    for inputs, labels, mask in batches * 20:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(*inputs)[mask], labels[mask])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert sum(losses[-parts:]) < 0.4 * sum(losses[:parts])
    held_out = torch.cat([(model(*inputs).argmax(1) == labels)[~mask] for inputs, labels, mask in batches])
    assert held_out.float().mean() > 0.9
