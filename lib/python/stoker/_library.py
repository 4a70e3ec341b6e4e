"""What stoker.h and stoker-scan.h declare."""

import functools
import struct
from ctypes import (
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_uint32,
    c_uint64,
    c_void_p,
)

from ._ffi import Function

STORE_CREATE = 1
PERSIST_REPLACE = 1
WRITE_WHOLE, WRITE_DIRTY, WRITE_UPDATE, WRITE_REMOVE = range(4)

# Packing these is several times faster than filling ctypes structures, which counts with many tensors.
TENSOR = struct.Struct("PPIi")
TENSOR_WRITE = struct.Struct("PPIi PQ PQ i0Q")
TENSOR_READ = struct.Struct("PQQ PQ")

_dtype_name = Function("stoker_dtype_name", c_char_p, c_int)
_dtype_parse = Function("stoker_dtype_parse", c_int, c_char_p)

store_open = Function("stoker_store_open", c_void_p, c_char_p, c_uint, raises=True)
store_close = Function("stoker_store_close", None, c_void_p)
store_generations = Function("stoker_store_generations", c_bool, c_void_p, c_void_p, c_void_p, raises=True)
store_base = Function("stoker_store_base", c_uint64, c_void_p)
store_set_base = Function("stoker_store_set_base", None, c_void_p, c_uint64)
store_restore = Function("stoker_store_restore", c_bool, c_void_p, c_void_p, c_char_p, c_size_t, raises=True)
store_compact = Function("stoker_store_compact", c_void_p, c_void_p, c_uint64, c_uint64, raises=True)
store_verify = Function("stoker_store_verify", c_void_p, c_void_p, c_uint64, raises=True)
store_export = Function("stoker_store_export", c_bool, c_void_p, c_uint64, c_char_p, c_char_p, raises=True)
store_import = Function("stoker_store_import", c_uint64, c_void_p, c_void_p, raises=True)

_PERSIST = (c_void_p, c_char_p, c_size_t, c_char_p, c_uint)
store_persist = Function("stoker_store_persist", c_uint64, *_PERSIST, raises=True)
store_persist_start = Function("stoker_store_persist_start", c_void_p, *_PERSIST, raises=True)
pending_result = Function("stoker_pending_result", c_uint64, c_void_p, raises=True)
pending_free = Function("stoker_pending_free", None, c_void_p)

snapshot_open = Function("stoker_snapshot_open", c_void_p, c_void_p, c_uint64, raises=True)
snapshot_close = Function("stoker_snapshot_close", None, c_void_p)
snapshot_generation = Function("stoker_snapshot_generation", c_uint64, c_void_p)
snapshot_tensors = Function("stoker_snapshot_tensors", c_void_p, c_void_p, c_void_p)
snapshot_extra = Function("stoker_snapshot_extra", c_char_p, c_void_p)

scan_new = Function("stoker_scan_new", c_void_p, c_void_p, c_void_p, raises=True)
scan_free = Function("stoker_scan_free", None, c_void_p)
scan_columns = Function("stoker_scan_columns", c_void_p, c_void_p, c_void_p)
scan_rows = Function("stoker_scan_rows", c_uint64, c_void_p)
scan_budget_bytes = Function("stoker_scan_budget_bytes", c_uint64, c_void_p)
scan_chunk_rows = Function("stoker_scan_chunk_rows", c_uint64, c_void_p)
scan_batch_rows = Function("stoker_scan_batch_rows", c_uint64, c_void_p)
scan_totals = Function("stoker_scan_totals", c_bool, c_void_p, c_void_p, raises=True)
pass_new = Function("stoker_pass_new", c_void_p, c_void_p)
pass_free = Function("stoker_pass_free", None, c_void_p)
pass_next = Function("stoker_pass_next", c_int64, c_void_p, c_void_p, c_void_p, c_void_p, raises=True)

SPLITS = ("contiguous", "files", "interleaved")


class ScanOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("columns", c_void_p),
        *((name, c_char_p) for name in ("where", "weights", "memory")),
        ("subsample", c_double),
        *((name, c_uint64) for name in ("seed", "batch_rows", "chunk_rows")),
        *((name, c_uint32) for name in ("rank", "world", "worker", "workers")),
        ("split", c_int),
        ("bootstrap", c_bool),
    )


class ScanTotals(Structure):
    _fields_ = (("rows", c_uint64), ("sum_weights", c_double))


@functools.cache
def dtype_name(code: int) -> str:
    return str(_dtype_name(code).decode())


@functools.cache
def dtype_code(name: str) -> int:
    return int(_dtype_parse(name.encode()))
