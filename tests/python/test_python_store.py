"""stoker.Store with NumPy."""

import collections
import errno
import json
import math
import os
import pickle
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import stoker
from helpers import overwrite
from rig import MIB, wait_for

DTYPES = [
    *map(np.dtype, ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]),
    *(np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")),
    *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in ("e4m3fnuz", "e5m2fnuz", "e8m0fnu")),
]


@pytest.fixture
def store(tmp_path):
    return stoker.Store(tmp_path / "store")


@pytest.fixture
def table():
    return np.random.default_rng(0).random((1000, 16), np.float32)


def assert_same(got, wanted):
    if isinstance(wanted, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
    elif isinstance(wanted, dict):
        assert type(got) is type(wanted)
        assert got.keys() == wanted.keys()
        for key in wanted:
            assert_same(got[key], wanted[key])
    elif isinstance(wanted, list | tuple):
        assert type(got) is type(wanted)
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    else:
        assert (type(got), repr(got)) == (type(wanted), repr(wanted))


def files_of(store):
    return {path: path.stat().st_size for path in store.path.rglob("*") if path.is_file()}


def run_python(code, *args):
    environment = {**os.environ, "PYTHONPATH": str(Path(stoker.__file__).parents[1])}
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True)


def test_every_dtype_and_shape_round_trips(store):
    noise = np.random.default_rng(1).bytes(16 * 24)
    state = {
        f"{dtype} {shape}": np.frombuffer(noise, dtype, math.prod(shape)).reshape(shape)
        for dtype in DTYPES
        for shape in ((), (0,), (0, 3), (3, 0), (5,), (2, 3, 4))
    }
    assert store.generations() == []
    assert store.persist(state) == 1
    restored = stoker.Store(store.path).restore()
    assert_same(restored, state)
    assert list(restored) == list(state)
    assert all(array.flags.writeable for array in restored.values())
    assert store.tensors()["bfloat16 (2, 3, 4)"] == ("BF16", (2, 3, 4))


def test_any_layout_is_stored_by_its_values(store, table, tmp_path):
    np.save(tmp_path / "mapped.npy", table)
    layouts = {
        "fortran": np.asfortranarray(table),
        "strided": table[::-3, 1::2],
        "big-endian": table.astype(">f4"),
        "broadcast": np.broadcast_to(table[0], table.shape),
        "mapped": np.load(tmp_path / "mapped.npy", mmap_mode="r"),
        "scalar": np.float32(1.5),
    }
    store.persist(layouts)
    assert_same(store.restore(), {name: np.array(value, "<f4") for name, value in layouts.items()})


def test_names_are_only_text(store, tmp_path):
    names = ["../up", "/etc/x", "a b", ".", "..", "größe/日本語", "a\nb", 'q"\\', "x" * 1000, "python:x"]
    state = {name: np.full(40_000, index) for index, name in enumerate(names)}
    store.persist(state)
    assert_same(store.restore(), state)
    assert os.listdir(tmp_path) == ["store"]


def test_nesting_and_plain_values_round_trip(store, table):
    state = {
        "step": 7,
        "nothing": None,
        "plain": [True, 1.0, -0.0, 0.1, 5e-324, math.inf, math.nan, -(2**63), 3**200, 1j, b"\0\xff", {3}],
        "text": ("", "é", "a\0b", "\udc80", {"tensor": "step"}),
        "state": {0: {"moment": table, "rate": np.float64(0.5)}, (1, "x"): [table[:2], ()], None: {}},
        "kinds": [collections.OrderedDict(b=1, a=2), collections.Counter([30, 80, 80])],
    }
    store.persist(state)
    assert_same(stoker.Store(store.path).restore(), state)
    assert_same(store.restore(names=["state.0.moment", "step"]), {"state.0.moment": table, "step": 7})


def test_a_key_is_replaced_whole_and_others_carry_over(store, table):
    store.persist({"a": {"x": table, "y": table[1:]}, "b": table[2:], "c": 1, "d": table[3:]})
    store.persist({"a": {"y": table[4:]}, "b": [table[5:]], "c": table[6:]})
    assert_same(store.restore(), {"a": {"y": table[4:]}, "b": [table[5:]], "c": table[6:], "d": table[3:]})
    assert set(store.tensors()) == {"a.y", "b.0", "c", "d"}

    store.persist({"a.y": table}, remove=["b", "d"])
    assert_same(store.restore(), {"a": {"y": table}, "c": table[6:]})
    store.persist({"z": 1}, replace=True)
    assert store.restore() == {"z": 1}
    assert store.restore(generation=1)["c"] == 1


