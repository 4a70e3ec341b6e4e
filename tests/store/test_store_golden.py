"""A store of format version 1 opens in every release, and gives the same files."""

import hashlib
import shutil

import numpy as np
import pytest
from storing import DATA, bits

from stoker import Store


def pattern(shape, dtype, salt):
    """Does not depend on a generator, whose stream a release of NumPy may change."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(salt.encode()).digest(size), dtype).reshape(shape).copy()


def states():
    """What each generation holds, and the arguments that commit it. None stands for a compaction."""
    state = {
        "table": pattern((1100, 16), "u4", "table"),
        "wide": np.zeros((0, 70000), "u1"),
        "a/b é": pattern((3, 2), "i2", "small"),
        "scalar": np.array(1.5),
        "empty": np.zeros((0, 3), "f4"),
    }
    yield state, {"tensors": state}
    state["table"][[7, 900, 1099]] = pattern((3, 16), "u4", "raw")
    yield state, {"tensors": {"table": state["table"]}, "dirty": {"table": [900, 7, 1099, 7]}}
    state["table"] = np.concatenate([state["table"], np.full((50, 16), 9, "u4")])
    state["wide"] = np.full((1, 70000), 3, "u1")
    grown = {name: state[name] for name in ("table", "wide")}
    yield state, {"tensors": grown, "dirty": {"table": [], "wide": []}}


def write_golden(path):
    with Store(path) as store:
        store.persist({"dropped": np.arange(3)})
        for number, (_, arguments) in enumerate(states()):
            store.persist(**arguments, replace=number == 0)
        store.compact(keep=3)


def test_every_generation_has_its_values():
    store = Store(DATA / "golden-v1")
    assert store.generations() == [3, 4, 5]
    expected = [bits(state) for state, _ in states()]
    assert [bits(store.restore(generation=number)) for number in (3, 4, 5)] == [*expected[1:], expected[2]]
    assert store.verify()["ok"]


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("model.safetensors", "bcac89c33435145c63a7d312b1a19910"),
        ("model.pt", "28cd227236be8b1c0db3835a13bab1ed"),
        ("table.npy", "75b6f85555e2c5b6feb9a5cd9f2b0519"),
    ],
)
@pytest.mark.parametrize("generation", [4, 5])
def test_views_keep_their_bytes(tmp_path, name, digest, generation):
    Store(DATA / "golden-v1").export(tmp_path, name.split(".")[1], generation=generation)
    assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()[:32] == digest


def test_a_copy_takes_further_generations(tmp_path):
    store = Store(shutil.copytree(DATA / "golden-v1", tmp_path / "copy"))
    state = store.restore(generation=4)
    state["table"][5] = 1
    assert store.persist({"table": state["table"]}, dirty={"table": [5]}) == 6
    store.compact(keep=1, grace_seconds=0)
    assert bits(store.restore()) == bits(state)
