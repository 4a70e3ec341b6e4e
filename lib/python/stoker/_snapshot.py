"""One generation of a store: what it holds."""

import ctypes
import functools
import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

from . import _ffi, _library, _trees


class TensorInfo(NamedTuple):
    """`dtype` is a name of safetensors, such as "F32"."""

    dtype: str
    shape: tuple[int, ...]


_TEXT_AT = ctypes.POINTER(ctypes.c_char_p)
_LENGTHS_AT = ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64))


@functools.lru_cache(1024)
def _info(dtype: int, *shape: int) -> TensorInfo:
    return TensorInfo(_library.dtype_name(dtype), shape)


def describe_tensors(address: int, count: int) -> dict[str, TensorInfo]:
    """An array of StokerTensor."""
    if not count:
        return {}
    names, shapes = ctypes.cast(address, _TEXT_AT), ctypes.cast(address, _LENGTHS_AT)
    stride = _library.TENSOR.size // ctypes.sizeof(ctypes.c_void_p)
    records = _library.TENSOR.iter_unpack(ctypes.string_at(address, count * _library.TENSOR.size))
    return {
        names[at].decode(): _info(dtype, *shapes[at + 1][:ndim]) if ndim else _info(dtype)
        for at, (_, _, ndim, dtype) in zip(itertools.count(0, stride), records)
    }


def open_store(path: Path) -> _ffi.Handle:
    """It need not exist yet."""
    return _ffi.Handle(_library.store_open(_ffi.path(path), _library.STORE_CREATE), _library.store_close)


def generation_number(generation: int | None) -> int:
    """As the C library takes it."""
    return 0 if generation is None else _ffi.whole(generation, "generation", least=1)


class Snapshot(_ffi.Handle):
    def __init__(self, store: _ffi.Handle, generation: int | None = None) -> None:
        super().__init__(
            _library.snapshot_open(store, generation_number(generation)), _library.snapshot_close
        )
        self.generation: int = _library.snapshot_generation(self)

    @functools.cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        count = ctypes.c_size_t()
        address = _library.snapshot_tensors(self, ctypes.byref(count))
        return describe_tensors(address, count.value)

    @functools.cached_property
    def extra(self) -> dict[str, Any]:
        return dict(json.loads(_library.snapshot_extra(self)))

    @functools.cached_property
    def trees(self) -> dict[str, Any]:
        """By top-level key. A tensor of a tree's own name was imported later, and replaces it."""
        prefix = _trees.MEMBER_PREFIX
        trees = {key.removeprefix(prefix): tree for key, tree in self.extra.items() if key.startswith(prefix)}
        nested = {name for key, tree in trees.items() for name in _trees.tensor_names(tree, key)}
        return {key: tree for key, tree in trees.items() if key not in self.tensors or key in nested}

    @functools.cached_property
    def leaves(self) -> dict[str, list[str]]:
        """The names of each tree's tensors."""
        return {key: _trees.tensor_names(tree, key) for key, tree in self.trees.items()}

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        """The top-level key of each tensor that is part of a tree."""
        return {name: key for key, names in self.leaves.items() for name in names}
