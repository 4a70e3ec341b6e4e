"""Readers that act like a loader's workers, and check what they get."""

import multiprocessing
import os
import random
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, TypeVar

from rig import MIB, RigError

T = TypeVar("T")

WORKERS = 4


class Read(NamedTuple):
    """A range of a file, and the fingerprint of the bytes that it should give."""

    name: str
    offset: int
    length: int
    fingerprint: int


def fingerprint(content: bytes) -> int:
    """Covers the length and a byte of every sector. A full checksum would cost more than a cached read."""
    return zlib.crc32(content[::499] + content[-16:], len(content))


def verify(root: Path, read: Read, content: bytes) -> None:
    if fingerprint(content) != read.fingerprint:
        raise RigError(f"{root / read.name}: wrong bytes in the {read.length} at offset {read.offset}")


def whole_files(disk: Path, names: Iterable[str]) -> list[Read]:
    contents = ((name, (disk / name).read_bytes()) for name in names)
    return [Read(name, 0, len(content), fingerprint(content)) for name, content in contents]


def ranges(disk: Path, name: str, length: int, offsets: Iterable[int] | None = None) -> list[Read]:
    """Reads of `length` bytes at `offsets`; by default, all of the file in order."""
    if offsets is None:
        offsets = range(0, (disk / name).stat().st_size, length)
    with (disk / name).open("rb") as file:
        contents = ((offset, os.pread(file.fileno(), length, offset)) for offset in offsets)
        return [Read(name, offset, len(content), fingerprint(content)) for offset, content in contents]


def total_bytes(reads: Iterable[Read]) -> int:
    return sum(read.length for read in reads)


def shuffled(items: Sequence[T], epoch: int) -> list[T]:
    return random.Random(epoch).sample(items, len(items))


def deal(items: Sequence[T]) -> list[Sequence[T]]:
    """Shares items out among the workers in turn."""
    return [items[worker::WORKERS] for worker in range(WORKERS)]


def in_workers(work: Callable[[T], float | None], parts: Sequence[T]) -> float:
    """Runs `work` on each part in a process of its own, and returns the sum of the results."""

    def run(part: T, results: Connection) -> None:
        try:
            results.send(work(part) or 0.0)
        except (OSError, RigError) as error:
            results.send(error)

    context = multiprocessing.get_context("fork")
    workers = []
    try:
        for part in parts:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=run, args=(part, sender), daemon=True)
            process.start()
            sender.close()
            workers.append((process, receiver))
        total = 0.0
        for _, receiver in workers:
            result = receiver.recv()
            if isinstance(result, Exception):
                raise result
            total += result
        return total
    except EOFError:
        raise RigError("a reader died, which is how a mapped file reports an error") from None
    finally:
        for process, receiver in workers:
            process.kill()
            process.join(10)
            receiver.close()


def read_files(root: Path, reads: Sequence[Read], compute_s: float = 0) -> float:
    """Opens and reads each file once, and pauses after it. Returns the mean time that a worker waited."""

    def work(part: Sequence[Read]) -> float:
        waited_s = 0.0
        for read in part:
            start = time.monotonic()
            with open(f"{root}/{read.name}", "rb") as file:
                content = file.read()
            waited_s += time.monotonic() - start
            verify(root, read, content)
            if compute_s:
                time.sleep(compute_s)
        return waited_s

    return in_workers(work, deal(reads)) / WORKERS


def read_ranges(root: Path, parts: Sequence[Sequence[Read]]) -> None:
    """Gives each part to a worker, which keeps its files open."""

    def work(part: Sequence[Read]) -> None:
        descriptors: dict[str, int] = {}
        for read in part:
            if read.name not in descriptors:
                descriptors[read.name] = os.open(root / read.name, os.O_RDONLY)
            verify(root, read, os.pread(descriptors[read.name], read.length, read.offset))

    in_workers(work, parts)


def walk(root: Path, expected_files: int) -> None:
    """Lists the tree as ImageFolder does, without asking for any file's attributes."""
    found = sum(len(files) for _, _, files in os.walk(root))
    if found != expected_files:
        raise RigError(f"{root}: listed {found} files of {expected_files}")


def compare_fully(root: Path, disk: Path, names: Iterable[str]) -> None:
    """Compares every byte; for use once the clock has stopped."""
    for name in names:
        with (root / name).open("rb") as seen, (disk / name).open("rb") as original:
            while (block := original.read(MIB)) == seen.read(MIB):
                if not block:
                    break
            else:
                raise RigError(f"{root / name}: differs from the original")
