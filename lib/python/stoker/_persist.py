"""From the arguments of `Store.persist` to those of the C library."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _ffi, _library, _trees
from ._arrays import Array, as_array, dtype_of, is_packed, is_tensor
from ._errors import NotFoundError, UsageError
from ._snapshot import Snapshot

Rows = NDArray[np.int64]


class Write(NamedTuple):
    mode: int
    array: Array  # its shape is the whole tensor's
    rows: Rows | None = None


_REMOVAL = Write(_library.WRITE_REMOVE, Array(None, "U8", (), 0, 0))


def _row_numbers(given: Any, name: str, length: int | None = None) -> Rows:
    if isinstance(given, slice) and length is not None:
        given = np.arange(*given.indices(length))
    elif is_tensor(given):
        given = given.detach().cpu().numpy()
    elif isinstance(given, Iterable) and not isinstance(given, Sequence) and not hasattr(given, "__array__"):
        given = list(given)
    rows = as_array(given, name)
    if rows.dtype == bool and length is not None:
        if rows.shape != (length,):
            raise UsageError(f"{name}: a mask of shape {rows.shape} does not fit its {length} rows")
        rows = np.flatnonzero(rows)
    if rows.size and rows.dtype.kind not in "iu":
        raise UsageError(f"{name}: row numbers must be integers of at most 64 bits, not {rows.dtype}")
    if rows.size and rows.dtype == np.uint64 and rows.max() >= 2**63:
        raise UsageError(f"{name}: row {rows.max()} is out of range")
    return np.asarray(rows, np.int64, order="C")


def _dirty_write(name: str, value: Any, given: Any, newest: Callable[[], Snapshot | None]) -> Write:
    table = as_array(value, name)
    dtype_of(table, name)
    rows = _row_numbers(given, name, len(table) if table.ndim else 1).ravel()
    snapshot = None if is_packed(table) or not table.ndim else newest()
    stored = snapshot.tensors.get(name) if snapshot else None
    if not stored or not stored.shape or not len(table) or ((rows < 0) | (rows >= len(table))).any():
        return Write(_library.WRITE_DIRTY, Array.of(table, name), rows)

    # Packing the table would copy all of it, perhaps from a GPU.
    rows = np.union1d(rows, np.arange(stored.shape[0], len(table)))
    gathered = Array.of(table.detach()[rows] if is_tensor(table) else table[rows], name)
    return Write(_library.WRITE_UPDATE, gathered._replace(shape=(len(table), *gathered.shape[1:])), rows)


def _update_write(name: str, update: Any) -> Write:
    if not isinstance(update, tuple | list) or len(update) not in (2, 3):
        raise UsageError(f"{name}: an update is (ids, values), or (ids, values, rows) to grow the tensor")
    rows, values = _row_numbers(update[0], name), Array.of(update[1], name)
    if values.shape[: rows.ndim] != rows.shape:
        raise UsageError(f"{name}: ids of shape {rows.shape} do not fit values of shape {values.shape}")
    length = _ffi.whole(update[2], f"{name}: rows", least=1) if len(update) == 3 else 0
    return Write(
        _library.WRITE_UPDATE, values._replace(shape=(length, *values.shape[rows.ndim :])), rows.ravel()
    )


def by_name(given: Any, argument: str) -> dict[str, Any]:
    """Joins the keys of nested dicts by dots, as those of the tensors are."""
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{argument}: must be a dict by tensor name, not a {type(given).__name__}")
    flat: dict[str, Any] = {}
    for key, value in (given or {}).items():
        if isinstance(value, Mapping):
            for name, inner in by_name(value, argument).items():
                _trees.add_array(flat, f"{key}.{name}", inner)
        else:
            _trees.add_array(flat, key, value)
    return flat


class Changes:
    """What one persist writes. `newest` gives the generation that it follows; a delta can do without."""

    def __init__(
        self,
        state: Mapping[str, Any],
        dirty: Mapping[str, Any],
        updates: Mapping[str, Any],
        remove: Sequence[str],
        newest: Callable[[], Snapshot | None],
        keeps_dirty: bool = False,
    ) -> None:
        """With `keeps_dirty`, dirty rows never become updates: among ranks, they are numbered apart."""
        arrays, self.members = _trees.flatten(state)
        for name in dirty.keys() - arrays.keys():
            raise UsageError(f"{name}: has dirty rows, but is not among the tensors given")
        self.writes = {
            name: _dirty_write(name, value, dirty[name], (lambda: None) if keeps_dirty else newest)
            if name in dirty
            else Write(_library.WRITE_WHOLE, Array.of(value, name))
            for name, value in arrays.items()
        }
        for name, update in updates.items():
            if name in arrays or name in state:
                raise UsageError(f"{name}: given both whole and as an update")
            self.writes[name] = _update_write(name, update)

        replaced = [key for key in state if key not in dirty]
        if replaced or remove:
            self._drop_outdated(replaced, remove, newest())

    def _drop_outdated(self, replaced: list[str], removed: Sequence[str], old: Snapshot | None) -> None:
        """A key's new value replaces all of its old one, and nothing of another key's."""
        for key in removed:
            if key in replaced or key in self.writes:
                raise UsageError(f"{key}: given both to write and to remove")
            if not old or (key not in old.trees and key not in old.tensors):
                raise NotFoundError(f"{key}: the store has nothing of this name to remove")
            if key in old.owners:
                raise UsageError(f"{key}: is a part of '{old.owners[key]}'; persist that without it")
        if old is None:
            return

        outdated = {*replaced, *removed}
        for key in replaced:
            if member := self.members.get(_trees.MEMBER_PREFIX + key):
                for name in _trees.tensor_names(member, key):
                    if name in old.tensors and old.owners.get(name, name) not in outdated:
                        raise UsageError(
                            f"{name}: a part of '{key}' would replace another tensor of this name"
                        )
        for key in sorted(outdated):  # in the same order on every rank
            if _trees.MEMBER_PREFIX + key in old.extra:
                self.members.setdefault(_trees.MEMBER_PREFIX + key, None)
            for name in old.leaves.get(key, ()):
                if name in old.tensors:
                    self.writes.setdefault(name, _REMOVAL)
            if key not in self.writes and key in old.tensors and key not in old.owners:
                self.writes[key] = _REMOVAL

    def call(self, function: Callable[..., Any], store: _ffi.Handle, flags: int) -> Any:
        names = _ffi.Texts(self.writes)
        shapes = [write.array.shape for write in self.writes.values()]
        lengths = np.fromiter(itertools.chain.from_iterable(shapes), np.uint64)
        shape_at = lengths.ctypes.data
        records = []
        for name_at, (mode, array, rows) in zip(names.addresses, self.writes.values(), strict=True):
            tensor = (name_at, shape_at, len(array.shape), _library.dtype_code(array.dtype))
            listed = (0, 0) if rows is None else (rows.ctypes.data, len(rows))
            records.append(_library.TENSOR_WRITE.pack(*tensor, array.address, array.nbytes, *listed, mode))
            shape_at += lengths.itemsize * len(array.shape)
        extra = json.dumps(self.members).encode() if self.members else None
        return function(store, b"".join(records), len(records), extra, flags)