def test_dirty_rows_are_all_that_is_written(store, table):
    store.persist({"emb": table, "model": {"emb": table[:10].copy()}})
    wanted = table.copy()
    mask = np.arange(1000) % 400 == 1
    for rows in (
        [7, 3, 7],
        np.array([[999, 0]], np.uint16),
        {5, 6},
        range(20, 30),
        mask,
        slice(-9, None),
        [],
        12,
    ):
        table += 1
        before = sum(files_of(store).values())
        store.persist({"emb": table}, dirty={"emb": rows})
        assert sum(files_of(store).values()) - before < table.nbytes / 8
        chosen = list(rows) if isinstance(rows, set) else rows
        wanted[chosen] = table[chosen]
        assert_same(stoker.Store(store.path).restore()["emb"], wanted)

    inner = store.restore()["model"]["emb"]
    inner[4] = 0
    store.persist({"model": {"emb": inner}}, dirty={"model.emb": [4]})
    inner[5] = 0
    store.persist({"model": {"emb": inner}}, dirty={"model": {"emb": [5]}})
    assert_same(store.restore(), {"emb": wanted, "model": {"emb": inner}})


@pytest.mark.parametrize("order", "CF")
def test_a_table_grows(store, table, order):
    store.persist({"emb": table[:600]})
    table[5] = 0
    store.persist({"emb": np.asarray(table, order=order)}, dirty={"emb": [5]})
    assert_same(store.restore()["emb"], table)
    store.persist(updates={"emb": ([1001, 2, 2], table[:3], 1003)})
    wanted = np.concatenate([table, np.zeros((3, 16), np.float32)])
    wanted[[1001, 2]] = table[[0, 2]]
    assert_same(store.restore()["emb"], wanted)


def test_rows_and_destinations(store, table):
    store.persist({"emb": table, "ids": np.arange(1000), "step": np.int64(3)})
    for rows in slice(990, None), slice(-10, 5000), range(990, 1000), (990, 1000):
        wanted = {"emb": table[990:], "ids": np.arange(990, 1000), "step": np.array(3)}
        assert_same(store.restore(rows=rows), wanted)
    assert store.restore(rows={"emb": (4, 4)})["emb"].shape == (0, 16)

    for out in np.zeros_like(table), np.zeros_like(table, order="F"), np.zeros(table.shape, ">f4"):
        assert store.restore(out={"emb": out})["emb"] is out
        assert np.array_equal(out, table)
    store.restore(names="emb", rows=(10, 12), out=out[:2])
    assert np.array_equal(out[:2], table[10:12])


def test_nothing_is_copied_needlessly(store):
    table = np.ones((4096, 512), np.float32)
    transposed = table.reshape(512, 4096).T
    tracemalloc.start()
    try:
        store.persist({"emb": table})
        store.persist({"emb": table}, dirty={"emb": [1]})
        store.persist({"emb": transposed}, dirty={"emb": [2]})
        store.restore(out={"emb": table})
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()


def looped():
    value = []
    value.append(value)
    return value


