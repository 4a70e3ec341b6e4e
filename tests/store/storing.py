"""What the tests of stores share."""

import json
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"


def noise(shape, dtype=np.float32, seed=0):
    """Any bits at all, which no compression shrinks."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).integers(0, 256, int(np.prod(shape)) * dtype.itemsize, dtype=np.uint8)
    return (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(shape)


def bits(arrays):
    """Compares equal only for the same dtypes, shapes and bytes."""
    return {name: (str(array.dtype), array.shape, array.tobytes()) for name, array in arrays.items()}


def files_of(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def size_of(root):
    return sum(path.stat().st_size for path in root.rglob("*") if path.is_file())


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def listed(stoker, path, *flags):
    """What `stoker ls` tells of each tensor."""
    return {one["name"]: one for one in json.loads(stoker("ls", path, "--json", *flags).stdout)["tensors"]}
