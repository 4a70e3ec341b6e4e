"""Scans of a table. NumPy is imported late: it would burden the forked readers of every other load."""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import stoker
from rig import MIB, RigError, Share, run_stoker

from ..load import LINK, Figures, Load, Workload
from ..memory import seconds_and_extra_mib
from ..ways import Way, drop_page_cache, timed

BUDGET = 32 * MIB
BATCH_ROWS = 1024
WIDE_ROWS = 2_000_000
NARROW_ROWS = 32_000_000
WHERE = "x > 0.5 and label != 3"
REPEATS = 3


def prepare_scan(share: Share, columns: int) -> Workload:
    """Beside its id, a row has 62 floats, in so many columns."""
    import numpy

    random = numpy.random.default_rng(0)
    table: dict[str, Any] = {"id": numpy.arange(WIDE_ROWS)}
    table |= {
        f"x{index}": random.random((WIDE_ROWS, 62 // columns), numpy.float32) for index in range(columns)
    }
    stoker.Store(share.disk / "table").persist(table)

    def run(way: Way) -> Figures:
        figures = {}
        with way.job() as job:
            sums: list[int] = []

            def consume() -> None:
                batches = stoker.Store(job.root / "table").batches(BATCH_ROWS, memory=BUDGET)
                sums.extend(int(batch["id"].sum()) for batch in batches)

            figures["batches_s"], extra_mib = seconds_and_extra_mib(consume)
            figures["memory_over_budget"] = extra_mib * MIB / BUDGET
            if sum(sums) != sum(range(WIDE_ROWS)):
                raise RigError(f"{job.root / 'table'}: the batches do not add up to the table")
            drop_page_cache()
            figures["command_s"] = timed(
                lambda: run_stoker("scan", job.root / "table", "--memory", BUDGET, check=True)
            )
        return figures

    return Workload(sum(column.nbytes for column in table.values()), run)


def prepare_filter(share: Share) -> Workload:
    import numpy

    random = numpy.random.default_rng(0)
    table: dict[str, Any] = {
        "x": random.random(NARROW_ROWS, numpy.float32),
        "label": random.integers(10, size=NARROW_ROWS, dtype=numpy.int32),
        "weight": random.random(NARROW_ROWS),
    }
    store = stoker.Store(share.disk / "table")
    store.persist(table)
    for name, column in table.items():
        numpy.save(share.disk / f"{name}.npy", column)

    def by_numpy(add: Callable[[Any, Any], Any]) -> tuple[int, float]:
        x, label, weight = (numpy.load(share.disk / f"{name}.npy", mmap_mode="r") for name in table)
        kept = (x > 0.5) & (label != 3)
        return int(numpy.count_nonzero(kept)), float(add(weight, kept))

    def by_command() -> tuple[int, float]:
        result = run_stoker("scan", store.path, "--where", WHERE, "--weights=weight", "--json", check=True)
        report = json.loads(result.stdout)
        return report["rows"], report["sum_weights"]

    def by_batches() -> tuple[int, float]:
        batches = stoker.Store(store).batches(columns=[], where=WHERE, weights="weight")
        parts = [(len(batch["_weight"]), batch["_weight"].sum()) for batch in batches]
        return sum(rows for rows, _ in parts), sum(weight for _, weight in parts)

    counters: dict[str, Callable[[], tuple[int, float]]] = {
        "command_s": by_command,
        "totals_s": lambda: stoker.Store(store).batches(where=WHERE, weights="weight").totals(),
        "batches_s": by_batches,
        "numpy_index_s": lambda: by_numpy(lambda weight, kept: weight[kept].sum()),
        "numpy_where_s": lambda: by_numpy(lambda weight, kept: weight.sum(where=kept)),
        "numpy_einsum_s": lambda: by_numpy(lambda weight, kept: numpy.einsum("i,i", weight, kept)),
    }

    def run(way: Way) -> Figures:
        figures = {}
        rows, weight = counters["numpy_index_s"]()
        for figure, count in counters.items():
            got_rows, got_weight = count()  # which also warms the page cache
            if got_rows != rows or not math.isclose(got_weight, weight):
                raise RigError(f"{figure}: {got_rows} rows of weight {got_weight}, not {rows} of {weight}")
            figures[figure] = min(timed(count) for _ in range(REPEATS))
        best = min(seconds for figure, seconds in figures.items() if figure.startswith("numpy"))
        return figures | {"command_over_best_numpy": figures["command_s"] / best}

    return Workload(sum(column.nbytes for column in table.values()), run)


LOADS = [
    *(
        Load(
            name,
            f"a table of 512 MB and {columns + 1} columns in batches of 1,024 rows, with a budget of 32 MiB",
            partial(prepare_scan, columns=columns),
            {"batches_s": LINK, "command_s": LINK},
            ("share",),
        )
        for name, columns in (("scan", 1), ("scan-columns", 31))
    ),
    Load(
        "scan-filter",
        "32 million rows filtered and their weights summed, from the page cache, beside NumPy",
        prepare_filter,
        ways=("local",),
    ),
]
