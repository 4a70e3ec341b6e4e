"""Made-up graphs, a reader of PyG's layout that needs no torch, and a check of the one against the other.

A graph is a dict of arrays under the names that its files have.
"""

import io
import json
import pickle
import struct
import zipfile

import numpy as np

STORAGES = {
    "Float": "f4",
    "Double": "f8",
    "Half": "f2",
    "Long": "i8",
    "Int": "i4",
    "Short": "i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


def load_pt(path):
    content = path.read_bytes()
    records = {}
    for info in zipfile.ZipFile(io.BytesIO(content)).infolist():
        start = info.header_offset + 30 + sum(struct.unpack_from("<HH", content, info.header_offset + 26))
        records[info.filename.split("/", 1)[1]] = content[start : start + info.file_size]

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "_rebuild_tensor_v2":
                return lambda items, offset, shape, *rest: items[offset:].reshape(shape)
            return dict if name == "OrderedDict" else STORAGES[name.removesuffix("Storage")]

        def persistent_load(self, storage):
            return np.frombuffer(records[f"data/{storage[2]}"], storage[1])

    return Reader(io.BytesIO(records["data.pkl"])).load()


def save(graph, directory):
    directory.mkdir()
    for name, array in graph.items():
        np.save(directory / f"{name}.npy", array)
    return directory


def random_edges(rng, sources, targets, count):
    """Directed, with loops and repeats. The last quarter of the nodes is in no edge."""
    edges = np.stack([rng.integers(max(1, size * 3 // 4), size=count) for size in (sources, targets)])
    edges[:, : count // 8] = edges[:, count - count // 8 :]
    if sources == targets:
        edges[1, count // 2 :: 7] = edges[0, count // 2 :: 7]
    return edges


def random_times(rng, count):
    dtype = rng.choice(["i8", "i2", "u1", "f2", "f4", "f8"])
    return (rng.integers(0 if dtype == "u1" else -6, 6, size=count) * (0.5 if "f" in dtype else 1)).astype(
        dtype
    )


def random_graph(seed, *, typed):
    rng = np.random.default_rng(seed)
    sizes = {"user": rng.integers(20, 90), "item": rng.integers(5, 40), "rare": 1} if typed else {}
    sizes = sizes or {"": rng.integers(20, 200)}
    relations = (
        ["user__buys__item", "item__near__item", "user__knows__user", "user__has__rare"] if typed else [""]
    )
    graph = {}
    for name, size in sizes.items():
        prefix = name and f"{name}."
        graph[f"{prefix}x"] = rng.random((size, rng.integers(1, 9)), "f4")
        graph[f"{prefix}y"] = rng.integers(7, size=size)
        graph[f"{prefix}train_mask"] = rng.random(size) < 0.5
        graph[f"{prefix}image"] = rng.integers(256, size=(size, 2, 3)).astype("u1")
        if rng.random() < 0.5:
            graph[f"{prefix}time"] = random_times(rng, size)
    for name in relations:
        prefix = name and f"{name}."
        source, _, target = name.split("__") if name else ("", "", "")
        count = rng.choice([0, 3, 300, 900]) if typed else rng.integers(201, 1200)
        graph[f"{prefix}edge_index"] = random_edges(rng, sizes[source], sizes[target], count)
        if rng.random() < 0.7:
            graph[f"{prefix}edge_attr"] = rng.random((count, rng.integers(1, 5))).astype("f2")
            graph[f"{prefix}weight"] = rng.random(count)
        if rng.random() < 0.4:
            graph[f"{prefix}edge_time"] = random_times(rng, count)
    return graph


def attributes(graph, name):
    prefix = name and f"{name}."
    return {key.removeprefix(prefix): array for key, array in graph.items() if key.startswith(prefix)}


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


class Layout:
    """All files of a partition. A homogeneous graph's one type of each kind is called ""."""

    def __init__(self, root):
        self.meta = json.loads((root / "META.json").read_text())
        self.typed = self.meta["is_hetero"]
        self.node_types = self.meta["node_types"] or [""]
        self.edge_types = [tuple(words) for words in self.meta["edge_types"] or [("", "", "")]]
        self.node_map = {name: self._map(root, "node_map", name) for name in self.node_types}
        self.edge_map = {words: self._map(root, "edge_map", "__".join(words)) for words in self.edge_types}
        self.parts = [self._part(root / f"part_{part}") for part in range(self.meta["num_parts"])]

    def _map(self, root, kind, name):
        return load_pt(root / (f"{kind}/{name}.pt" if self.typed else f"{kind}.pt"))

    def _part(self, directory):
        files = {path.stem: load_pt(path) for path in directory.iterdir()}
        if self.typed:
            return files
        keys = {"graph": ("", "", ""), "edge_feats": ("", "", ""), "node_feats": ""}
        return {name: {keys[name]: files[name]} if files.get(name) else {} for name in keys}

    def edges(self, words=("", "", "")):
        """The edge_index that the parts of the first edge type add up to."""
        graphs = [part["graph"][words] for part in self.parts]
        order = np.argsort(np.concatenate([graph["edge_id"] for graph in graphs]))
        return np.stack([np.concatenate([graph[end] for graph in graphs])[order] for end in ("row", "col")])

    def check_nodes(self, name, offset, given):
        time = given.pop("time", None)
        for number, part in enumerate(self.parts):
            (ids,) = np.nonzero(self.node_map[name] == number)
            if not len(ids):
                assert name not in part["node_feats"]
                continue
            entry = part["node_feats"][name]
            assert_same(entry["global_id"], ids + offset)
            if self.typed:
                assert_same(entry["id"], ids)
            assert entry["feats"].keys() == {"x", *given}
            for key, array in given.items():
                assert_same(entry["feats"][key], array[ids])
            assert_same(entry.get("time"), time)

    def check_edges(self, words, offset, given, source_time):
        source, _, target = words
        row, col = given.pop("edge_index").astype("i8")
        time = given.pop("edge_time", None)
        keys = time if time is not None else source_time[row] if source_time is not None else 0 * row
        order = np.lexsort((keys, col))
        assert_same(self.edge_map[words], self.node_map[target][col])
        for number, part in enumerate(self.parts):
            ids = order[self.edge_map[words][order] == number]
            graph = part["graph"][words]
            assert graph["size"] == (len(self.node_map[source]), len(self.node_map[target]))
            assert_same(graph["edge_id"], ids + offset)
            assert_same(graph["row"], row[ids])
            assert_same(graph["col"], col[ids])
            entry = part["edge_feats"].get(words, {})
            assert_same(entry.get("global_id"), ids if given and len(ids) else None)
            assert entry.get("feats", {}).keys() == given.keys()
            for key, array in given.items():
                assert_same(entry["feats"][key], array[ids])
            assert_same(entry.get("edge_time"), None if time is None else time[ids])

    def check(self, graph):
        """Each node and edge is in exactly one part, the one that its map names, with its own attributes."""
        of_edges = {key for key in graph if key.startswith("edge_") or key == "weight"}
        offsets = np.cumsum([0] + [len(parts) for parts in self.node_map.values()]).tolist()
        assert self.meta["node_offset"] == (offsets[:-1] if self.typed else None)
        for name, offset in zip(self.node_types, offsets, strict=False):
            assert set(self.node_map[name]) <= set(range(len(self.parts)))
            given = {key: array for key, array in attributes(graph, name).items() if key not in of_edges}
            assert all(len(array) == len(self.node_map[name]) for array in given.values())
            self.check_nodes(name, offset, given)
        offset = 0
        for words in self.edge_types:
            given = (
                attributes(graph, "__".join(words)) if self.typed else {key: graph[key] for key in of_edges}
            )
            self.check_edges(words, offset, given, attributes(graph, words[0]).get("time"))
            offset += len(self.edge_map[words])
        assert offset == sum(array.shape[1] for key, array in graph.items() if key.endswith("edge_index"))


class Partitioner:
    """Runs the command in a directory, with a new store each time."""

    def __init__(self, stoker, directory):
        self.stoker, self.directory, self.runs = stoker, directory, 0

    def _run(self, source, flags, parts, options):
        self.runs += 1
        self.store = self.directory / f"store{self.runs}"
        if isinstance(source, dict):
            source = save(source, self.directory / f"input{self.runs}")
        return self.stoker("partition", source, self.store, "--parts", parts, *flags, **options)

    def __call__(self, source, *flags, parts=2, **options):
        result = self._run(source, ["--json", *flags], parts, options)
        assert (result.returncode, result.stderr) == (0, "")
        self.report = json.loads(result.stdout)
        self.export = self.directory / f"export{self.runs}"
        self.stoker("export", self.store, self.export, "--format", "pyg", check=True)
        return Layout(self.export)

    def refusal(self, source, *flags, parts=2, status=1, **options):
        """The message of a run that must fail, and leave nothing."""
        result = self._run(source, flags, parts, options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert not self.store.exists()
        return result.stderr
