"""Partitioning a PyG graph into a store."""

import ctypes
import json
import numbers
import operator
import os
import warnings
from collections.abc import Iterator, Mapping
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from . import _ffi, _library
from ._arrays import Array, is_array
from ._errors import UsageError
from ._mount import StrPath
from ._store import Store

_partition = _ffi.Function(
    "stoker_python_partition",
    c_void_p,
    *(c_char_p, c_void_p, c_size_t, c_char_p, c_int64, c_int64, c_bool, c_char_p),
    raises=True,
)


class _PartitionArray(ctypes.Structure):
    _fields_ = (
        ("key", c_char_p),
        ("shape", ctypes.POINTER(c_uint64)),
        ("ndim", c_uint32),
        ("dtype", c_int),
        ("data", c_void_p),
        ("origin", c_char_p),
        ("owner", c_char_p * 3),
        ("is_assignment", c_bool),
    )


class _Member(NamedTuple):
    """An array of the graph. Without one, it only makes its type known."""

    owner: tuple[str, ...]
    key: str = ""
    origin: str = ""
    array: Array | None = None
    is_assignment: bool = False

    def describe(self) -> _PartitionArray:
        described = _PartitionArray(owner=(c_char_p * 3)(*map(_ffi.text, self.owner)))
        if self.array:
            described.key, described.origin = _ffi.text(self.key), _ffi.text(self.origin)
            described.ndim = len(self.array.shape)
            described.shape = (c_uint64 * described.ndim)(*self.array.shape)
            described.dtype = _library.dtype_code(self.array.dtype)
            described.data = self.array.address
            described.is_assignment = self.is_assignment
        return described


class PartitionedStore(Store):
    """A store that has just been partitioned. `report` is what `stoker partition --json` prints."""

    report: Mapping[str, Any] = {}


def _array(value: Any, origin: str) -> Array:
    # PyG's EdgeIndex and Index wrap the tensor that has the data.
    return Array.of(value.as_tensor() if hasattr(value, "as_tensor") else value, origin)


def _storable(storage: Any, key: str, value: Any) -> bool:
    if is_array(value):
        return not isinstance(value, np.ndarray) or value.dtype.kind not in "OSU"
    if isinstance(value, list | tuple) and (storage.is_node_attr(key) or storage.is_edge_attr(key)):
        try:
            return np.asarray(value).dtype.kind in "biufc"
        except ValueError:  # rows of several lengths
            return False
    return isinstance(value, numbers.Number)


def _members(data: Any, left_out: list[str]) -> Iterator[_Member]:
    if hasattr(data, "node_items"):
        storages = [((name,), storage) for name, storage in data.node_items()] + data.edge_items()
        for key, value in data.stores[0].items():
            if _storable(data.stores[0], key, value) and np.ndim(value) == 0:
                yield _Member((), key, f"data.{key}", _array(value, f"data.{key}"))
            else:
                left_out.append(f"data.{key}")
    elif hasattr(data, "node_stores"):
        storages = [((), data.node_stores[0])]
    else:
        raise UsageError(f"data: must be a PyG Data or HeteroData, or a path, not {type(data).__name__}")

    for owner, storage in storages:
        if len(owner) == 3 and not len(storage):  # merely looking a type up leaves such a one behind
            continue
        yield _Member(owner)
        prefix = f"data[{', '.join(map(repr, owner))}]" if owner else "data"
        for key, value in storage.items():
            if _storable(storage, key, value):
                yield _Member(owner, key, f"{prefix}.{key}", _array(value, f"{prefix}.{key}"))
            elif value is not None:
                left_out.append(f"{prefix}.{key}")


def _assignments(assignment: Any) -> Iterator[_Member]:
    if isinstance(assignment, Mapping):
        if not assignment:
            raise UsageError("assignment: names no node type")
        for name, parts in assignment.items():
            origin = f"assignment[{name!r}]"
            yield _Member((name,), "an assignment", origin, _array(parts, origin), is_assignment=True)
    elif assignment is not None:
        yield _Member((), "an assignment", "assignment", _array(assignment, "assignment"), is_assignment=True)


def _whole_number(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not 0 <= number < 2**63:
        raise UsageError(f"{name}: must be a whole number, and not negative, but is {value!r}")
    return number


def partition(
    data: Any,
    num_parts: int,
    root: StrPath,
    recursive: bool = False,
    *,
    seed: int | None = None,
    assignment: Any = None,
    memory: int | str | None = None,
) -> PartitionedStore:
    """Divides a graph into parts with METIS, and commits it to the store at `root`.

    A mount shows the store in PyG's layout, and `export(out, format="pyg")` writes the same as files.

    data        a Data or a HeteroData, or the path of anything that `stoker partition` reads
    recursive   bisect again and again, in place of the k-way method
    seed        another seed for METIS; every run is repeatable
    assignment  each node's part, in place of METIS; for a HeteroData, a dict of them by node type
    memory      the most that features from files take at a time: bytes, "512M" or "25%"
    """
    if assignment is not None and (recursive or seed is not None):
        raise UsageError("assignment: replaces METIS, so recursive and seed cannot be given with it")
    path = _ffi.path(data) if isinstance(data, str | os.PathLike) else None
    left_out: list[str] = []
    members = [*(_members(data, left_out) if path is None else ()), *_assignments(assignment)]
    if left_out:
        warnings.warn(
            f"not kept, being no arrays of numbers for nodes or edges: {', '.join(left_out)}", stacklevel=2
        )

    described = (_PartitionArray * len(members))(*(member.describe() for member in members))
    report = _partition(
        path,
        described,
        len(described),
        _ffi.path(root),
        _whole_number(num_parts, "num_parts"),
        -1 if seed is None else _whole_number(seed, "seed"),
        recursive,
        None if memory is None else _ffi.text(str(memory)),
    )
    store = PartitionedStore(root)
    store.report = json.loads(_ffi.take_text(report))
    return store
