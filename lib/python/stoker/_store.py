"""The tensor store."""

import ctypes
import functools
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Literal, overload

from . import _ffi, _library
from ._arrays import Framework, native_dtype
from ._batches import Batches, Request, Split
from ._errors import Error, NotFoundError, UsageError
from ._mount import StrPath
from ._persist import Changes, by_name
from ._restore import RowRange, Selection
from ._snapshot import Snapshot, TensorInfo, generation_number, open_store

_log = logging.getLogger("stoker")


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _report_outcome(pending: _ffi.Handle, store: _ffi.Handle, outcome: "Future[int]") -> None:
    """Refers to `store` so that closing it, which waits, never falls to a thread that has other work."""
    try:
        with pending:
            generation = _library.pending_result(pending)
    except Error as error:
        _log.error("a background persist failed: %s", error)
        outcome.set_exception(error)
    else:
        outcome.set_result(generation)


class Store:
    """A directory of tensors, in numbered generations. The first persist makes it.

    Any thread may use a Store. A pickled one is its path.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(os.fsdecode(path)).absolute()
        self._open()

    def _open(self) -> None:
        self._opened = open_store(self.path)
        self._opener = os.getpid()
        self._pending: Future[int] | None = None

    @property
    def _handle(self) -> _ffi.Handle:
        # A forked child would wait for ever for its parent's background persist.
        if self._pending and self._opener != os.getpid():
            self._open()
        return self._opened

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"stoker.Store({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def wait(self) -> None:
        """Waits for the last background persist, and raises its error, once. The end of `with` does this."""
        if (pending := self._pending) and self._opener == os.getpid():
            wait([pending])
            self._pending = None
            pending.result()

    def _newest(self) -> Snapshot | None:
        try:
            return Snapshot(self._handle)
        except NotFoundError:
            return None

    @overload
    def persist(
        self,
        tensors: Mapping[str, Any] | None = None,
        *,
        dirty: Mapping[str, Any] | None = None,
        updates: Mapping[str, tuple[Any, ...]] | None = None,
        remove: str | Iterable[str] = (),
        replace: bool = False,
        background: Literal[False] = False,
        comm: Any = None,
        writers: int | None = None,
    ) -> int: ...

    @overload
    def persist(
        self,
        tensors: Mapping[str, Any] | None = None,
        *,
        dirty: Mapping[str, Any] | None = None,
        updates: Mapping[str, tuple[Any, ...]] | None = None,
        remove: str | Iterable[str] = (),
        replace: bool = False,
        background: Literal[True],
    ) -> "Future[int]": ...

    def persist(
        self,
        tensors: Mapping[str, Any] | None = None,
        *,
        dirty: Mapping[str, Any] | None = None,
        updates: Mapping[str, tuple[Any, ...]] | None = None,
        remove: str | Iterable[str] = (),
        replace: bool = False,
        background: bool = False,
        comm: Any = None,
        writers: int | None = None,
    ) -> "int | Future[int]":
        """Commits one generation, atomically and durably, and returns its number.

        tensors     arrays, tensors, plain values, and dicts and lists of them; what is not named carries over
        dirty       by name, the rows that have changed, or a mask of them; only those are written
        updates     by name, (ids, values): the same without the whole table. A third member grows it
        remove      names to leave out from now on
        replace     nothing carries over
        background  returns a Future as soon as the rows are copied
        comm        an mpi4py communicator, whose ranks' rows are joined in rank order
        writers     how many ranks write at once
        """

        def changes(newest: Callable[[], Snapshot | None]) -> Changes:
            return Changes(
                {} if tensors is None else tensors,
                by_name(dirty, "dirty"),
                by_name(updates, "updates"),
                _listed(remove),
                (lambda: None) if replace else newest,
                keeps_dirty=comm is not None,
            )

        flags = _library.PERSIST_REPLACE if replace else 0
        if comm is not None:
            from . import _collective

            if background:
                raise UsageError("background: cannot be used with comm")
            return _collective.persist(self._handle, lambda last: changes(lambda: last), flags, comm, writers)
        if writers is not None:
            raise UsageError("writers: needs comm")
        self.wait()  # or this commit would give later deltas a base that lacks the rows of a failed one
        own = changes(functools.cache(self._newest))
        if background:
            return self._follow(own.call(_library.store_persist_start, self._handle, flags))
        return int(own.call(_library.store_persist, self._handle, flags))

    def _follow(self, address: int) -> "Future[int]":
        pending = _ffi.Handle(address, _library.pending_free)
        outcome: Future[int] = Future()
        outcome.set_running_or_notify_cancel()
        self._pending, self._opener = outcome, os.getpid()
        # The interpreter waits for this thread before it exits.
        threading.Thread(target=_report_outcome, args=(pending, self._opened, outcome), daemon=False).start()
        return outcome

    def restore(
        self,
        *,
        generation: int | None = None,
        names: str | Iterable[str] | None = None,
        rows: RowRange | Mapping[str, RowRange] | None = None,
        out: Any = None,
        framework: Framework = "numpy",
        comm: Any = None,
        readers: int | None = None,
    ) -> dict[str, Any]:
        """Returns what was persisted, and makes that generation the base of the next delta.

        generation  default: the newest
        names       top-level keys, or tensors inside them; default: all
        rows        a slice, a range or (start, stop), for all tensors but scalars, or by name
        out         by name, arrays or tensors to fill in place of new ones
        framework   what the new ones are: "numpy" or "torch"
        comm        an mpi4py communicator, whose ranks each get their share of the rows
        readers     how many ranks read at once
        """
        native_dtype("U8", framework)
        chosen = None if names is None else _listed(names)
        if comm is not None:
            from . import _collective

            return _collective.restore(
                self._handle, self.path, generation, chosen, rows, out, framework, comm, readers
            )
        if readers is not None:
            raise UsageError("readers: needs comm")
        selection = Selection(Snapshot(self._handle, generation), chosen, self.path)
        return selection.assemble(selection.read(self._handle, rows, out, framework))

    def batches(
        self,
        batch_size: int | None = None,
        *,
        columns: str | Iterable[str] | None = None,
        where: str | None = None,
        subsample: float | None = None,
        bootstrap: bool = False,
        seed: int = 0,
        weights: str | None = None,
        row_ids: bool = False,
        memory: int | str | None = None,
        chunk_rows: int | None = None,
        rank: int = 0,
        world: int = 1,
        split: Split = "contiguous",
        generation: int | None = None,
        framework: Framework = "numpy",
    ) -> Batches:
        """The table's rows in order, as dicts of arrays by column. No row is read until they are iterated.

        batch_size  rows in each batch but the last; default: a chunk's
        columns     default: every tensor but the scalars
        where       a condition, such as "x > 0 and label in (1, 2)"
        subsample   the chance that a row is kept
        bootstrap   multiplies each weight by a Poisson(1) count
        seed        of those two
        weights     the column of weights. With this or bootstrap, a batch has "_weight", in float64
        row_ids     a batch has "_row", the rows' numbers in the table
        memory      bytes, or text such as "256M" or "10%"; default: from what is available
        chunk_rows  rows to read at once; default: from the budget
        split       how `world` ranks divide the rows: "contiguous", "files" or "interleaved"
        generation  default: the one that is the newest now
        """
        request = Request(
            batch_size=batch_size,
            columns=None if columns is None else _listed(columns),
            where=where,
            subsample=subsample,
            bootstrap=bootstrap,
            seed=seed,
            weights=weights,
            row_ids=row_ids,
            memory=memory,
            chunk_rows=chunk_rows,
            rank=rank,
            world=world,
            split=split,
            framework=framework,
        )
        return Batches(self.path, Snapshot(self._handle, generation), request)

    def generations(self) -> list[int]:
        """Oldest first. Empty before the first persist."""
        numbers, count = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_size_t()
        _library.store_generations(self._handle, ctypes.byref(numbers), ctypes.byref(count))
        try:
            return [numbers[index] for index in range(count.value)]
        finally:
            _ffi.free(numbers)

    def tensors(self, generation: int | None = None) -> dict[str, TensorInfo]:
        """The dtype and shape of each tensor. Reads no data."""
        return Snapshot(self._handle, generation).tensors

    def compact(self, keep: int | None = None, *, grace_seconds: int = 3600) -> dict[str, Any]:
        """Folds the deltas into a new generation, and drops all but the newest `keep`.

        A dropped generation's files go at the first compaction after `grace_seconds`.
        """
        kept = 0 if keep is None else _ffi.whole(keep, "keep", least=1)
        report = _library.store_compact(self._handle, kept, _ffi.whole(grace_seconds, "grace_seconds"))
        return dict(json.loads(_ffi.take_text(report)))

    def verify(self, generation: int | None = None) -> dict[str, Any]:
        """Reads one generation, or all, and returns the report of `stoker verify --json`."""
        report = _library.store_verify(self._handle, generation_number(generation))
        return dict(json.loads(_ffi.take_text(report)))

    def export(self, out: StrPath, format: str, *, generation: int | None = None) -> None:
        """Writes real files: "npy", "safetensors", "pt", "bigfile" or "pyg"."""
        _library.store_export(self._handle, generation_number(generation), _ffi.text(format), _ffi.path(out))

    def import_files(self, *inputs: StrPath) -> int:
        """Commits what `stoker import` takes as one generation, and returns its number."""
        return int(_library.store_import(self._handle, _ffi.strings(map(_ffi.path, inputs))))
