"""One generation of a store: what it holds."""

import ctypes
import functools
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


def describe_tensors(address: int, count: int) -> dict[str, TensorInfo]:
    """An array of StokerTensor."""
    if not count:
        return {}
    names, shapes = ctypes.cast(address, _TEXT_AT), ctypes.cast(address, _LENGTHS_AT)
    stride = _library.TENSOR.size // ctypes.sizeof(ctypes.c_void_p)
    records = _library.TENSOR.iter_unpack(ctypes.string_at(address, count * _library.TENSOR.size))
    return {
        names[index * stride].decode(): TensorInfo(
            _library.dtype_name(dtype), tuple(shapes[index * stride + 1][:ndim]) if ndim else ()
        )
        for index, (_, _, ndim, dtype) in enumerate(records)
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
        """By top-level key."""
        prefix = _trees.MEMBER_PREFIX
        return {key.removeprefix(prefix): tree for key, tree in self.extra.items() if key.startswith(prefix)}

    @functools.cached_property
    def leaves(self) -> dict[str, list[str]]:
        """The names of each tree's tensors."""
        return {key: _trees.tensor_names(tree, key) for key, tree in self.trees.items()}

    @functools.cached_property
    def owners(self) -> dict[str, str]:
        """The top-level key of each tensor that is part of a tree."""
        return {name: key for key, names in self.leaves.items() for name in names}
