"""stoker import."""

import io
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save, save_file
from storing import bits, files_of, noise

from stoker import Store

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]
# Fortran order with long and short columns and rows, in one file and in several.
SHAPES = [(), (0, 3), (5,), (3, 4, 5, 2), (2, 300_001), (300_001, 2), (1500, 701), (1, 700, 3, 301)]


def imported(stoker, tmp_path, *inputs):
    stoker("import", *inputs, tmp_path / "store", check=True)
    return bits(Store(tmp_path / "store").restore())


def npy_bytes(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


def npy_with_header(text, data=b"", version=1):
    return (
        b"\x93NUMPY"
        + bytes([version, 0])
        + struct.pack("<H" if version == 1 else "<I", len(text))
        + text
        + data
    )


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def safetensors_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("save_all", [np.savez, np.savez_compressed])
def test_every_dtype_in_either_byte_order(stoker, tmp_path, save_all):
    arrays = {order + dtype: noise((7, 3), dtype) for dtype in DTYPES for order in "<>"}
    stored = {
        name: np.asfortranarray(array.byteswap().view(name)) if name[0] == ">" else array
        for name, array in arrays.items()
    }
    save_all(tmp_path / "all.npz", **stored)
    assert imported(stoker, tmp_path, tmp_path / "all.npz") == bits(arrays)


def test_fortran_order_of_any_shape(stoker, tmp_path):
    arrays = {f"a{index}": noise(shape, "u8", index) for index, shape in enumerate(SHAPES)}
    for name, array in arrays.items():
        np.save(tmp_path / name, np.array(array, order="F"))
    assert imported(stoker, tmp_path, *tmp_path.glob("*.npy")) == bits(arrays)


def test_a_large_compressed_array_leaves_no_temporary_file(stoker, scratch, tmp_path):
    arrays = {"ramp": np.arange(1_500_000).reshape(-1, 3), "after": np.arange(50_000)}
    np.savez_compressed(tmp_path / "big.npz", **arrays)
    assert imported(stoker, tmp_path, tmp_path / "big.npz") == bits(arrays)
    assert not list((scratch / "tmp").iterdir())


def test_files_as_other_writers_leave_them(stoker, tmp_path):
    array = np.arange(6, dtype="i2").reshape(2, 3)
    header = b'{"shape":(2L,3L),\r\n u"descr":"=i2","fortran_order":False}'
    (tmp_path / "old one.NPY").write_bytes(npy_with_header(header, array.tobytes() + b"more", version=2))
    (tmp_path / "50%.npy").write_bytes(npy_bytes(array))
    (tmp_path / "mac.zip").write_bytes(
        zipped({"d/": "", "d/x.npy": npy_bytes(array), "__MACOSX/d/._x.npy": "?"})
    )
    (tmp_path / "blob").write_bytes(save({"s": array}))
    names = ["old one", "50%", "d/x", "s"]
    assert imported(stoker, tmp_path, *tmp_path.iterdir()) == bits(dict.fromkeys(names, array))


@pytest.mark.parametrize("given", ["model/model.safetensors.index.json", "model"])
def test_sharded_safetensors(stoker, tmp_path, given):
    arrays = {"a": noise((4, 2)), "b": noise(3, "i8"), "c": noise((), "f2")}
    (model := tmp_path / "model").mkdir()
    save_file({"a": arrays["a"], "c": arrays["c"]}, model / "1.safetensors", {"note": "kept"})
    save_file({"b": arrays["b"], "a": noise(1)}, model / "2.safetensors")
    index = {"metadata": {}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}
    (model / "model.safetensors.index.json").write_text("\ufeff" + json.dumps(index, indent=2))
    assert imported(stoker, tmp_path, tmp_path / given) == bits(arrays)
    stoker("export", tmp_path / "store", tmp_path / "out.safetensors", check=True)
    assert b'"__metadata__":{"format":"pt","note":"kept"}' in (tmp_path / "out.safetensors").read_bytes()


def test_more_inputs_than_open_files(stoker, tmp_path):
    arrays = {f"a{index}": np.array([index]) for index in range(300)}
    (tmp_path / "in").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "in" / name, array)
    limit = ["prlimit", "--nofile=200"]
    stoker("import", tmp_path / "in", tmp_path / "a", prefix=limit, check=True)
    stoker("export", tmp_path / "a", tmp_path / "set", "--format=bigfile", prefix=limit, check=True)
    stoker("import", tmp_path / "set", tmp_path / "b", prefix=limit, check=True)
    assert bits(Store(tmp_path / "b").restore()) == bits(arrays)


