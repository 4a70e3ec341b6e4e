"""stoker export, read back by the formats' own libraries."""

import json
import struct
import zipfile

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import load_file
from storing import bits, listed, noise

from stoker import Store

NAMES = [
    "a/b",
    "..",
    ".",
    "../../up",
    "/abs",
    "a",
    "header",
    "sp ace",
    "é漢😀",
    "%2F",
    'q"\\\n\x1b[2J',
    "長" * 200,
]
BITS = {
    "BOOL": 8,
    "U8": 8,
    "I8": 8,
    "U16": 16,
    "I16": 16,
    "U32": 32,
    "I32": 32,
    "U64": 64,
    "I64": 64,
    "F16": 16,
    "BF16": 16,
    "F32": 32,
    "F64": 64,
    "C64": 64,
    "F4": 4,
    "F6_E2M3": 6,
    "F6_E3M2": 6,
    **dict.fromkeys(["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"], 8),
}


def every_dtype(path):
    """Writes a safetensors file, by hand because no framework has them all."""
    header, data = {}, b""
    for dtype, width in BITS.items():
        for shape in ([3, 4], [8], [0, 4], *[[]] * (width >= 8)):
            raw = noise(
                int(np.prod(shape)) * width // 8, bool if dtype == "BOOL" else "u1", len(data)
            ).tobytes()
            header[f"{dtype}{shape}"] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [len(data), len(data) + len(raw)],
            }
            data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return dict(deserialize(path.read_bytes()))


def test_every_dtype_of_safetensors_survives(stoker, tmp_path):
    given = every_dtype(tmp_path / "in.safetensors")
    for words in (
        ["import", "in.safetensors", "first"],
        ["export", "first", "set", "--format=bigfile"],
        ["import", "set", "second"],
        ["export", "second", "out.safetensors"],
        ["export", "second", "arrays", "--format=npy"],
    ):
        stoker(*words, cwd=tmp_path, check=True)
    assert dict(deserialize((tmp_path / "out.safetensors").read_bytes())) == given
    for name, tensor in given.items():
        assert np.load(tmp_path / f"arrays/{name}.npy").tobytes() == tensor["data"]


@pytest.mark.parametrize("form", ["npy", "safetensors", "bigfile"])
def test_any_name_stays_inside_and_comes_back(stoker, tmp_path, form):
    arrays = {name: np.array([index]) for index, name in enumerate(NAMES)}
    Store(tmp_path / "store").persist(arrays)
    assert list(listed(stoker, tmp_path / "store")) == NAMES
    assert "\x1b" not in stoker("ls", tmp_path / "store").stdout

    stoker("export", tmp_path / "store", tmp_path / "x/y/out", "--format", form, check=True)
    assert [path.name for path in (*(tmp_path / "x").iterdir(), *(tmp_path / "x/y").iterdir())] == [
        "y",
        "out",
    ]
    stoker("import", tmp_path / "x/y/out", tmp_path / "again", check=True)
    back = Store(tmp_path / "again").restore()
    if form == "npy":  # a file's name cannot hold the longest
        back[NAMES[-1]] = back.pop(next(name for name in back if "~" in name))
    assert bits(back) == bits(arrays)


def test_a_generation_with_deltas_in_each_format(stoker, tmp_path):
    state, store = {"table": noise((40_000, 31)), "byte": noise(3, "u1")}, Store(tmp_path / "store")
    store.persist(state)
    state["table"][::97] = 1
    store.persist(state, dirty={"table": np.arange(0, 40_000, 97)})
    store.persist({"table": np.arange(2)})
    for form in ("npy", "safetensors"):
        stoker("export", "store", "out/", "--format", form, "--generation=2", cwd=tmp_path, check=True)
    assert bits(load_file(tmp_path / "out/model.safetensors")) == bits(state)
    assert bits({name: np.load(tmp_path / f"out/{name}.npy", mmap_mode="r") for name in state}) == bits(state)


@pytest.mark.frameworks
@pytest.mark.parametrize("mapped", [False, True])
def test_torch_loads_every_dtype(stoker, tmp_path, mapped):
    import torch

    given = every_dtype(tmp_path / "in.safetensors")
    stoker("import", "in.safetensors", "store", cwd=tmp_path, check=True)
    Store(tmp_path / "store").persist({name: np.array([1 + 2j]) for name in NAMES})
    stoker("export", "store", "out.pt", cwd=tmp_path, check=True)
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mapped)

    assert all(loaded.pop(name).tolist() == [1 + 2j] for name in NAMES)
    assert {name: bytes(t.reshape(-1).view(torch.uint8).tolist()) for name, t in loaded.items()} == {
        name: tensor["data"] for name, tensor in given.items()
    }
    wide = [name for name in given if BITS[given[name]["dtype"]] >= 8]
    for name, tensor in Store(tmp_path / "store").restore(names=wide, framework="torch").items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)


@pytest.mark.frameworks
@pytest.mark.timeout(300)
@pytest.mark.parametrize("name", ["big.npy", "model.safetensors", "model.pt"])
def test_an_export_above_4_gib(stoker, tmp_path, name):
    import torch
    from safetensors import safe_open

    store, row, rows = Store(tmp_path / "store"), noise((1, 1024), "i4"), (1 << 20) + 9
    store.persist({"big": row, "after": np.arange(5, dtype="i4")})
    store.persist(updates={"big": ([rows - 1], row, rows)})
    stoker("export", "store", "out/", "--format", name.split(".")[1], cwd=tmp_path, check=True, timeout=250)

    path = tmp_path / "out" / name
    assert path.stat().st_size > 1 << 32
    if name == "big.npy":
        big, after = np.load(path, mmap_mode="r"), np.load(path.with_name("after.npy"))
    elif name == "model.pt":
        big, after = torch.load(path, weights_only=True, mmap=True).values()
        with zipfile.ZipFile(path) as archive:
            assert archive.getinfo("archive/data/0").file_size == rows * 4096
            assert archive.read("archive/version") == b"3\n"
    else:
        with safe_open(path, "np") as file:
            big, after = file.get_slice("big"), file.get_tensor("after")
    assert [big[at : at + 1].tolist() for at in (0, rows - 1)] == [row.tolist()] * 2
    assert after.tolist() == [0, 1, 2, 3, 4]
