"""Shuffled epochs over more than the cache holds. With a share c cached, traffic cannot be below 1 - c."""

import statistics
import time
from functools import partial

from rig import MIB, Share, make_samples, run_stoker

from ..load import WITHOUT_STAGE, Figures, Load, Workload
from ..readers import read_files, shuffled, total_bytes, walk, whole_files
from ..ways import Way, drop_page_cache

SAMPLES = 2000
SETTLING_EPOCHS = 2
MEASURED_EPOCHS = 2
# Slow enough for the default link to keep up with the uncached half.
COMPUTE_S = 0.003


def prepare(share: Share, *, cached_fraction: float, planned: bool = False) -> Workload:
    reads = whole_files(share.disk, make_samples(share.disk, SAMPLES, 110_000))
    size = total_bytes(reads)

    def run(way: Way) -> Figures:
        epochs_s, waits_s = [], []
        with way.job(cache_size=int(size * cached_fraction), memory=4 * MIB) as job:
            walk(job.root, SAMPLES)
            for epoch in range(SETTLING_EPOCHS + MEASURED_EPOCHS):
                order = shuffled(reads, epoch)
                # A set this small would otherwise live in the page cache, as no real oversized one can.
                drop_page_cache(keep_names=True)
                if epoch == SETTLING_EPOCHS:
                    share.reset()
                start = time.monotonic()
                if planned and job.stoker is not None:
                    plan = "".join(f"{job.root / read.name}\n" for read in order)
                    run_stoker("plan", job.root, input=plan, check=True)
                planning_s = time.monotonic() - start
                waits_s.append(planning_s + read_files(job.root, order, COMPUTE_S if planned else 0))
                epochs_s.append(time.monotonic() - start)
            figures = {
                "later_epoch_s": statistics.mean(epochs_s[SETTLING_EPOCHS:]),
                "later_traffic": job.bytes_fetched() / size / MEASURED_EPOCHS,
            }
        if planned:
            figures["waiting_fraction"] = sum(waits_s[SETTLING_EPOCHS:]) / sum(epochs_s[SETTLING_EPOCHS:])
        return figures

    return Workload(size, run)


LOADS = [
    *(
        Load(
            f"oversized-{percent}",
            f"shuffled epochs with a cache for {percent}% of the data",
            partial(prepare, cached_fraction=percent / 100),
            {"later_epoch_s": "share"},
            WITHOUT_STAGE,
        )
        for percent in (25, 50, 75)
    ),
    Load(
        "planned",
        "as oversized-50, with readers that compute and the order given to stoker plan",
        partial(prepare, cached_fraction=0.5, planned=True),
        {"later_epoch_s": "local"},
        WITHOUT_STAGE,
    ),
]
