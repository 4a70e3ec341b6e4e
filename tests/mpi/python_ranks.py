"""The ranks of test_mpi_python.py: ACTION STORE."""

import signal
import sys

import numpy as np
import pytest
from mpi4py import MPI

import stoker

ROWS = 200_000
world = MPI.COMM_WORLD


def table(first, end):
    return np.arange(4 * first, 4 * end, dtype=np.float32).reshape(-1, 4)


def write(store):
    """Three ranks, of which the second has no rows."""
    first, end = [(0, 70_000), (70_000, 70_000), (70_000, ROWS)][world.rank]
    mine = np.asfortranarray(table(first, end))
    mine[::1000] = -1
    state = {"emb": mine, "step": 7 + world.rank, "optimizer": {"lr": 0.1, "moment": mine[:2, 0]}}
    assert store.persist(state, comm=world, writers=2) == 1

    mine[...] = table(first, end)
    assert store.persist({"emb": mine}, dirty={"emb": range(0, len(mine), 1000)}, comm=world) == 2
    assert store.persist(updates={"emb": ([world.rank], -table(world.rank, world.rank + 1))}, comm=world) == 3

    with pytest.raises(stoker.UsageError, match=r"^rank 2: emb: the dtype object"):
        store.persist({"emb": mine.astype(object) if world.rank == 2 else mine}, comm=world)
    with pytest.raises(stoker.UsageError, match=r"^rank 1: the ranks disagree: .* F64 .* F32"):
        store.persist({"emb": mine.astype(float) if world.rank == 1 else mine}, comm=world)
    with pytest.raises(stoker.UsageError, match=r"^rank 1: writers"):
        store.persist({"emb": mine}, comm=world, writers=0 if world.rank == 1 else 2)


def hang(store):
    """The second rank stops before its call."""
    if world.rank == 1:
        signal.raise_signal(signal.SIGSTOP)
    store.persist({"emb": table(0, 10)}, comm=world)


def read(store):
    expected = table(0, ROWS)
    first, end = ROWS * world.rank // world.size, ROWS * (world.rank + 1) // world.size
    np.testing.assert_array_equal(store.restore(comm=world, generation=2)["emb"], expected[first:end])
    with pytest.raises(stoker.NotFoundError, match=r"^rank 1: .*absent"):
        store.restore(comm=world, names="absent" if world.rank == 1 else "emb")

    expected[:3] *= -1
    out = np.empty_like(expected)
    state = store.restore(comm=world, readers=1, rows={"emb": slice(None)}, out={"emb": out})
    np.testing.assert_array_equal(out, expected)
    assert (state["step"], state["optimizer"]["lr"], len(state["optimizer"]["moment"])) == (7, 0.1, 2)
    assert store.persist({"emb": out[first:end]}, dirty={"emb": [0]}, comm=world) == 4


def persist_and_compare(store, mine, dirty=()):
    store.persist({"emb": mine}, dirty={"emb": dirty}, comm=world)
    stored = stoker.Store(store.path).restore()["emb"]
    np.testing.assert_array_equal(stored, np.concatenate(world.allgather(mine)))


def resized(mine, changes):
    return np.concatenate([mine, mine + 0.5])[: len(mine) + changes[world.rank]]


def resize(store):
    """Rows that an earlier rank's growth has moved are written, though nobody lists them."""
    mine = table(100 * world.rank, 100 * world.rank + 10)
    store.persist({"emb": mine}, comm=world)
    for round_, changes in enumerate([(2, 0, 0), (0, 3, 1), (1, -1, 0), (0, 0, 0), (-1, 2, 0), (1, 0, 0)]):
        if round_ == 5:
            store = stoker.Store(sys.argv[2])
            mine = store.restore(comm=world)["emb"]
        mine = resized(mine, changes)
        mine[1] += 1
        persist_and_compare(store, mine, [1])


def forget(store):
    """The same where the handle has not seen this rank's rows, or has read others since."""
    mine = table(100 * world.rank, 100 * world.rank + 10)
    store.persist({"emb": mine}, comm=world)
    store.restore(comm=world, rows=slice(None))
    persist_and_compare(store, mine := resized(mine, (1, -1, 0)))

    for restore in {"comm": world, "rows": slice(None)}, {"names": []}:
        store = stoker.Store(store.path)
        store.restore(**restore)
        persist_and_compare(store, mine := resized(mine, (2, 0, 0)))

    other = mine[:10]
    stoker.Store(store.path).persist({"emb": other}, comm=world)
    store.restore(comm=world, rows=slice(None))
    persist_and_compare(store, mine := resized(other, (len(mine) - 10,) * 3))

    store = stoker.Store(store.path)
    store.restore(names=[])
    persist_and_compare(store, mine := table(1000, 1040)[: 40 * (world.rank == 2)])

    with pytest.raises(stoker.UsageError, match="cannot shrink it from 40 rows to 0"):
        store.persist({"emb": mine[:0]}, dirty={"emb": []}, comm=world)


{"write": write, "read": read, "resize": resize, "forget": forget, "hang": hang}[sys.argv[1]](
    stoker.Store(sys.argv[2])
)
