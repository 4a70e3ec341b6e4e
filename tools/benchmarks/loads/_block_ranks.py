"""One rank of a load on blocks: KIND LIBRARY ACTION DIRECTORY KIB. Rank 0 prints the seconds taken."""

import ctypes
import importlib
import os
import sys
import time
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

WRITERS = 2
FILES = int(os.environ.get("BLOCK_FILES", "4"))
AGGREGATE = int(os.environ.get("BLOCK_AGGREGATE", "0"))


def with_stoker(library: Any, comm: Any, writes: bool, directory: bytes, values: Any, total: int) -> bool:
    for function in "new", "block_create", "block_open":
        getattr(library, f"stoker_mpi_{function}").restype = c_void_p
    mpi = c_void_p(library.stoker_mpi_new(comm, WRITERS, c_uint64(AGGREGATE), None))
    path = directory + b"/block"
    if writes:
        block = library.stoker_mpi_block_create(
            mpi, path, b"<i8", c_uint64(1), c_uint64(total), c_size_t(FILES), None
        )
    else:
        block = library.stoker_mpi_block_open(mpi, path, None)
    move = library.stoker_mpi_block_write if writes else library.stoker_mpi_block_read
    move.restype = library.stoker_mpi_block_close.restype = ctypes.c_bool
    rows = (c_uint64(0), c_uint64(len(values)), None, c_void_p(values.ctypes.data), c_uint64(values.nbytes))
    return bool(
        block and move(c_void_p(block), *rows, None) and library.stoker_mpi_block_close(c_void_p(block), None)
    )


def with_upstream(library: Any, comm: Any, writes: bool, directory: bytes, values: Any, total: int) -> bool:
    """Its calls return 0 for success. Its structures are left opaque, with room to spare."""
    file, block, cursor, array = (ctypes.create_string_buffer(4096) for _ in range(4))
    if writes:
        failed = library.big_file_mpi_create(file, directory, comm)
        failed |= library.big_file_mpi_create_block(
            file, block, b"block", b"<i8", 1, FILES, c_size_t(total), comm
        )
    else:
        failed = library.big_file_mpi_open(file, directory, comm)
        failed |= library.big_file_mpi_open_block(file, block, b"block", comm)
    failed |= library.big_array_init(
        array, c_void_p(values.ctypes.data), b"<i8", 2, (c_size_t * 2)(len(values), 1), None
    )
    failed |= library.big_block_seek(block, cursor, c_size_t(0))
    move = library.big_block_mpi_write if writes else library.big_block_mpi_read
    failed |= move(block, cursor, array, WRITERS, comm)
    return not (failed | library.big_block_mpi_close(block, comm))


def main(kind: str, library: str, action: str, directory: str, kib: str) -> None:
    mpi = importlib.import_module("mpi4py.MPI")
    world = mpi.COMM_WORLD
    counts = world.allgather(int(kib) << 7)
    expected = np.arange(counts[world.rank]) + sum(counts[: world.rank])
    values = expected if action == "write" else np.full_like(expected, -1)
    run = with_stoker if kind == "stoker" else with_upstream
    loaded, comm = ctypes.CDLL(library), c_void_p(world.handle)

    world.Barrier()
    began = time.monotonic()
    went_well = run(loaded, comm, action == "write", os.fsencode(directory), values, sum(counts))
    seconds = world.allreduce(time.monotonic() - began, op=max)
    if not went_well or not np.array_equal(values, expected):
        sys.exit(f"{kind}: the {action} failed")
    if world.rank == 0:
        print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