REFUSALS = [
    (lambda s, t: s.persist({"emb": t}, dirty={"emb": [1000]}), "emb.*1000"),
    (lambda s, t: s.persist({"emb": t}, dirty={"emb": [-1]}), "emb.*-1"),
    (lambda s, t: s.persist({"emb": np.asfortranarray(t)}, dirty={"emb": [-1]}), "emb.*-1"),
    (lambda s, t: s.persist({"emb": t}, dirty={"emb": np.array([2**63], "u8")}), "emb.*out of range"),
    (lambda s, t: s.persist({"emb": t}, dirty={"emb": [1.5]}), "emb.*integers"),
    (lambda s, t: s.persist({"emb": t}, dirty={"emb": [True, False]}), "emb.*mask"),
    (lambda s, t: s.persist({"emb": t}, dirty={"other": [1]}), "other.*not among"),
    (lambda s, t: s.persist({"emb": t}, dirty=[1]), "dirty.*dict"),
    (lambda s, t: s.persist({"emb": t.astype("f8")}, dirty={"emb": [1]}), "emb.*F64"),
    (lambda s, t: s.persist({"emb": t[:, :8]}, dirty={"emb": [1]}), "emb.*shape"),
    (lambda s, t: s.persist({"emb": t[:500]}, dirty={"emb": [1]}), "emb"),
    (lambda s, t: s.persist(updates={"emb": ([1, 2], t[:3])}), "emb.*do not fit"),
    (lambda s, t: s.persist(updates={"emb": ([1000], t[:1])}), "emb.*1000"),
    (lambda s, t: s.persist({"emb": t}, updates={"emb": ([1], t[:1])}), "emb.*both"),
    (lambda s, t: s.persist({"x": np.array([object()])}), "x.*object"),
    (lambda s, t: s.persist({"x": np.array(["text"])}), "x.*cannot be stored"),
    (lambda s, t: s.persist({"x": np.ma.masked_less(t, 0.5)}), "x.*mask"),
    (lambda s, t: s.persist({"x": {"f": print}}), r"x\.f.*cannot be stored"),
    (lambda s, t: s.persist({"x": looped()}), "x.*limit of 16"),
    (lambda s, t: s.persist({"x": {"y": t}, "x.y": t}), r"x\.y.*two values"),
    (lambda s, t: s.persist({"a": {"b": t}}), r"a\.b.*another tensor"),
    (lambda s, t: s.persist({1: t}), "must be a string"),
    (lambda s, t: s.persist({"a\0b": t}), "NUL"),
    (lambda s, t: s.persist({"\udc80": t}), "UTF-8"),
    (lambda s, t: s.persist(t), "dict"),
    (lambda s, t: s.persist({"emb": t}, writers=2), "needs comm"),
    (lambda s, t: s.restore(out={"emb": t[1:]}), r"emb.*\(999, 16\).*\(1000, 16\)"),
    (lambda s, t: s.restore(out={"emb": t.view("i4")}), "emb.*int32.*float32"),
    (lambda s, t: s.restore(out={"emb": np.broadcast_to(t, t.shape)}), "emb.*read-only"),
    (lambda s, t: s.restore(out={"emb": [0]}), "emb.*destination"),
    (lambda s, t: s.restore(rows=(0, 1001)), "emb.*out of range"),
    (lambda s, t: s.restore(rows=slice(0, 10, 2)), "emb.*step"),
    (lambda s, t: s.restore(generation=0), "generation.*at least 1"),
    (lambda s, t: s.restore(framework="jax"), "framework"),
]


def test_bad_arguments_are_refused_by_name_and_change_nothing(store, table):
    store.persist({"emb": table, "a.b": table[:5]})
    files, original = files_of(store), table.copy()
    for call, message in REFUSALS:
        with pytest.raises(stoker.UsageError, match=message):
            call(store, table)
    assert files_of(store) == files
    assert_same(table, original)
    assert store.persist({"emb": table}, dirty={"emb": [0]}) == 2


def test_what_is_missing_is_named(store, table):
    with pytest.raises(FileNotFoundError, match="store"):
        store.restore()
    assert not store.path.exists()
    store.persist({"emb": table})
    with pytest.raises(stoker.NotFoundError, match="9"):
        store.restore(generation=9)
    for call in lambda: store.restore(names=["gone"]), lambda: store.persist(remove="gone"):
        with pytest.raises(KeyError, match="gone"):
            call()


def test_a_delta_needs_the_newest_generation_as_its_base(store, table):
    store.persist({"emb": table})
    other = pickle.loads(pickle.dumps(store))
    update = {"emb": ([0], table[1:2])}
    with pytest.raises(stoker.ConflictError):
        other.persist(updates=update)
    assert other.restore(names=[]) == {}
    assert other.persist(updates=update) == 2
    with pytest.raises(stoker.ConflictError):
        store.persist(updates=update)
    store.restore(generation=1)
    with pytest.raises(stoker.ConflictError):
        store.persist(updates=update)
    assert store.generations() == [1, 2]


def test_damage_raises_and_verify_finds_it(store):
    store.persist({"emb": np.arange(500_000)})
    overwrite(max(files_of(store), key=files_of(store).get), b"damage", 100)
    with pytest.raises(stoker.DamagedError, match="emb"):
        store.restore()
    report = store.verify()
    assert not report["ok"]
    assert report["problems"][0]["tensor"] == "emb"


