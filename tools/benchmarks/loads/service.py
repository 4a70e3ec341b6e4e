"""What a node service adds: restarts, other users, and metrics."""

import os
import signal
import socket
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rig import Share, make_samples

from ..load import LINK, Figures, Load, Workload
from ..readers import Read, deal, in_workers, read_files, shuffled, total_bytes, verify, walk, whole_files
from ..ways import Way, timed

FILES = 5000
GUEST = 61001
KILLS = 10
TTL_S = 2
PAIRS = 4


@contextmanager
def every(seconds: float, action: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def read_past_the_page_cache(root: Path, read: Read) -> None:
    with open(f"{root}/{read.name}", "rb") as file:
        verify(root, read, file.read())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_killed(reads: list[Read], way: Way) -> Figures:
    """The kills fall on a cold epoch and on cached ones."""
    pauses = way.directory / "pauses"
    with way.job() as job:
        stoker = job.stoker
        assert stoker is not None
        end = time.monotonic() + KILLS + 0.5

        def work(part: Sequence[Read]) -> None:
            longest = 0.0
            while time.monotonic() < end:
                for read in part:
                    longest = max(longest, timed(partial(read_past_the_page_cache, job.root, read)))
            with pauses.open("a") as file:
                print(longest, file=file)

        walk(job.root, FILES)
        with every(1, lambda: os.kill(stoker.status()["pid"], signal.SIGKILL)):
            in_workers(work, deal(shuffled(reads, 0)))
        longest = max(map(float, pauses.read_text().split()))
        pauses.unlink()
        job.audit(read.name for read in reads)
        return {"longest_pause_s": longest, "kills": stoker.status()["restarts"]}


def run_as_guest(reads: list[Read], way: Way) -> Figures:
    def epoch(root: Path, number: int) -> None:
        def work(part: Sequence[Read]) -> None:
            os.setgroups([GUEST])
            os.setgid(GUEST)
            os.setuid(GUEST)
            for read in part:
                verify(root, read, (root / read.name).read_bytes())

        in_workers(work, deal(shuffled(reads, number)))

    with replace(way, stoker_flags=[*way.stoker_flags, "--allow-other"]).job() as job:
        walk(job.root, FILES)
        epoch(job.root, 0)
        first_s = job.seconds()

    with replace(way, stoker_flags=[*way.stoker_flags, "--allow-other", f"--ttl={TTL_S}"]).job() as job:
        walk(job.root, FILES)
        epoch(job.root, 1)
        way.share.reset()
        started, epochs = time.monotonic(), 0
        while time.monotonic() - started < 3 * TTL_S:
            epochs += 1
            epoch(job.root, 1 + epochs)
        counters = way.share.counters()
    return {
        "first_s": first_s,
        "source_opens_percent": 100 * (counters.opens + counters.reads) / (epochs * FILES),
        "calls_percent": 100 * counters.round_trips / (epochs * FILES),
    }


def run_scraped(reads: list[Read], way: Way) -> Figures:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    scrapes = []

    def scrape() -> None:
        started = time.monotonic()
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
            client.makefile("rb").read()
        scrapes.append(time.monotonic() - started)

    def work(root: Path, part: Sequence[Read]) -> None:
        for read in 3 * list(part):
            read_past_the_page_cache(root, read)

    with replace(way, stoker_flags=[*way.stoker_flags, f"--metrics=127.0.0.1:{port}"]).job() as job:
        walk(job.root, FILES)
        read_files(job.root, shuffled(reads, 0))
        epochs = partial(in_workers, partial(work, job.root), deal(shuffled(reads, 1)))
        epochs()
        plain, scraped = [], []
        for _ in range(PAIRS):
            plain.append(timed(epochs))
            with every(1, scrape):
                scraped.append(timed(epochs))
    return {
        "plain_s": statistics.median(plain),
        "plain_spread_s": max(plain) - min(plain),
        "scraped_s": statistics.median(scraped),
        "scrape_ms": 1000 * statistics.median(scrapes or [0]),
    }


def prepare(run: Callable[[list[Read], Way], Figures], share: Share) -> Workload:
    reads = whole_files(share.disk, make_samples(share.disk, FILES, 110_000, classes=50))
    return Workload(total_bytes(reads), partial(run, reads))


LOADS = [
    Load(
        "killed",
        "as images, while the serving process is killed every second",
        partial(prepare, run_killed),
        ways=("stoker",),
    ),
    Load(
        "guest",
        "as images, read by another user; then cached epochs that outlast --ttl",
        partial(prepare, run_as_guest),
        {"first_s": LINK},
        ways=("stoker",),
    ),
    Load(
        "scraped",
        "images from the disk cache, with and without a scrape of the metrics every second",
        partial(prepare, run_scraped),
        ways=("stoker",),
    ),
]
