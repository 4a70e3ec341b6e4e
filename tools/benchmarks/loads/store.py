"""The tensor store from Python, straight on the share. $BENCH_TABLE_MIB replaces the 1024, for a quick look.

NumPy and torch are imported late: they would burden the forked readers of every other load.
"""

import os
import shutil
from typing import Any

import stoker
from rig import MIB, RigError, Share

from ..load import LINK, Figures, Load, Workload
from ..memory import seconds_and_extra_mib
from ..ways import Way, drop_page_cache, timed

COLUMNS = 64
ROW_BYTES = 4 * COLUMNS
INDEX_BYTES = 8
DELTAS = 20
SMALL_TENSORS = 10_000
SMALL_SHAPE = (32, 32)


class Table:
    """An embedding table of noise, which does not compress."""

    def __init__(self) -> None:
        import numpy

        self.random = numpy.random.default_rng(0)
        rows = int(os.environ.get("BENCH_TABLE_MIB", "1024")) * MIB // ROW_BYTES
        self.values = self._noise(rows)

    def _noise(self, rows: int) -> Any:
        return self.random.integers(2**32, size=(rows, COLUMNS), dtype="uint32").view("float32")

    def change(self) -> Any:
        """Changes one row in a hundred, and returns which."""
        rows = self.random.choice(len(self.values), len(self.values) // 100, replace=False)
        self.values[rows] = self._noise(len(rows))
        return rows

    def restore_cold(self, path: os.PathLike[str]) -> tuple[float, float]:
        """Seconds, and MiB of memory beyond the table's own."""
        drop_page_cache()
        state: dict[str, Any] = {}
        seconds, extra = seconds_and_extra_mib(lambda: state.update(stoker.Store(path).restore()))
        if not (state["emb"].view("uint32") == self.values.view("uint32")).all():
            raise RigError(f"{path}: the table differs from what was persisted")
        return seconds, extra - self.values.nbytes / MIB


def prepare_persist(share: Share) -> Workload:
    import torch

    table = Table()
    state = {"emb": table.values}

    def run(way: Way) -> Figures:
        figures = {}
        with way.job() as job:
            store = stoker.Store(job.root / "store")
            figures["persist_s"], figures["persist_extra_mib"] = seconds_and_extra_mib(
                lambda: store.persist(state)
            )
            figures["restore_s"], figures["restore_extra_mib"] = table.restore_cold(store)

            rows = table.change()
            share.reset()
            figures["delta_s"] = timed(lambda: store.persist(state, dirty={"emb": rows}))
            figures["delta_traffic"] = share.counters().bytes_written / (
                len(rows) * (ROW_BYTES + INDEX_BYTES)
            )
            figures["torch_save_s"] = timed(
                lambda: torch.save(torch.from_numpy(table.values), job.root / "t.pt")
            )
            figures["torch_save_over_delta"] = figures["torch_save_s"] / figures["delta_s"]

            rows = table.change()
            figures["background_pause_s"] = timed(
                lambda: store.persist(state, dirty={"emb": rows}, background=True)
            )
            store.wait()
            shutil.rmtree(store)
            (job.root / "t.pt").unlink()
        return figures

    return Workload(table.values.nbytes, run)


def prepare_deltas(share: Share) -> Workload:
    table = Table()
    store = stoker.Store(share.disk / "chain")
    store.persist({"emb": table.values})
    for _ in range(DELTAS):
        store.persist({"emb": table.values}, dirty={"emb": table.change()})
    shutil.copytree(store, share.disk / "compacted", copy_function=os.link)
    stoker.Store(share.disk / "compacted").compact(keep=1, grace_seconds=0)

    def run(way: Way) -> Figures:
        figures = {}
        with way.job() as job:
            for name in "chain", "compacted":
                figures[f"{name}_s"], figures[f"{name}_extra_mib"] = table.restore_cold(job.root / name)
        return figures | {"chain_over_compacted": figures["chain_s"] / figures["compacted_s"]}

    return Workload(table.values.nbytes, run)


def prepare_small(share: Share) -> Workload:
    import numpy
    from safetensors.numpy import load_file, save_file

    random = numpy.random.default_rng(0)
    state = {
        f"layers.{index}.weight": random.random(SMALL_SHAPE, numpy.float32) for index in range(SMALL_TENSORS)
    }
    stoker.Store(share.disk / "unused")  # loads the library, as the import above does for safetensors

    def run(way: Way) -> Figures:
        with way.job() as job:
            store, file = job.root / "store", job.root / "model.safetensors"
            figures = {"persist_s": timed(lambda: stoker.Store(store).persist(state))}
            figures["safetensors_save_s"] = timed(lambda: save_file(state, file))
            restored: dict[str, Any] = {}
            drop_page_cache()
            figures["restore_s"] = timed(lambda: restored.update(stoker.Store(store).restore()))
            drop_page_cache()
            figures["safetensors_load_s"] = timed(lambda: load_file(file))
            if not all(numpy.array_equal(restored[name], state[name]) for name in state):
                raise RigError(f"{store}: the tensors differ from what was persisted")
            shutil.rmtree(store)
            file.unlink()
        figures["persist_over_safetensors"] = figures["persist_s"] / figures["safetensors_save_s"]
        figures["restore_over_safetensors"] = figures["restore_s"] / figures["safetensors_load_s"]
        return figures

    return Workload(sum(tensor.nbytes for tensor in state.values()), run)


LOADS = [
    Load(
        "persist",
        "a 1 GiB table persisted and restored whole; then 1% of its rows, beside torch.save",
        prepare_persist,
        {"persist_s": LINK, "restore_s": LINK},
        ("share",),
    ),
    Load(
        "deltas",
        f"that table restored after {DELTAS} deltas of 1%, and after their compaction",
        prepare_deltas,
        {"chain_s": LINK, "compacted_s": LINK},
        ("share",),
    ),
    Load(
        "small-tensors",
        "10,000 tensors of 4 KiB persisted and restored, beside safetensors",
        prepare_small,
        {"persist_s": LINK, "restore_s": LINK},
        ("share",),
    ),
]
