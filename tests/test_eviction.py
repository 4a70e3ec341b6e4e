"""What a full cache keeps, on a real mount."""

import contextlib
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import disk_usage, drop_pages
from rig import KIB, MIB, make_file, make_samples
from stalls import unless_stalled

SAMPLE = 128 * KIB
FLAGS = ["--cache-size", "32M", "--memory", "8M"]


@pytest.fixture(autouse=True)
def quick_share(share):
    share.set(latency_ms=0, bandwidth=0)


def run_epoch(daemon, share, names, seed):
    """Returns the part of the data that came from the share."""
    share.reset()
    size = 0
    with contextlib.ExitStack() as stack:
        for name in random.Random(seed).sample(names, len(names)):
            file = stack.enter_context(open(daemon.path / name, "rb"))
            size += len(file.read())
            # Opening every file again to drop its pages would count as another epoch.
            stack.callback(os.posix_fadvise, file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return share.counters().bytes_read / size


@pytest.mark.parametrize("aware", [True, False], ids=["epoch-aware", "lru"])
@unless_stalled()
def test_shuffled_epochs_keep_what_is_cached(share, mount, aware):
    names = make_samples(share.disk, 480, SAMPLE)
    size = sum((share.disk / name).stat().st_size for name in names)
    daemon = mount(share.path, *FLAGS, *([] if aware else ["--disable", "epoch,shuffle"]))
    traffic = [run_epoch(daemon, share, names, seed) for seed in range(3)]
    limit = 1 - daemon.status()["cache_bytes"] / size
    assert limit < 0.65
    if aware:
        assert max(traffic[1:]) <= limit + 0.04
    else:
        assert min(traffic[1:]) > limit + 0.15


@unless_stalled()
def test_an_idle_set_yields_to_a_new_one(share, mount):
    old, new = (make_samples(share.disk, 160, SAMPLE, split=f"{job}/train") for job in ("old", "new"))
    daemon = mount(share.path, *FLAGS)
    for seed in range(2):
        run_epoch(daemon, share, old, seed)
    traffic = [run_epoch(daemon, share, new, seed) for seed in range(4)]
    assert traffic[-1] <= 0.02


@unless_stalled()
def test_a_fixed_part_of_a_larger_set_ends_up_cached(share, mount):
    names = make_samples(share.disk, 960, SAMPLE)[3::8]
    daemon = mount(share.path, *FLAGS, "--disable", "push")
    traffic = [run_epoch(daemon, share, names, seed) for seed in range(6)]
    assert traffic[-1] <= 0.02


@unless_stalled()
def test_one_huge_pass_spares_a_set_in_use(share, mount):
    names = make_samples(share.disk, 120, SAMPLE)
    make_file(share.disk / "archive/all.tar", 96 * MIB)
    daemon = mount(share.path, *FLAGS)
    for seed in range(2):
        run_epoch(daemon, share, names, seed)
    assert len((daemon.path / "archive/all.tar").read_bytes()) == 96 * MIB
    assert run_epoch(daemon, share, names, 2) <= 0.02


@pytest.mark.concurrent
def test_the_cache_directory_never_passes_its_limit(share, mount):
    names = make_samples(share.disk, 600, 64 * KIB)
    names += [make_file(share.disk / f"shard{index}.tar", 12 * MIB).name for index in range(4)]
    daemon = mount(share.path, *FLAGS, "--disable", "epoch")

    def read_all(seed):
        for name in random.Random(seed).sample(names, len(names)):
            assert (daemon.path / name).read_bytes() == (share.disk / name).read_bytes()
            drop_pages(daemon.path / name)

    peak = 0
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read_all, seed) for seed in range(3)]
        while not all(reader.done() for reader in readers):
            peak = max(peak, disk_usage(daemon.cache))
        for reader in readers:
            reader.result()
    assert daemon.status()["evicted_bytes"] > 0
    assert 16 * MIB < peak <= 32 * MIB


@unless_stalled()
def test_shards_that_are_read_in_order_again_keep_their_place(share, mount):
    names = [make_file(share.disk / f"{index:02}.tar", 2 * MIB).name for index in range(24)]
    daemon = mount(share.path, "--read-only", *FLAGS)
    for _ in range(4):
        share.reset()
        subprocess.run(["cat", *names], cwd=daemon.path, stdout=subprocess.DEVNULL, check=True)
        drop_pages(*(daemon.path / name for name in names))
    assert share.counters().bytes_read <= 0.7 * len(names) * 2 * MIB