def test_an_import_adds_to_a_store_and_a_store_is_an_input(stoker, tmp_path):
    Store(tmp_path / "other").persist({"b": np.arange(2), "step": 7})
    Store(tmp_path / "store").persist({"a": np.arange(3)})
    result = stoker("import", tmp_path / "other", tmp_path / "store", "--json", check=True)
    assert json.loads(result.stdout)["generation"] == 2
    state = Store(tmp_path / "store").restore()
    assert (list(state["a"]), list(state["b"]), state["step"]) == ([0, 1, 2], [0, 1], 7)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


GOOD = npy_bytes(noise(100_000, "u1"))
ONE = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
FLIPPED = bytearray(zipped({"a.npy": GOOD}))
FLIPPED[90_000] ^= 1

BAD = {
    "two arrays": (GOOD + GOOD, "holds several arrays"),
    "empty": (b"", "empty"),
    "text": (b"1,2,3\n4,5,6\n", "is no .npy"),
    "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut npy": (GOOD[:-1], "truncated"),
    "cut npy header": (GOOD[:40], "truncated"),
    "cut npz": (zipped({"a.npy": GOOD})[:-30], "truncated"),
    "cut member": (zipped({"a.npy": GOOD[:-1]}, zipfile.ZIP_DEFLATED), "truncated"),
    "cut safetensors": (safetensors_of({"a": ONE}, b"abc"), "truncated"),
    "flipped npz": (bytes(FLIPPED), "CRC"),
    "bzip2": (zipped({"a.npy": GOOD}, zipfile.ZIP_BZIP2), "deflate"),
    "objects": (npy_bytes(np.array([Trap()]), allow_pickle=True), "object array"),
    "pickle": (pickle.dumps(Trap()), "pickle"),
    "torch": (zipped({"archive/data.pkl": pickle.dumps(Trap())}), "pickle"),
    "code": (npy_with_header(b"__import__('os').mkdir('unpickled')"), "malformed"),
    "records": (npy_bytes(np.zeros(2, "i4,f4")), "structured"),
    "strings": (npy_bytes(np.array(["a"])), "'<U1' cannot be stored"),
    "npy version": (npy_with_header(b"{}", version=9), "version 9"),
    "long npy header": (b"\x93NUMPY\2\0\xff\xff\xff\xff{", "limit is 16 KiB"),
    "huge shape": (
        npy_with_header(b"{'descr':'<f8','fortran_order':False,'shape':(4294967296,4294967296)}"),
        "2^56",
    ),
    "many dimensions": (npy_bytes(np.zeros((1,) * 33)), "32 dimensions"),
    "long header": (struct.pack("<Q", 1 << 40) + b"{}", "limit is 100000000"),
    "deep header": (safetensors_of(b'{"a":' + b"[" * 100_000), "nests more than"),
    "wrong offsets": (safetensors_of({"a": {**ONE, "shape": [5]}}, b"abcde"), "do not match"),
    "overlap": (safetensors_of({"a": ONE, "b": ONE}, b"abcd"), "overlap"),
    "unknown dtype": (safetensors_of({"a": {**ONE, "dtype": "Q8"}}, b"abcd"), "unknown dtype 'Q8'"),
    "twice": (safetensors_of({"good": ONE}, b"abcd"), "'good' is also in"),
    "lost shard": (b'{"weight_map": {"a": "gone.safetensors"}}', "gone.safetensors: cannot open"),
    "shard outside": (b'{"weight_map": {"a": "../a.safetensors"}}', "not in the index's directory"),
    "config": (b'{"model_type": "bert"}', "no weight_map"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_input_is_refused_by_name_and_changes_nothing(stoker, tmp_path, kind):
    content, message = BAD[kind]
    (tmp_path / "good.npy").write_bytes(GOOD)
    (tmp_path / "bad").write_bytes(content)
    Store(tmp_path / "store").persist({"a": np.arange(3)})
    before = files_of(tmp_path)
    result = stoker("import", "good.npy", "bad", "store", cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr
    assert files_of(tmp_path) == before
    assert not (tmp_path / "unpickled").exists()


def test_a_pipe_is_refused_and_makes_no_store(stoker, tmp_path):
    os.mkfifo(tmp_path / "pipe.npy")
    assert "no regular file" in stoker("import", tmp_path / "pipe.npy", tmp_path / "store").stderr
    assert not (tmp_path / "store").exists()
