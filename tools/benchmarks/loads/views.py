"""A store read and written through its views. $BENCH_TABLE_MIB replaces the 1024, for a quick look."""

import filecmp
import mmap
import shutil
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import stoker
from rig import MIB, RigError, Share

from ..load import LINK, Figures, Load, Workload
from ..readers import shuffled
from ..ways import Way, drop_page_cache, timed
from .store import ROW_BYTES, Table

TENSOR_BYTES = 8 * MIB
ROUNDS = 5


def stream(path: Path) -> None:
    buffer = bytearray(MIB)
    with path.open("rb", 0) as file:
        while file.readinto(buffer):
            pass


def copy_mapped(path: Path) -> None:
    """Copies pieces out of a private mapping in no order, as safetensors does with tensors."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        for offset in shuffled(range(0, len(mapping), TENSOR_BYTES), 0):
            mapping[offset : offset + TENSOR_BYTES]


def from_disk_cache(read: Callable[[Path], None], *paths: Path) -> list[float]:
    """The median seconds for each path, in turns."""
    seconds: list[list[float]] = [[] for _ in paths]
    for _ in range(ROUNDS):
        for path, taken in zip(paths, seconds, strict=True):
            drop_page_cache()
            taken.append(timed(partial(read, path)))
    return [statistics.median(taken) for taken in seconds]


def prepare_reads(share: Share, name: str, read: Callable[[Path], None]) -> Workload:
    table = Table()
    store = stoker.Store(share.disk / "store")
    store.persist({"emb": table.values})
    real = share.disk / "real" / name
    real.parent.mkdir()
    store.export(*((real.parent, "npy") if real.suffix == ".npy" else (real, "safetensors")))

    def run(way: Way) -> Figures:
        with way.job() as job:
            view = job.root / "store" / name
            read(view)
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / real.stat().st_size}
            figures["real_first_s"] = timed(lambda: read(job.root / "real" / name))
            job.bytes_fetched()
            figures["cached_s"], figures["real_cached_s"] = from_disk_cache(
                read, view, job.root / "real" / name
            )
            if not filecmp.cmp(view, real, shallow=False):
                raise RigError(f"{view}: differs from the export")
        return figures | {"cached_over_real": figures["cached_s"] / figures["real_cached_s"]}

    return Workload(table.values.nbytes, run)


def prepare_writes(share: Share) -> Workload:
    import numpy

    table = Table()

    def run(way: Way) -> Figures:
        store = stoker.Store(share.disk / "store")
        store.persist({"emb": table.values})
        with way.job(writes="through") as job:
            stream(job.root / "store/emb.npy")
            mapped = numpy.load(job.root / "store/emb.npy", mmap_mode="r+")
            rows = table.change()
            figures = {"assign_s": timed(partial(mapped.__setitem__, rows, table.values[rows]))}
            share.reset()
            figures["flush_s"] = timed(mapped.flush)
            figures["written_over_rows"] = share.counters().bytes_written / (len(rows) * ROW_BYTES)
            del mapped
        if not (store.restore()["emb"].view("uint32") == table.values.view("uint32")).all():
            raise RigError(f"{store.path}: the table differs from what was written")
        shutil.rmtree(store)
        return figures

    return Workload(table.values.nbytes, run)


LOADS = [
    Load(
        "view-npy",
        "a 1 GiB table streamed from its .npy view, cold; then from the disk cache, beside a real file",
        partial(prepare_reads, name="emb.npy", read=stream),
        {"first_s": LINK, "real_first_s": LINK},
        ("stoker",),
    ),
    Load(
        "view-model",
        "the same from model.safetensors, mapped and read out of order",
        partial(prepare_reads, name="model.safetensors", read=copy_mapped),
        {"first_s": LINK, "real_first_s": LINK},
        ("stoker",),
    ),
    Load(
        "view-writes",
        "1% of that table's rows, scattered, changed through a mapped .npy view and flushed",
        prepare_writes,
        ways=("stoker",),
    ),
]
