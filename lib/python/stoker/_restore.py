"""From the arguments of `Store.restore` to those of the C library, and from its tensors back to the state."""

import ctypes
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _ffi, _library, _trees
from ._arrays import Array, allocate, dtype_of, framework_name, is_packed, is_tensor, stored_shape
from ._errors import NotFoundError, UsageError
from ._snapshot import Snapshot, TensorInfo

RowRange = slice | range | tuple[int, int]


def _bounds(rows: RowRange, length: int, name: str) -> tuple[int, int]:
    if isinstance(rows, slice) and rows.step in (None, 1):
        start, stop, _ = rows.indices(length)
        return start, max(start, stop)
    if isinstance(rows, range) and rows.step == 1:
        rows = (rows.start, rows.stop)
    if not isinstance(rows, tuple) or len(rows) != 2:
        raise UsageError(f"{name}: rows must be a slice or a range with no step, or a tuple (start, stop)")
    start, stop = (_ffi.whole(bound, f"{name}: rows") for bound in rows)
    if not start <= stop <= length:
        raise UsageError(f"{name}: rows {start} to {stop} are out of range; it has {length}")
    return start, stop


def _memory_for(value: Any, name: str, wanted: TensorInfo) -> tuple[Any, int]:
    """The destination and its address; or, where the C library cannot fill it, an array to copy from."""
    if not is_tensor(value) and not isinstance(value, np.ndarray):
        raise UsageError(f"{name}: a destination must be an array or a tensor, not a {type(value).__name__}")
    given = TensorInfo(dtype := dtype_of(value, name), stored_shape(value, dtype))
    if given != wanted:
        raise UsageError(
            f"{name}: the destination is {framework_name(given.dtype)} of shape {given.shape}, "
            f"but must be {framework_name(wanted.dtype)} of shape {wanted.shape}"
        )
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        raise UsageError(f"{name}: the destination is read-only")
    if is_packed(value):
        return value, Array.of(value, name).address
    return allocate(*wanted, "torch" if is_tensor(value) else "numpy")


def _copy(source: Any, destination: Any) -> None:
    if is_tensor(destination):
        with sys.modules["torch"].no_grad():
            destination.copy_(source)
    else:
        destination[...] = source


class Selection:
    """Top-level keys of one generation, or tensors inside them, and the tensors that they need."""

    def __init__(self, snapshot: Snapshot, names: Sequence[str] | None, path: object) -> None:
        self._snapshot, self._path, self._is_all = snapshot, path, names is None
        if names is None:
            owners = snapshot.owners
            self._keys = [
                *dict.fromkeys([*(owners.get(name, name) for name in snapshot.tensors), *snapshot.trees])
            ]
            self.tensors = snapshot.tensors
            for name in owners:
                self._find(name)
        else:
            self._keys = list(dict.fromkeys(names))
            leaves = snapshot.leaves
            self.tensors = {name: self._find(name) for key in self._keys for name in leaves.get(key, (key,))}

    def _find(self, name: str) -> TensorInfo:
        if (info := self._snapshot.tensors.get(name)) is None:
            raise NotFoundError(
                f"{self._path}: generation {self._snapshot.generation} has no tensor {name!r}"
            )
        return info

    def _destinations(self, out: Any) -> dict[str, Any]:
        if out is None:
            return {}
        if not isinstance(out, Mapping):
            if len(self.tensors) != 1:
                raise UsageError("out: must be a dict by name, unless one tensor is restored")
            return dict.fromkeys(self.tensors, out)
        destinations, _ = _trees.flatten(out)
        for key, value in out.items():
            if key in self.tensors:
                destinations[key] = value
        self._check_chosen(destinations, "out")
        return destinations

    def _check_chosen(self, given: Mapping[str, Any], argument: str) -> None:
        for name in given.keys() - self.tensors.keys():
            self._find(name)
            raise UsageError(f"{name}: is in {argument}, but not in names")

    def read(
        self,
        store: _ffi.Handle,
        rows: RowRange | Mapping[str, RowRange] | None,
        out: Any,
        framework: str,
        restore: Callable[..., Any] = _library.store_restore,
    ) -> dict[str, Any]:
        """The tensors by name. The generation becomes the base of `store`."""
        destinations = self._destinations(out)
        if isinstance(rows, Mapping):
            self._check_chosen(rows, "rows")
        names = _ffi.Texts(self.tensors)
        arrays = {}
        reads: dict[object, bytes] = {}  # by memory, which tied destinations share
        twins = []  # a second name for one destination is read beside it, to compare
        for name_at, (name, (dtype, whole)) in zip(names.addresses, self.tensors.items(), strict=True):
            has_rows = len(whole) > (dtype == "F4")  # a row of half a byte is none
            start, stop, shape = 0, whole[0] if has_rows else 1, whole
            if (
                rows is not None
                and has_rows
                and (chosen := rows.get(name) if isinstance(rows, Mapping) else rows) is not None
            ):
                start, stop = _bounds(chosen, stop, name)
                shape = (stop - start, *shape[1:])
            if name in destinations:
                array, address = _memory_for(destinations[name], name, TensorInfo(dtype, shape))
            else:
                array, address = allocate(dtype, shape, framework)
            arrays[name], size = array, array.nbytes
            if size and (address, size) in reads:
                shared = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
                own, address = allocate("U8", (size,), "numpy")
                twins.append((name, shared, own))
            reads[(address, size) if size else name] = _library.TENSOR_READ.pack(
                name_at, start, stop - start, address, size
            )

        restore(store, self._snapshot, b"".join(reads.values()), len(reads))
        for name, shared, own in twins:
            if not np.array_equal(shared, own):
                raise UsageError(f"{name}: shares its destination with a tensor whose stored values differ")
        for name, value in destinations.items():
            if arrays[name] is not value:
                _copy(arrays[name], value)
        return arrays | destinations

    def assemble(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        trees = self._snapshot.trees
        state = {
            key: _trees.decode(trees[key], key, arrays) if key in trees else arrays[key] for key in self._keys
        }
        if self._is_all and (member := self._snapshot.extra.get(_trees.METADATA_MEMBER)):
            state = OrderedDict(state)
            vars(state)["_metadata"] = _trees.decode(member, "_metadata", {})
        return state
