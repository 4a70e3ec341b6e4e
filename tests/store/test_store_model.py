"""Seeded sequences of persists, growth, compactions and restores, against arrays in memory."""

import os

import numpy as np
import pytest
from storing import bits, listed, noise, size_of

from stoker import Store

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", "4")))
# Rows of a byte, of an odd size, of none, and of more than a chunk; tensors of one file and of several.
LAYOUTS = [
    ((70_000,), "u1"),
    ((3000, 7), "i2"),
    ((40, 0), "f4"),
    ((9, 20_000), "f4"),
    ((0, 5), "c8"),
    ((17_000, 33), "f8"),
    ((12, 2, 3), "?"),
]


class Run:
    def __init__(self, path, seed):
        self.path, self.random = path, np.random.default_rng(seed)
        self.store = Store(path)
        self.state, self.history = {}, {}

    def rows_like(self, count, shape, dtype):
        rows = noise((count, *shape[1:]), dtype, self.random.integers(1 << 30))
        return np.zeros_like(rows) if self.random.random() < 0.2 else rows

    def commit(self, *tensors, **arguments):
        if self.random.random() < 0.3:
            generation = self.store.persist(*tensors, **arguments, background=True).result()
        else:
            generation = self.store.persist(*tensors, **arguments)
        self.history[generation] = dict(self.state)

    def some_names(self):
        return [name for name in self.state if self.random.random() < 0.6]

    def change(self, name):
        """Returns the rows that it changed in a new array, which may have grown."""
        old = self.state[name]
        size = len(old) + self.random.choice([0, 0, 1, 5])
        count = self.random.integers(max(size // self.random.choice([1, 30]), 1) + 1) if size else 0
        rows = self.random.integers(max(size, 1), size=count)
        self.state[name] = np.concatenate([old, np.zeros((size - len(old), *old.shape[1:]), old.dtype)])
        values = self.rows_like(count, old.shape, old.dtype)
        self.state[name][rows] = values
        return rows, values

    def whole(self):
        fresh = {}
        for _ in range(3):
            shape, dtype = LAYOUTS[self.random.integers(len(LAYOUTS))]
            fresh[f"t{self.random.integers(5)}"] = self.rows_like(shape[0], shape, dtype)
        self.state.update(fresh)
        self.commit(fresh)

    def dirty(self):
        dirty = {name: self.change(name)[0] for name in self.some_names()}
        self.commit({name: self.state[name] for name in dirty}, dirty=dirty)

    def update(self):
        changes = {name: self.change(name) for name in self.some_names() if len(self.state[name])}
        self.commit(updates={name: (*change, len(self.state[name])) for name, change in changes.items()})

    def remove(self):
        names = self.some_names()[:1]
        self.state = {name: array for name, array in self.state.items() if name not in names}
        self.commit(remove=names)

    def compact(self):
        report = Store(self.path).compact(int(self.random.integers(1, 6)), grace_seconds=0)
        self.history[report["generation"]] = dict(self.state)
        for generation in report["dropped_generations"]:
            del self.history[generation]

    def reopen(self):
        self.store = Store(self.path)
        assert bits(self.store.restore()) == bits(self.state)

    def look_back(self):
        assert self.store.generations() == sorted(self.history)
        generation = int(self.random.choice(sorted(self.history)))
        for name, array in self.history[generation].items():
            first, end = sorted(map(int, self.random.integers(len(array) + 1, size=2)))
            got = Store(self.path).restore(generation=generation, names=name, rows=slice(first, end))
            assert bits(got) == bits({name: array[first:end]})


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sequence_matches_the_model(tmp_path, seed):
    run = Run(tmp_path / "store", seed)
    steps = [run.whole, run.remove, run.compact, run.reopen, *[run.look_back, run.dirty, run.update] * 3]
    run.whole()
    for _ in range(50):
        steps[run.random.integers(len(steps))]()
    run.reopen()
    assert run.store.verify()["ok"]


@pytest.mark.parametrize(("rows_each", "deltas_left"), [(3, 8), (400, 7)])
def test_a_long_chain_is_merged_or_folded(tmp_path, stoker, rows_each, deltas_left):
    table, store = noise((20_000, 8)), Store(tmp_path)
    store.persist({"table": table})
    for step in range(40):
        rows = np.random.default_rng(step).choice(len(table), rows_each, replace=False)
        table[rows] = step
        store.persist({"table": table}, dirty={"table": rows})
    assert listed(stoker, tmp_path)["table"]["deltas"] == deltas_left
    assert bits(store.restore()) == bits({"table": table})


def test_a_delta_costs_its_rows_and_little_more(tmp_path):
    table, store = noise((100_000, 16)), Store(tmp_path)
    store.persist({"table": table})
    before, rows = size_of(tmp_path), np.random.default_rng(0).choice(len(table), 1000, replace=False)
    store.persist({"table": table}, dirty={"table": np.tile(rows, 2)})
    assert table[rows].nbytes < size_of(tmp_path) - before < 1.05 * table[rows].nbytes

    before, table[rows] = size_of(tmp_path), 0
    store.persist({"table": table}, dirty={"table": rows})
    assert size_of(tmp_path) - before < 0.1 * table[rows].nbytes


def test_small_tensors_share_files_and_compaction_frees_what_they_left(tmp_path):
    tensors = {f"t{index}": noise(2000, seed=index) for index in range(1000)}
    store = Store(tmp_path)
    store.persist(tensors)
    assert len(list(tmp_path.rglob("*"))) < 15
    assert bits(store.restore()) == bits(tensors)

    store.persist(remove=list(tensors)[1:])
    store.compact(keep=1, grace_seconds=0)
    assert size_of(tmp_path) < 10_000
    assert bits(store.restore()) == bits({"t0": tensors["t0"]})
