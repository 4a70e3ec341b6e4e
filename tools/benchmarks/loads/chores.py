"""What jobs do beside their epochs, one call after another on a default mount. No cache can help much."""

import os
import shutil
import sqlite3
import subprocess
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from rig import KIB, RigError, Share, make_file

from ..load import Figures, Load, Workload
from ..readers import walk
from ..ways import Way, timed

CLIPS = 200
FLAT = 2000
STEPS = 60


def walk_tree(top: Path) -> None:
    walk(top / "clips", 3 * CLIPS)


def stat_again(top: Path) -> None:
    for _ in range(4):
        for clip in range(CLIPS):
            (top / f"clips/{clip}/frames/0.png").stat()


def look_for_absent(top: Path) -> None:
    if any((top / f"clips/0/frames/{name}.jpg").exists() for name in range(CLIPS)):
        raise RigError(f"{top}: a name that was never made exists")


def list_long(top: Path) -> None:
    subprocess.run(["ls", "-l", top / "flat"], stdout=subprocess.DEVNULL, check=True)


def reopen_log(top: Path) -> None:
    for step in range(STEPS):
        with (top / "metrics.csv").open("a") as log:
            print(step, file=log)


def save_small(top: Path) -> None:
    for step in range(STEPS):
        (top / f"made/{step}").mkdir(parents=True)
        for name in "features.npy", "image.jpg", "label.json":
            (top / f"made/{step}" / name).write_bytes(bytes(4 * KIB))


def save_and_rename(top: Path) -> None:
    for _ in range(STEPS):
        (top / "state.tmp").write_bytes(bytes(50 * KIB))
        (top / "state.tmp").rename(top / "state.json")


def read_back(top: Path) -> None:
    for step in range(STEPS):
        content = os.urandom(200 * KIB)
        (top / f"{step}.npy").write_bytes(content)
        if (top / f"{step}.npy").read_bytes() != content:
            raise RigError(f"{top}/{step}.npy: wrong bytes")


def commit_rows(top: Path) -> None:
    with closing(sqlite3.connect(top / "runs.db", isolation_level=None)) as database:
        database.execute("create table runs (step)")
        for step in range(STEPS):
            database.execute("insert into runs values (?)", (step,))


CHORES: dict[str, Callable[[Path], None]] = {
    "walk_s": walk_tree,
    "stat_s": stat_again,
    "absent_s": look_for_absent,
    "ls_s": list_long,
    "append_s": reopen_log,
    "save_s": save_small,
    "rename_s": save_and_rename,
    "read_back_s": read_back,
    "sqlite_s": commit_rows,
}


def prepare(share: Share) -> Workload:
    for clip in range(CLIPS):
        for frame in range(3):
            make_file(share.disk / f"clips/{clip}/frames/{frame}.png", KIB)
    for index in range(FLAT):
        make_file(share.disk / f"flat/{index}.json", KIB)

    def run(way: Way) -> Figures:
        figures = {}
        for name, chore in CHORES.items():
            with way.job(writes="through") as job:
                figures[name] = timed(partial(chore, job.root))
        (share.disk / "runs.db").unlink()
        shutil.rmtree(share.disk / "made")
        for path in share.disk.glob("*.npy"):
            path.unlink()
        return figures

    return Workload(0, run)


LOADS = [
    Load(
        "chores",
        "walks, lookups, logs, small saves and SQLite, on a default mount",
        prepare,
        dict.fromkeys(CHORES, "share"),
        ("share", "stoker"),
    )
]
