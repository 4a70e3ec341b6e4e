"""Saves: how long the job stalls, how soon the share has the data, and what a flush costs a reader."""

import os
import shutil
import statistics
from functools import partial
from pathlib import Path

from rig import GIB, MIB, RigError, Share, make_samples, run_stoker, wait_for

from ..load import LINK, Figures, Load, Workload
from ..readers import read_files, shuffled, total_bytes, whole_files
from ..ways import Job, Way, drop_page_cache, timed

BLOCK = 4 * MIB
SMALL_FILES, SMALL_SIZE, SMALL_DIRECTORIES = 5000, 4000, 50
ROUNDS = 3
SHARDS, SHARD_SIZE, STREAMS_TO_FILL_LINK = 8, 128 * MIB, 4


def save_checkpoint(path: Path, size: int = GIB) -> None:
    draft, noise = path.with_suffix(".tmp"), os.urandom(BLOCK)
    with draft.open("wb") as file:
        for _ in range(size // BLOCK):
            file.write(noise)
        file.flush()
        os.fsync(file.fileno())
    draft.rename(path)


def drain(job: Job) -> None:
    if job.stoker is not None:
        run_stoker("sync", job.root, check=True, timeout=600)


def prepare_checkpoint(share: Share, *, writes: str) -> Workload:
    name = "model.ckpt"
    landed = share.disk / name

    def has_landed() -> bool:  # a file can have its full size before it has its bytes
        return landed.exists() and landed.stat().st_size == GIB and share.counters().bytes_written >= GIB

    def run(way: Way) -> Figures:
        # A virtual machine's disk and memory are slow at first touch.
        save_checkpoint(way.directory / "warm-up", 2 * GIB)
        (way.directory / "warm-up").unlink()
        with way.job(writes=writes) as job:
            figures = {"stall_s": timed(partial(save_checkpoint, job.root / name))}
            if way.name in ("rclone", "stoker") and writes == "back":
                figures["drain_s"] = timed(partial(wait_for, has_landed, f"{name} on the share", 600))
            drain(job)
            if way.name != "local":
                figures["traffic"] = share.counters().bytes_written / GIB
            job.audit([name])
            (job.root / name).unlink()
        landed.unlink(missing_ok=True)
        return figures

    return Workload(GIB, run)


def prepare_shards(share: Share) -> Workload:
    names = [f"shard-{index}.distcp" for index in range(SHARDS)]
    stream_bandwidth = share.bandwidth / STREAMS_TO_FILL_LINK

    def run(way: Way) -> Figures:
        save_checkpoint(way.directory / "warm-up", 2 * GIB)
        (way.directory / "warm-up").unlink()
        share.set(stream_bandwidth=stream_bandwidth)

        def save(job: Job) -> None:
            for name in names:
                save_checkpoint(job.root / name, SHARD_SIZE)
            drain(job)

        with way.job(writes="back") as job:
            figures = {"landed_s": timed(partial(save, job))}
            job.audit(names)
        for name in names:
            (share.disk / name).unlink()
        share.restart()
        return figures

    return Workload(SHARDS * SHARD_SIZE, run)


def prepare_small_files(share: Share) -> Workload:
    names = [f"out/{index * SMALL_DIRECTORIES // SMALL_FILES}/{index}.npy" for index in range(SMALL_FILES)]
    contents = {name: os.urandom(SMALL_SIZE) for name in names}

    def save(root: Path) -> None:
        for index in range(SMALL_DIRECTORIES):
            os.makedirs(root / f"out/{index}")
        for name, content in contents.items():
            with open(f"{root}/{name}", "wb") as file:
                file.write(content)

    def run(way: Way) -> Figures:
        with way.job(writes="back") as job:
            stall_s = timed(partial(save, job.root))
            figures = {"stall_s": stall_s, "on_share_s": stall_s + timed(partial(drain, job))}
            if any((share.disk / name).read_bytes() != content for name, content in contents.items()):
                raise RigError(f"{share.disk}/out: differs from what was written")
        shutil.rmtree(share.disk / "out")
        share.restart()  # or the next way would find the removed names in its cache
        return figures

    return Workload(SMALL_FILES * SMALL_SIZE, run)


def prepare_flush_and_read(share: Share) -> Workload:
    reads = whole_files(share.disk, make_samples(share.disk, 5000, 110_000, classes=50))

    def epoch(root: Path, number: int) -> float:
        drop_page_cache(keep_names=True)
        return timed(partial(read_files, root, shuffled(reads, number)))

    def run(way: Way) -> Figures:
        alone, during = [], []
        with way.job(writes="back") as job:
            read_files(job.root, shuffled(reads, 0))
            job.bytes_fetched()
            for number in range(ROUNDS):
                os.sync()
                alone.append(epoch(job.root, number))
                share.reset()
                save_checkpoint(job.root / "model.ckpt")
                wait_for(lambda: share.counters().bytes_written, "the flush to begin")
                during.append(epoch(job.root, number))
                if share.counters().bytes_written >= GIB:
                    raise RigError("the flush ended before the epoch did; lower --bandwidth")
                drain(job)
            job.audit(["model.ckpt"])
        (share.disk / "model.ckpt").unlink()
        alone_s, during_s = statistics.median(alone), statistics.median(during)
        return {"alone_s": alone_s, "during_s": during_s, "slowdown": during_s / alone_s}

    return Workload(total_bytes(reads), run)


LOADS = [
    Load(
        "checkpoint",
        "1 GiB written, synced and renamed, with --writes back",
        partial(prepare_checkpoint, writes="back"),
        {"stall_s": "local", "drain_s": LINK},
        ("local", "share", "rclone", "stoker"),
    ),
    Load(
        "through",
        "as checkpoint, with --writes through",
        partial(prepare_checkpoint, writes="through"),
        {"stall_s": "share"},
        ("share", "stoker"),
    ),
    Load(
        "flush-shards",
        "8 shards of 128 MiB with --writes back, where a stream gets a quarter of the link",
        prepare_shards,
        {"landed_s": LINK},
        ("stoker",),
    ),
    Load(
        "small-writes",
        "5,000 files of 4 KB from one writer, with --writes back",
        prepare_small_files,
        {"stall_s": "share", "on_share_s": "share"},
        ("share", "stoker"),
    ),
    Load(
        "flush-read",
        "an epoch of images from the disk cache, alone and while a checkpoint is flushed",
        prepare_flush_and_read,
        ways=("stoker",),
    ),
]
