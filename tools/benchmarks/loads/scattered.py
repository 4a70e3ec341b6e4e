"""Reads that jump about in one file."""

import random
from collections.abc import Sequence
from functools import partial

from rig import GIB, KIB, MIB, Share, make_file

from ..load import LINK, WITHOUT_STAGE, Figures, Load, Workload
from ..readers import Read, deal, ranges, read_ranges, shuffled, total_bytes
from ..ways import Way

NAME = "corpus/train.bin"


def one_pass(parts: Sequence[Sequence[Read]], cache_size: int | None = None) -> Workload:
    size = sum(map(total_bytes, parts))

    def run(way: Way) -> Figures:
        with way.job(cache_size=cache_size, memory=None if cache_size is None else 4 * MIB) as job:
            read_ranges(job.root, parts)
            return {"first_s": job.seconds(), "first_traffic": job.bytes_fetched() / size}

    return Workload(size, run)


def prepare_tokens(share: Share) -> Workload:
    make_file(share.disk / NAME, 256 * MIB)
    return one_pass(deal(shuffled(ranges(share.disk, NAME, 16 * KIB), 0)))


def prepare_pages(share: Share) -> Workload:
    make_file(share.disk / NAME, GIB)
    offsets = random.Random(0).sample(range(0, GIB, 4 * KIB), 6000)
    return one_pass(deal(ranges(share.disk, NAME, 4 * KIB, offsets)), cache_size=GIB // 10)


def prepare_rows(share: Share) -> Workload:
    make_file(share.disk / NAME, GIB)
    rows = ranges(share.disk, NAME, 4 * KIB, random.Random(0).sample(range(0, GIB, 4 * KIB), 24000))
    return one_pass([rows[reader::16] for reader in range(16)])


def prepare_strided(share: Share) -> Workload:
    make_file(share.disk / NAME, 512 * MIB)
    return one_pass([ranges(share.disk, NAME, 64 * KIB, range(0, 512 * MIB, 512 * KIB))])


def prepare_model_part(share: Share, *, length: int, offsets: Sequence[int]) -> Workload:
    name = "llm/model.safetensors"
    make_file(share.disk / name, GIB)
    return one_pass([ranges(share.disk, name, length, offsets)])


LOADS = [
    Load(
        "model-rows",
        "1,000 random rows of 4 KiB in a model of 1 GiB",
        partial(
            prepare_model_part, length=4 * KIB, offsets=random.Random(0).sample(range(0, GIB, 4 * KIB), 1000)
        ),
        {"first_s": "share"},
        ("share", "stoker"),
    ),
    Load(
        "model-slices",
        "1 MiB of every 8 in a model, as one rank of eight loads it",
        partial(prepare_model_part, length=MIB, offsets=range(0, GIB, 8 * MIB)),
        {"first_s": "share"},
        ("share", "stoker"),
    ),
    Load("tokens", "all of a 256 MiB file, in shuffled reads of 16 KiB", prepare_tokens, {"first_s": LINK}),
    Load(
        "random-4k",
        "6,000 random reads of 4 KiB in a file ten times the cache",
        prepare_pages,
        {"first_s": "share"},
        WITHOUT_STAGE,
    ),
    Load(
        "random-rows",
        "16 readers take 24,000 random rows of 4 KiB from a file of 1 GiB that fits the cache",
        prepare_rows,
        {"first_s": "share"},
        ("share", "stoker"),
    ),
    Load(
        "strided",
        "one reader takes 64 KiB of every 512 KiB",
        prepare_strided,
        {"first_s": "share"},
        WITHOUT_STAGE,
    ),
]
