"""Scans: a table's rows in batches."""

import ctypes
import importlib
import numbers
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from . import _ffi, _library
from ._arrays import Framework, allocate, native_dtype
from ._errors import Error, UsageError
from ._snapshot import Snapshot, TensorInfo, describe_tensors, open_store

Split = Literal["contiguous", "files", "interleaved"]
Batch = dict[str, Any]

WEIGHT = "_weight"
ROW = "_row"


class Totals(NamedTuple):
    rows: int
    sum_weights: float


@dataclass(frozen=True)
class Request:
    """The arguments of `Store.batches`."""

    batch_size: int | None
    columns: list[str] | None
    where: str | None
    subsample: float | None
    bootstrap: bool
    seed: int
    weights: str | None
    row_ids: bool
    memory: int | str | None
    chunk_rows: int | None
    rank: int
    world: int
    split: Split
    framework: Framework


def _options(request: Request) -> _library.ScanOptions:
    if request.split not in _library.SPLITS:
        raise UsageError(f"split: must be one of {', '.join(_library.SPLITS)}, not {request.split!r}")
    if request.subsample is not None and not isinstance(request.subsample, numbers.Real):
        raise UsageError(f"subsample: must be a number from 0 to 1, not {request.subsample!r}")

    def text(value: str | None) -> bytes | None:
        return None if value is None else _ffi.text(value)

    def count(value: int | None, name: str) -> int:
        return 0 if value is None else _ffi.whole(value, name, least=1)

    return _library.ScanOptions(
        size=ctypes.sizeof(_library.ScanOptions),
        where=text(request.where),
        weights=text(request.weights),
        memory=None if request.memory is None else text(str(request.memory)),
        subsample=1.0 if request.subsample is None else float(request.subsample),
        seed=_ffi.whole(request.seed, "seed", limit=2**64),
        batch_rows=count(request.batch_size, "batch_size"),
        chunk_rows=count(request.chunk_rows, "chunk_rows"),
        rank=_ffi.whole(request.rank, "rank", limit=2**32),
        world=_ffi.whole(request.world, "world", least=1, limit=2**32),
        split=_library.SPLITS.index(request.split),
        bootstrap=bool(request.bootstrap),
    )


class _Scan(_ffi.Handle):
    def __init__(self, snapshot: Snapshot, request: Request, worker: int = 0, workers: int = 1) -> None:
        options = _options(request)
        options.worker, options.workers = worker, workers
        names = _ffi.strings(map(_ffi.text, request.columns or ()))
        options.columns = None if request.columns is None else ctypes.addressof(names)
        super().__init__(_library.scan_new(snapshot, ctypes.byref(options)), _library.scan_free)
        self.owner = os.getpid()

        count = ctypes.c_size_t()
        address = _library.scan_columns(self, ctypes.byref(count))
        self.columns = describe_tensors(address, count.value)
        self.extras = {WEIGHT: "F64"} if request.bootstrap or request.weights is not None else {}
        self.extras |= {ROW: "I64"} if request.row_ids else {}
        for name in self.extras.keys() & self.columns.keys():
            raise UsageError(f"{name}: a column has the name of what the scan adds; leave it out of columns")
        rows = _library.scan_batch_rows(self)
        self.batch = {
            name: TensorInfo(dtype, (rows, *shape[1:])) for name, (dtype, shape) in self.columns.items()
        }
        self.batch |= {name: TensorInfo(dtype, (rows,)) for name, dtype in self.extras.items()}
        self.batch_rows: int = rows


class _Pass(Iterator[Batch]):
    """Not a generator, so that it can go on after an error."""

    def __init__(self, scan: _Scan, framework: str) -> None:
        self._scan, self._framework = scan, framework
        self._addresses = ctypes.c_void_p * len(scan.columns)
        self._lock = threading.Lock()
        self._handle: _ffi.Handle | None = _ffi.Handle(_library.pass_new(scan), _library.pass_free)

    def __next__(self) -> Batch:
        scan = self._scan
        if scan.owner != os.getpid():
            raise Error("a pass cannot go on in a forked child; iterate over the batches there")
        batch, addresses = {}, {}
        for name, (dtype, shape) in scan.batch.items():
            batch[name], addresses[name] = allocate(dtype, shape, self._framework)
        columns = self._addresses(*[addresses[name] for name in scan.columns])
        extras = [addresses[name] if name in scan.extras else None for name in (WEIGHT, ROW)]
        with self._lock:
            rows = _library.pass_next(self._handle, columns, *extras) if self._handle else 0
        if not rows:
            self.close()
            raise StopIteration
        return batch if rows == scan.batch_rows else {name: array[:rows] for name, array in batch.items()}

    def close(self) -> None:
        """Stops reading ahead, as dropping the last reference does."""
        with self._lock:
            self._handle = None


def _loader_worker() -> Any:
    """Which of a DataLoader's workers this process is, or None."""
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


class Batches:
    """From `Store.batches`. Each iteration is a pass over the same rows of one generation.

    Once torch has been imported this is an IterableDataset, whose rows a DataLoader's workers divide.
    """

    def __init__(self, path: Path, snapshot: Snapshot, request: Request) -> None:
        self.generation = snapshot.generation
        self._path, self._request = path, request
        self._opened: _Scan | None = _Scan(snapshot, request)
        # Code that runs in a worker has had its own chance to divide the rows.
        self._divides = _loader_worker() is None
        for dtype in {"U8", *(info.dtype for info in self._opened.columns.values())}:
            native_dtype(dtype, request.framework)
        self._join_torch()

    @classmethod
    def _join_torch(cls) -> None:
        if data := sys.modules.get("torch.utils.data"):
            data.IterableDataset.register(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._join_torch()

    def _open(self, worker: int = 0, workers: int = 1) -> _Scan:
        return _Scan(Snapshot(open_store(self._path), self.generation), self._request, worker, workers)

    @property
    def _scan(self) -> _Scan:
        # After a fork, a lock of the parent's snapshot may be held by a thread that is gone.
        if self._opened is None or self._opened.owner != os.getpid():
            self._opened = self._open()
        return self._opened

    def __iter__(self) -> Iterator[Batch]:
        worker = _loader_worker() if self._divides else None
        scan = self._open(worker.id, worker.num_workers) if worker else self._scan
        return _Pass(scan, self._request.framework)

    def __len__(self) -> int:
        """The number of batches. A TypeError where only a pass could tell."""
        if self._request.where is not None or self._request.subsample not in (None, 1):
            raise TypeError("batches with where or subsample have no len(); totals() counts their rows")
        return len(range(0, _library.scan_rows(self._scan), self._scan.batch_rows))

    def __bool__(self) -> bool:
        return True

    @property
    def chunk_rows(self) -> int:
        return int(_library.scan_chunk_rows(self._scan))

    @property
    def budget_bytes(self) -> int:
        return int(_library.scan_budget_bytes(self._scan))

    def totals(self) -> Totals:
        """This rank's. Reads what `where` and `weights` need, unless a pass has ended without an error."""
        totals = _library.ScanTotals()
        _library.scan_totals(self._scan, ctypes.byref(totals))
        return Totals(totals.rows, totals.sum_weights)

    def to_tensorflow(self) -> Any:
        """The same batches as a tf.data.Dataset."""
        tf = importlib.import_module("tensorflow")
        signature = {
            name: tf.TensorSpec((None, *shape[1:]), tf.as_dtype(native_dtype(dtype, "numpy")))
            for name, (dtype, shape) in self._scan.batch.items()
        }
        return tf.data.Dataset.from_generator(lambda: _Pass(self._scan, "numpy"), output_signature=signature)
