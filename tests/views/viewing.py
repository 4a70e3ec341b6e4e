"""What the tests of views share."""

import hashlib
import os
import signal

import numpy as np

from rig import wait_for
from stoker import Store


def noise(*shape, seed=0):
    """Float32 that does not compress, and has no NaN."""
    return np.random.default_rng(seed).random(shape, np.float32)


def make_store(path, **tensors):
    store = Store(path)
    store.persist(tensors)
    return store


def update(store, name, table, rows, seed=1):
    """Changes `rows` of `table`, and persists them as a delta."""
    table[rows] = noise(len(rows), *table.shape[1:], seed=seed)
    return store.persist({name: table}, dirty={name: rows})


def same(actual, expected):
    return (actual.dtype, actual.shape) == (expected.dtype, expected.shape) and (
        actual.tobytes() == expected.tobytes()
    )


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def data_file(store_path):
    """The largest file of the store's blocks."""
    return max((store_path / "blocks").glob("*/000000"), key=lambda path: path.stat().st_size)


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def crash(daemon):
    pid = daemon.status()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")
