"""stoker partition on arrays, read back through an export."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from graph_cases import Layout, assert_same, load_pt, random_graph, save

from benchmarks.footprint import measure_stoker
from stoker import Store

RING = np.array([np.arange(12), (np.arange(12) + 1) % 12])


def cliques(count, size, seed=0):
    """Cliques in a ring, under shuffled ids, with each edge in one direction only."""
    inside = np.array(np.triu_indices(size, 1))
    links = np.array([np.arange(count), (np.arange(count) + 1) % count]) * size
    edges = np.concatenate([inside + size * index for index in range(count)] + [links], axis=1)
    return np.random.default_rng(seed).permutation(count * size)[edges]


def files_of(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize("typed", [False, True], ids=["homogeneous", "heterogeneous"])
def test_parts_add_up_to_the_input(partition, typed):
    for seed in range(14):
        graph = random_graph(seed, typed=typed)
        flags = ["--recursive"] * (seed % 2) + ["--memory", [32, 100, 700, "1M"][seed % 4]]
        layout = partition(graph, *flags, parts=2 + seed % 5)
        layout.check(graph)

        nodes = np.bincount(np.concatenate(list(layout.node_map.values())), minlength=len(layout.parts))
        edges = np.bincount(np.concatenate(list(layout.edge_map.values())), minlength=len(layout.parts))
        cut = sum(
            (layout.node_map[words[0]][part["graph"][words]["row"]] != number).sum()
            for number, part in enumerate(layout.parts)
            for words in layout.edge_types
        )
        report = partition.report
        assert report["parts"] == [{"nodes": n, "edges": e} for n, e in zip(nodes, edges, strict=True)]
        assert (report["nodes"], report["edges"], report["edge_cut"]) == (nodes.sum(), edges.sum(), cut)
        assert report["balance"] == pytest.approx(nodes.max() / nodes.mean())
        assert nodes.min() > 0


@pytest.mark.parametrize("flags", [(), ("--recursive",)])
def test_finds_communities_among_directed_edges_with_loops_and_repeats(partition, flags):
    edges = cliques(4, 30)
    loops = np.tile(np.arange(120), (2, 1))
    partition({"edge_index": np.concatenate([edges, loops, edges[::-1, :900]], axis=1)}, *flags, parts=4)
    assert (partition.report["edge_cut"], partition.report["balance"]) == (4, 1)


def test_thousands_of_components_are_balanced_and_left_whole(partition):
    pairs = np.arange(200, 6200).reshape(-1, 2).T
    partition({"edge_index": np.concatenate([cliques(4, 30), pairs], axis=1), "num_nodes": 40_000}, parts=4)
    assert partition.report["edge_cut"] <= 4
    assert partition.report["balance"] <= 1.03


@pytest.mark.parametrize("typed", [False, True], ids=["homogeneous", "heterogeneous"])
def test_balances_the_nodes_that_exist_where_ids_have_gaps(stoker, scratch, typed):
    ids = np.sort(np.random.default_rng(0).choice(20_000, 120, replace=False))
    np.savez(scratch / "graph.npz", **{("n__to__n." * typed) + "edge_index": ids[cliques(4, 30)]})
    for source in "graph.npz", "store":
        result = stoker("partition", scratch / source, scratch / "store", "--parts", 4, "--json", check=True)
        report = json.loads(result.stdout)
        assert report["parts"] == [{"nodes": 30, "edges": pytest.approx(436, abs=1)}] * 4
        assert (report["nodes"], report["unused_ids"]) == (120, ids[-1] + 1 - 120)
        assert (report["edge_cut"], report["balance"]) == (4, 1)
        node_map = Store(scratch / "store").restore()["node.n.map" if typed else "node.map"]
        assert list(np.bincount(node_map[ids])) == [30] * 4
        assert np.ptp(np.bincount(node_map)) <= 1


def test_prints_sizes_balance_and_cut(stoker, scratch):
    np.save(scratch / "edges.npy", cliques(2, 10))
    result = stoker("partition", scratch / "edges.npy", scratch / "store", "--parts", 2, check=True)
    lines = [line.split()[:4] for line in result.stdout.splitlines()]
    assert lines[1:4] == [["0", "10", "46"], ["1", "10", "46"], ["all", "20", "92"]]
    assert (lines[5][:2], lines[6]) == (["balance", "1.000"], ["edge", "cut", "2", "(2.2%"])


def test_the_seed_alone_decides_the_assignment(partition):
    edges = np.random.default_rng(0).integers(500, size=(2, 3000))

    def assignment(edges, *flags):
        return partition({"edge_index": edges}, *flags, parts=5).node_map[""].tolist()

    assert assignment(edges) == assignment(edges[::-1, ::-1])
    assert assignment(edges, "--seed", 7) == assignment(edges, "--seed", 7) != assignment(edges, "--seed", 8)


@pytest.mark.parametrize("flags", [(), ("--recursive",)])
@pytest.mark.parametrize("edges", [RING, RING[:, :1], RING[:, :0], RING * [[1], [0]]], ids=len)
def test_no_part_is_empty(partition, edges, flags):
    for parts in 7, 12:
        partition({"edge_index": edges}, "--nodes", 12, *flags, parts=parts)
        assert min(part["nodes"] for part in partition.report["parts"]) > 0


def test_an_assignment_is_followed_and_may_leave_a_part_empty(partition, scratch):
    graph = random_graph(1, typed=False)
    parts = np.random.default_rng(0).choice([0, 1, 3], size=len(graph["x"]))
    np.save(scratch / "parts.npy", parts.astype("u1"))
    np.savetxt(scratch / "graph.part.4", parts, "%d")
    (scratch / "pairs.csv").write_text(
        "node,part\n" + "".join(f"{n},{p}\n" for n, p in [*enumerate(parts)][::-1])
    )
    for name in "parts.npy", "graph.part.4", "pairs.csv":
        layout = partition(graph, "--assignment", scratch / name, parts=4)
        assert_same(layout.node_map[""], parts)
        layout.check(graph)


def test_assignments_by_type_and_the_order_of_types(partition, scratch):
    graph = random_graph(2, typed=True)
    parts = {name: np.arange(len(graph[f"{name}.x"])) % 3 for name in ("user", "rare", "item")}
    for name, values in {**parts, "all": np.concatenate(list(parts.values()))}.items():
        np.save(scratch / f"{name}.npy", values)
    by_type = [f"--assignment={name}={scratch / name}.npy" for name in parts]
    for flags in by_type, ["--assignment", scratch / "all.npy"]:
        layout = partition(graph, *flags, "--type-order", "user, user__knows__user,rare", parts=3)
        assert layout.node_types == list(parts)
        assert layout.edge_types[0] == ("user", "knows", "user")
        for name, values in parts.items():
            assert_same(layout.node_map[name], values)
        layout.check(graph)
    assert "item: this node type has no assignment" in partition.refusal(
        graph, *by_type[:2], parts=3, status=2
    )


@pytest.mark.parametrize("typed", [False, True], ids=["homogeneous", "heterogeneous"])
def test_every_kind_of_input_gives_the_same_files(partition, stoker, scratch, typed):
    graph = dict(sorted(random_graph(3, typed=typed).items()))
    directory = save(graph, scratch / "arrays")
    (directory / "README.md").write_text("not an array")
    (directory / "._x.npy").write_bytes(b"\0\5\x16\7")
    partition(directory, parts=3)
    expected = files_of(partition.export)

    np.savez(scratch / "plain.npz", **graph)
    np.savez_compressed(scratch / "packed.npz", **graph)
    stoker("import", scratch / "plain.npz", scratch / "imported", check=True)
    foreign = {key: np.asfortranarray(a.astype(a.dtype.newbyteorder(">"))) for key, a in graph.items()}
    for source in scratch / "plain.npz", scratch / "packed.npz", scratch / "imported", foreign:
        partition(source, "--memory", 500, parts=3)
        assert files_of(partition.export) == expected


@pytest.mark.parametrize("typed", [False, True], ids=["homogeneous", "heterogeneous"])
def test_a_partitioned_store_is_partitioned_again_in_place(partition, stoker, scratch, typed):
    for seed in range(4):
        graph = random_graph(seed, typed=typed)
        partition(graph, parts=3)
        stoker("partition", partition.store, partition.store, "--parts", 5, "--memory", 300, check=True)
        for generation, parts in (1, 3), (2, 5):
            out = scratch / f"out{seed}-{generation}"
            stoker("export", partition.store, out, "--format", "pyg", "--generation", generation, check=True)
            assert len(Layout(out).parts) == parts
            Layout(out).check(graph)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", ">i4", "u4", "u8"])
def test_edges_in_either_shape_and_any_integer_type(partition, dtype):
    edges = RING * (23 if dtype == "u1" else 11)
    for array in edges, edges.T, edges.T.copy():
        assert_same(partition({"edge_index": array.astype(dtype)}).edges(), edges)


def test_two_edges_are_ambiguous_unless_something_tells_their_shape(partition):
    two = np.array([[0, 1], [2, 3]])
    assert "ambiguous: in the shape (2, 2)" in partition.refusal({"edge_index": two})
    assert_same(partition({"edge_index": two}, "--edge-shape", "2xE").edges(), two)
    assert_same(partition({"edge_index": two}, "--edge-shape", "Ex2").edges(), two.T)
    for others, expected in (RING, two), (RING.T, two.T):
        layout = partition({"a__few__a.edge_index": two, "a__many__a.edge_index": others})
        assert_same(layout.edges(("a", "few", "a")), expected)


def test_the_key_decides_where_nodes_and_edges_are_as_many(partition):
    graph = {"edge_index": RING, "y": np.arange(12), "edge_label": np.arange(12) * 2}
    partition(graph).check(graph)


def test_labels_tell_of_isolated_nodes_at_the_end(partition):
    graph = {"edge_index": RING, "y": np.arange(15), "age": np.ones(15)}
    partition(graph).check(graph)


def test_time_with_a_value_for_each_edge_is_edge_time_and_nan_is_latest(partition):
    edges = np.array([np.arange(40) % 5, np.zeros(40, "i8")])
    time = np.tile(np.array([np.nan, 1, -np.inf, 0.0, -0.0, np.inf, -np.nan, -2], "f4"), 5)
    partition({"edge_index": edges, "time": time}).check({"edge_index": edges, "edge_time": time})


def test_scalars_are_kept_and_num_nodes_adds_isolated_nodes(partition, stoker, scratch):
    layout = partition({"edge_index": RING, "num_nodes": 20, "num_classes": 3})
    assert len(layout.node_map[""]) == 20
    assert layout.parts[0]["node_feats"][""]["feats"] == {"x": None}
    stoker("export", partition.store, scratch / "all.pt", "--format", "pt", check=True)
    assert load_pt(scratch / "all.pt")["num_classes"] == 3


def test_type_names_stay_inside_the_store(partition, scratch):
    name = "../../up"
    np.savez(scratch / "graph.npz", **{f"{name}__/a/b__...edge_index": RING, "...y": np.arange(12)})
    before = set(scratch.iterdir())
    layout = partition(scratch / "graph.npz")
    assert layout.edge_types == [("..%2F..%2Fup", "%2Fa%2Fb", "..")]
    assert_same(layout.edges(layout.edge_types[0]), RING)
    assert set(scratch.iterdir()) - before == {partition.store, partition.export}
    assert sorted(os.listdir(partition.export / "node_map")) == ["..%2F..%2Fup.pt", "...pt"]


def test_features_are_stored_once(partition):
    x = np.zeros((120, 4096), "f4")
    partition({"edge_index": cliques(4, 30), "x": x}, parts=4)
    assert sum(map(len, files_of(partition.store).values())) < 1.05 * x.nbytes


def test_rows_that_outgrow_memory_need_the_temporary_directory_and_leave_nothing(partition, stoker, scratch):
    graph = {"edge_index": cliques(8, 20), "x": np.random.default_rng(0).random((160, 100))}
    partition(graph, "--memory", "10K", parts=8).check(graph)
    assert not any((scratch / "tmp").iterdir())
    before = files_of(partition.store)
    words = "partition", save(graph, scratch / "again"), partition.store, "--parts", 8, "--memory", "10K"
    result = stoker(*words, env={"TMPDIR": str(scratch / "gone")})
    assert "gone: cannot hold rows that do not fit in memory" in result.stderr
    assert (result.returncode, files_of(partition.store)) == (1, before)


@pytest.mark.frameworks  # for the plain build: a sanitizer's own memory would drown the figure
def test_features_of_four_times_the_budget_stay_within_it(stoker, scratch):
    rng = np.random.default_rng(0)
    graph = {"edge_index": rng.integers(8192, size=(2, 20_000)), "x": rng.random((8192, 2048), "f4")}
    directory, budget = save(graph, scratch / "in"), graph["x"].nbytes // 4
    flags = "--parts", 8, "--memory", budget
    bare = measure_stoker("partition", directory / "edge_index.npy", scratch / "bare", *flags)
    full = measure_stoker("partition", directory, scratch / "full", *flags)
    assert full["peak_bytes"] < bare["peak_bytes"] + budget + 2**21
    stoker("export", scratch / "full", scratch / "out", "--format", "pyg", check=True)
    Layout(scratch / "out").check(graph)


def ring_with(edge, end, value, dtype="i8"):
    edges = RING.astype(dtype)
    edges[end, edge] = value
    return edges


X = np.zeros((12, 4), "f4")
TYPED = {"a__to__b.edge_index": RING, "a.x": X}
REFUSED = {
    "edge_index.npy: edge 3 has the target -1, which is negative": {"edge_index": ring_with(3, 1, -1, "i1")},
    "edge 5 has the source 12, which is out of range": {"edge_index": ring_with(5, 0, 12), "x": X},
    "x.npy gives 11 nodes": {"edge_index": RING, "x": X[:11]},
    "2147483647, which is past METIS's 32-bit": {"edge_index": ring_with(0, 0, 2**31 - 1)},
    "which is past METIS's 32-bit": {"edge_index": ring_with(0, 0, 2**64 - 1, "u8")},
    "2147483648 nodes are past METIS's 32-bit": {"edge_index": RING, "num_nodes": 2**31},
    "4294967294 nodes are past": {**TYPED, "b.num_nodes": 2**31 - 1, "c.num_nodes": 2**31 - 13},
    "num_nodes.npy: must be one number": {"edge_index": RING, "num_nodes": [12, 12]},
    "y.npy: has the shape (13,), but needs a row for each of the 12 nodes": {
        "edge_index": RING,
        "x": X,
        "y": np.zeros(13),
    },
    "edge_attr.npy: has the shape (12, 4), but needs a row for each of the 11 edges": {
        "edge_index": RING[:, 1:],
        "edge_attr": X,
    },
    "weight.npy: has the shape (13,), but needs a row for each of the 12 nodes (by the largest id": {
        "edge_index": RING,
        "weight": np.zeros(13),
    },
    "a.y.npy: has the shape (3, 4)": {**TYPED, "a.y": X[:3]},
    "a__to__b.w.npy: has the shape (3, 4)": {**TYPED, "a__to__b.w": X[:3]},
    "has the type F64, but node ids must be integers": {"edge_index": RING / 1},
    "has the shape (3, 8), but edges have the shape (2, E) or (E, 2)": {"edge_index": RING.reshape(3, 8)},
    "has neither an edge_index nor": {"x": X, "edges": RING},
    "has both an edge_index and": {**TYPED, "edge_index": RING},
    "'a__b__c__d' is ambiguous as an edge type": {"a__b__c__d.edge_index": RING},
    "has no a__typo__b.edge_index": {**TYPED, "a__typo__b.edge_attr": X},
    "y.npy: belongs to no type": {**TYPED, "y": X},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_graph_is_refused_by_name(partition, message):
    assert message in partition.refusal(REFUSED[message])


def test_too_many_edges_are_refused_before_they_are_read(partition, scratch):
    np.lib.format.open_memmap(scratch / "sparse.npy", "w+", "u1", (2, 2**31))
    assert "2147483648 edges are past METIS's 32-bit" in partition.refusal(scratch / "sparse.npy")


@pytest.mark.parametrize(
    ("parts", "flags", "message"),
    [
        (1, (), "at least 2"),
        (-3, (), "--parts must be a whole number"),
        ("two", (), "--parts must be a whole number"),
        (13, (), "has 12 nodes, which is fewer than the 13 parts"),
        (2, ("--memory", 15), "x.npy: one row has 16 bytes, more than the memory budget of 15"),
        (2, ("--memory", "lots"), "lots: is no size"),
        (2, ("--seed", 2**31), "seed: must be from 0"),
        (2, ("--edge-shape", "wide"), "is 2xE or Ex2"),
        (2, ("--type-order", "user"), "user: is no node or edge type"),
        (2, ("--columns", "source,target"), "has no text list of edges"),
        (2, ("--assignment", "a", "--recursive"), "which --assignment replaces"),
    ],
)
def test_wrong_usage(partition, parts, flags, message):
    assert message in partition.refusal({"edge_index": RING, "x": X}, *flags, parts=parts, status=2)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (np.arange(12) % 2 + 1, "row 1 has the part 2, which is out of range"),
        (-np.ones(12, "i1"), "row 0 has the part -1"),
        (np.zeros(11, "i8"), "one part for each of the 12 nodes"),
        (np.zeros(12), "parts must be integers"),
    ],
)
def test_a_bad_assignment_is_refused(partition, scratch, parts, message):
    np.save(scratch / "parts.npy", parts)
    assert message in partition.refusal({"edge_index": RING, "x": X}, "--assignment", scratch / "parts.npy")


def test_a_refusal_leaves_an_existing_store_as_it_was(partition, stoker, scratch):
    partition({"edge_index": RING})
    before = files_of(partition.store)
    bad = save({"edge_index": -RING}, scratch / "bad")
    assert stoker("partition", bad, partition.store, "--parts", 2).returncode == 1
    assert files_of(partition.store) == before


def test_a_truncated_feature_file_leaves_no_store(partition, scratch):
    directory = save({"edge_index": RING, "x": np.zeros((12, 10000))}, scratch / "cut")
    os.truncate(directory / "x.npy", 500_000)
    assert "x.npy" in partition.refusal(directory)


def test_a_commit_that_resizes_a_tensor_ends_the_views(partition, stoker, scratch):
    partition({"edge_index": RING, "x": X})
    np.save(scratch / "node.feats.x.npy", X[:5])
    stoker("import", scratch / "node.feats.x.npy", partition.store, check=True)
    assert stoker("export", partition.store, scratch / "out", "--format", "pyg").returncode != 0
    assert "node.feats.x: the graph needs this tensor with 12 rows" in partition.refusal(partition.store)


def test_meta_has_pygs_keys_in_order(partition):
    partition(TYPED)
    assert list(json.loads((partition.export / "META.json").read_text()).items()) == [
        ("num_parts", 2),
        ("node_types", ["a", "b"]),
        ("edge_types", [["a", "to", "b"]]),
        ("node_offset", [0, 12]),
        ("is_hetero", True),
        ("is_sorted", True),
    ]


def test_a_store_of_the_first_format_still_opens(stoker, scratch):
    stoker("export", Path(__file__).with_name("store-v1"), scratch / "out", "--format", "pyg", check=True)
    layout = Layout(scratch / "out")
    assert [parts.tolist() for parts in layout.node_map.values()] == [[0, 1] * 6] * 2
    ids = np.arange(12)
    layout.check(
        {"a.x": ids / 2, "a.time": -ids, "a__to__b.edge_index": RING, "a__to__b.edge_attr": ids.astype("u1")}
        | {"b__to__a.edge_index": RING // 3, "b__to__a.edge_time": -ids}
    )
