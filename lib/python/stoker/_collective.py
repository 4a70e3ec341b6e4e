"""Persist and restore by all ranks of an mpi4py communicator, through libstoker-mpi."""

import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, TypeVar

from . import _ffi, _library
from ._errors import Error, NotFoundError, UsageError
from ._persist import Changes
from ._restore import RowRange, Selection
from ._snapshot import Snapshot, generation_number

T = TypeVar("T")

DEFAULT_WRITERS = 8
AGGREGATE = 1 << 20

_function = functools.partial(_ffi.Function, library="stoker-mpi", raises=True)
_new = _function("stoker_mpi_new_fortran", c_void_p, c_int, c_uint, c_uint64)
_agree_on = _function("stoker_mpi_agree_fortran", c_bool, c_int, c_int, c_char_p)
_free = _function("stoker_mpi_free", None, c_void_p, raises=False)
_persist = _function("stoker_mpi_persist", c_uint64, c_void_p, c_void_p, c_char_p, c_size_t, c_char_p, c_uint)
_snapshot_open = _function("stoker_mpi_snapshot_open", c_void_p, c_void_p, c_void_p, c_uint64)
_restore = _function("stoker_mpi_restore", c_bool, c_void_p, c_void_p, c_void_p, c_char_p, c_size_t)


def _agree(comm: Any, failure: Exception | None) -> None:
    """Raises the failure of the lowest rank that has one, on all ranks."""
    message = None if failure is None else str(failure).replace("\0", "").encode(errors="backslashreplace")
    try:
        _agree_on(comm.py2f(), _ffi.code_of(failure), message)
    except Error as first:
        raise first from failure


def _together(comm: Any, prepare: Callable[[Callable[..., Any]], T], collective: Callable[..., Any]) -> T:
    """Runs `prepare`, which calls its argument once. `collective` is called only if all ranks get so far."""
    has_called = False

    def call(*arguments: Any) -> Any:
        nonlocal has_called
        has_called = True
        _agree(comm, None)
        return collective(*arguments)

    try:
        return prepare(call)
    except Exception as failure:
        if not has_called:
            _agree(comm, failure)
        raise


def _team(comm: Any, turns: int | None, argument: str) -> _ffi.Handle:
    if not hasattr(comm, "py2f") or not comm or not hasattr(comm, "Is_inter") or comm.Is_inter():
        raise UsageError(f"comm: must be an intracommunicator of mpi4py, not {comm!r}")

    def prepare(call: Callable[..., int]) -> int:
        count = DEFAULT_WRITERS if turns is None else _ffi.whole(turns, argument, least=1)
        return call(comm.py2f(), min(count, comm.size), AGGREGATE)

    return _ffi.Handle(_together(comm, prepare, _new), _free)


class _SharedSnapshot(Snapshot):
    """The same generation on all ranks."""

    def __init__(self, comm: Any, team: _ffi.Handle, store: _ffi.Handle, generation: int | None) -> None:
        address = _together(
            comm, lambda call: call(team, store, generation_number(generation)), _snapshot_open
        )
        _ffi.Handle.__init__(self, address, _library.snapshot_close)
        self.generation = _library.snapshot_generation(self)


def persist(
    store: _ffi.Handle,
    changes: Callable[[Snapshot | None], Changes],
    flags: int,
    comm: Any,
    writers: int | None,
) -> int:
    """`changes` makes this rank's, given the newest generation."""
    with _team(comm, writers, "writers") as team:
        try:
            newest = _SharedSnapshot(comm, team, store, None)
        except NotFoundError:
            newest = None
        collective = functools.partial(_persist, team)
        return int(_together(comm, lambda call: changes(newest).call(call, store, flags), collective))


def _own_rows(selection: Selection, comm: Any) -> dict[str, RowRange]:
    return {
        name: (info.shape[0] * comm.rank // comm.size, info.shape[0] * (comm.rank + 1) // comm.size)
        for name, info in selection.tensors.items()
        if info.shape
    }


def restore(
    store: _ffi.Handle,
    path: object,
    generation: int | None,
    names: Sequence[str] | None,
    rows: RowRange | Mapping[str, RowRange] | None,
    out: Any,
    framework: str,
    comm: Any,
    readers: int | None,
) -> dict[str, Any]:
    """A rank gets its even share of each tensor for which it gives no `rows`."""
    with _team(comm, readers, "readers") as team:
        snapshot = _SharedSnapshot(comm, team, store, generation)

        def read(call: Callable[..., Any]) -> dict[str, Any]:
            selection = Selection(snapshot, names, path)
            chosen = rows
            if rows is None or isinstance(rows, Mapping):
                chosen = {**_own_rows(selection, comm), **(rows or {})}
            return selection.assemble(selection.read(store, chosen, out, framework, call))

        return _together(comm, read, functools.partial(_restore, team))
