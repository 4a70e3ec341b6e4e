"""Jobs that want only a part of the tree. Anything else that is fetched is waste."""

import subprocess

from rig import RigError, Share, make_samples

from ..load import LINK, WITHOUT_STAGE, Figures, Load, Workload
from ..readers import read_files, shuffled, total_bytes, walk, whole_files
from ..ways import Way

SAMPLES = {"train": 2000, "val": 1000}
LISTERS = {"find": ["find"], "du": ["du", "-a"], "ls": ["ls", "-lR"]}


def make_splits(share: Share) -> dict[str, list[str]]:
    return {split: make_samples(share.disk, count, 50_000, split=split) for split, count in SAMPLES.items()}


def prepare_listing(share: Share) -> Workload:
    make_splits(share)

    def run(way: Way) -> Figures:
        figures: Figures = {}
        fetched = 0
        for label, command in LISTERS.items():
            way.forget()
            with way.job() as job:
                result = subprocess.run([*command, job.root], capture_output=True, text=True, check=False)
                figures[f"{label}_s"] = job.seconds()
                fetched += job.bytes_fetched()
            if result.returncode != 0 or result.stdout.count(".jpg\n") != sum(SAMPLES.values()):
                raise RigError(f"{label} did not list every file of {job.root}: {result.stderr}")
        return {**figures, "fetched_bytes": fetched}

    return Workload(0, run)


def prepare_train_only(share: Share) -> Workload:
    order = shuffled(whole_files(share.disk, make_splits(share)["train"]), 0)
    size = total_bytes(order)

    def run(way: Way) -> Figures:
        with way.job() as job:
            walk(job.root, sum(SAMPLES.values()))
            read_files(job.root, order)
            figures = {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}
        figures["val_bytes"] = sum(
            read for name, read in share.paths_read().items() if name.startswith("val/")
        )
        return figures

    return Workload(size, run)


LOADS = [
    Load(
        "listing",
        "find, du and ls -lR over 3,000 files, each on a new mount",
        prepare_listing,
        {f"{label}_s": "share" for label in LISTERS},
        WITHOUT_STAGE,
    ),
    Load(
        "train-only",
        "train/ and val/ are listed, and only train/ is read",
        prepare_train_only,
        {"first_s": LINK},
        WITHOUT_STAGE,
    ),
]