def test_upkeep(store, table, tmp_path):
    store.persist({"emb": table})
    table[1] = 0
    store.persist({"emb": table}, dirty={"emb": [1]})
    assert store.compact(keep=1, grace_seconds=0)["generation"] == 3
    assert store.generations() == [3]
    store.export(tmp_path / "plain", "npy")
    assert_same(np.load(tmp_path / "plain/emb.npy"), table)
    copy = stoker.Store(tmp_path / "copy")
    assert copy.import_files(tmp_path / "plain/emb.npy") == 1
    assert_same(copy.restore(), {"emb": table})
    copy.persist({"emb": "a plain value"})
    copy.import_files(tmp_path / "plain/emb.npy")
    assert_same(copy.restore(), {"emb": table})
    copy.persist(remove="emb")
    assert copy.restore() == {}


def test_a_background_persist_has_its_own_copy(share, table):
    store = stoker.Store(share.path / "store")
    store.persist({"emb": table})
    wanted = table.copy()
    share.set(hang="changes")
    try:
        pending = store.persist({"emb": table}, dirty={"emb": [3]}, background=True)
        table[:] = 0
        assert not pending.done()
    finally:
        share.heal()
    assert pending.result() == 2
    assert_same(store.restore()["emb"], wanted)


def test_a_failed_background_persist_is_heard_of(share, table, caplog):
    with pytest.raises(stoker.StorageError, match="space"), stoker.Store(share.path / "store") as store:
        store.persist({"emb": table})
        share.set(write_errno=errno.ENOSPC)
        pending = store.persist({"emb": table}, dirty={"emb": [3]}, background=True)
    assert isinstance(pending.exception(), OSError)
    assert "background persist failed" in caplog.text
    share.heal()
    with pytest.raises(stoker.ConflictError):
        store.persist({"emb": table}, dirty={"emb": [4]})
    assert store.persist({"emb": table}) == 2


def test_other_threads_run_during_a_call(share, table):
    store = stoker.Store(share.path / "store")
    share.set(hang="changes")
    thread = threading.Thread(target=store.persist, args=[{"emb": table}])
    thread.start()
    try:
        wait_for(lambda: share.counters().held_calls, "the persist to reach the share")
    finally:
        share.heal()
        thread.join()
    assert store.generations() == [1]


def test_a_program_finishes_its_background_persist_and_needs_no_torch(share):
    code = """
import json, sys, stoker
light = "numpy" not in sys.modules
import numpy
stoker.Store(sys.argv[1]).persist({"emb": numpy.arange(10**6)}, background=True)
print(json.dumps([light, "torch" in sys.modules]))
"""
    assert json.loads(run_python(code, share.path / "store").stdout) == [True, False]
    assert_same(stoker.Store(share.disk / "store").restore(), {"emb": np.arange(10**6)})


def test_a_child_forked_during_a_background_persist_can_restore(share):
    code = """
import os, sys, numpy, stoker
store = stoker.Store(sys.argv[1])
store.persist({"kept": numpy.arange(5)})
store.persist({"large": numpy.arange(4 * 10**6)}, background=True)
if os.fork() == 0:
    print(store.restore(names="kept")["kept"].sum())
else:
    os.wait()
"""
    assert run_python(code, share.path / "store").stdout == "10\n"


def test_tied_destinations_are_refused_values_that_differ(tmp_path, table):
    store = stoker.Store(tmp_path / "store")
    store.persist({"emb": table, "head": table})
    tied = np.zeros_like(table)
    store.restore(out={"emb": tied, "head": tied})
    assert_same(tied, table)
    store.persist(updates={"emb": ([1], table[:1] + 1)})
    with pytest.raises(stoker.UsageError, match="head"):
        store.restore(out={"emb": tied, "head": tied})


def test_a_failed_background_delta_is_not_hidden_by_the_next_persist(share, table):
    store = stoker.Store(share.path / "store")
    store.persist({"emb": table})
    share.set(write_errno=errno.ENOSPC)
    assert store.persist({"emb": table}, dirty={"emb": [3]}, background=True).exception()
    share.heal()
    with pytest.raises(stoker.StorageError, match="space"):
        store.persist({"step": 1}, background=True)


def test_a_background_delta_follows_the_handles_own_compaction(tmp_path, table):
    store = stoker.Store(tmp_path / "store")
    store.persist({"emb": table})
    store.persist({"emb": table}, dirty={"emb": [1]})
    store.compact(keep=1, grace_seconds=0)
    table[2] += 1
    store.persist({"emb": table}, dirty={"emb": [2]}, background=True).result()
    assert_same(store.restore()["emb"], table)
