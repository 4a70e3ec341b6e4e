"""Epochs over a set of small files that fits in the cache."""

from functools import partial

from rig import Share, make_samples

from ..load import LINK, Figures, Load, Workload
from ..readers import WORKERS, Read, read_files, shuffled, total_bytes, walk, whole_files
from ..ways import Way, timed

WARM_EPOCHS = 3
BATCH_SIZE = 32


def in_batches(reads: list[Read]) -> list[Read]:
    """Reorders whole rounds of batches so that, dealt out in turn, each worker gets runs of neighbours."""
    step = WORKERS * BATCH_SIZE
    return [
        reads[start + worker * BATCH_SIZE + index]
        for start in range(0, len(reads), step)
        for index in range(BATCH_SIZE)
        for worker in range(WORKERS)
    ]


def prepare(
    share: Share, *, count: int, mean_size: int, lists: bool = True, shuffles: bool = True
) -> Workload:
    names = make_samples(share.disk, count, mean_size, classes=50)
    reads = whole_files(share.disk, names)
    size = total_bytes(reads)
    first, following, *warm = (
        shuffled(reads, epoch) if shuffles else in_batches(reads) for epoch in range(2 + WARM_EPOCHS)
    )

    def run(way: Way) -> Figures:
        figures = {}
        for label, order in ("first", first), ("next_job", following):
            with way.job() as job:
                if lists:
                    walk(job.root, count)
                read_files(job.root, order)
                figures[f"{label}_s"] = job.seconds()
                figures[f"{label}_traffic"] = job.bytes_fetched() / size
                if label == "first":
                    figures["warm_s"] = min(timed(partial(read_files, job.root, again)) for again in warm)
                else:
                    job.audit(names)
        return figures

    return Workload(size, run)


BASELINES = {"first_s": LINK, "warm_s": "local", "next_job_s": "local"}
LOADS = [
    Load(
        "images",
        "5,000 files of 110 KB, listed and then shuffled among four readers",
        partial(prepare, count=5000, mean_size=110_000),
        BASELINES,
    ),
    Load(
        "manifest",
        "as images, but the paths are known and no directory is listed",
        partial(prepare, count=5000, mean_size=110_000, lists=False),
        BASELINES,
    ),
    Load(
        "tiny",
        "8,000 files of 4 KB, listed and shuffled",
        partial(prepare, count=8000, mean_size=4000),
        {**BASELINES, "first_s": "share"},
    ),
    Load(
        "ordered",
        "2,560 files of 30 KB in name order, in batches of 32",
        partial(prepare, count=2560, mean_size=30_000, shuffles=False),
        {**BASELINES, "first_s": "share"},
    ),
]
