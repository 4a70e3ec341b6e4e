"""The cache lasts, keeps to its limits, and costs only time when it is damaged."""

import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import await_cached, both_modes, cache_files, disk_usage, drop_pages, open_files, overwrite
from rig import KIB, MIB, make_file, make_samples, make_text, remove_tree, wait_for


@pytest.fixture
def files(share):
    names = make_samples(share.disk, 60, 50 * KIB)
    make_file(share.disk / "model.safetensors", 5 * MIB)
    make_text(share.disk / "corpus.jsonl", MIB)
    return {name: (share.disk / name).read_bytes() for name in [*names, "model.safetensors", "corpus.jsonl"]}


def check_all(daemon, files):
    for name in random.Random(0).sample(list(files), len(files)):
        assert (daemon.path / name).read_bytes() == files[name], name
    drop_pages(*(daemon.path / name for name in files))


def filled_cache(mount, share, files):
    daemon = mount(share.path, "--read-only")
    check_all(daemon, files)
    assert daemon.stop() == 0
    share.reset()
    return daemon


@both_modes
def test_next_mount_reads_nothing_from_the_source(share, mount, files, mode):
    first = filled_cache(mount, share, files)
    check_all(second := mount(share.path, *mode, cache=first.cache), files)
    second.stop()
    assert share.counters().bytes_read == 0
    assert all(path.stat().st_mode & 0o077 == 0 for path in [first.cache, *first.cache.rglob("*")])


def flip_bytes(paths):
    generator = random.Random(0)
    for path in paths:
        content = path.read_bytes()
        for offset in generator.sample(range(len(content)), min(len(content), 60)):
            overwrite(path, bytes([content[offset] ^ 1]), offset)


def cut_in_half(paths):
    for path in paths:
        os.truncate(path, path.stat().st_size // 2)


def shift_by_a_block(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[4096:] + bytes(4096))


def delete(paths):
    for path in paths:
        path.unlink()


@pytest.mark.parametrize("damage", [flip_bytes, cut_in_half, shift_by_a_block, delete])
@pytest.mark.parametrize("pattern", ["*.segment", "catalog.sqlite", "*"])
def test_damaged_cache_costs_only_time_and_heals(share, mount, files, damage, pattern):
    first = filled_cache(mount, share, files)
    assert cache_files(first, pattern)
    damage(cache_files(first, pattern))
    second = mount(share.path, "--read-only", cache=first.cache)
    check_all(second, files)
    second.stop()
    share.reset()
    check_all(mount(share.path, "--read-only", cache=first.cache), files)
    assert share.counters().bytes_read == 0


def test_cache_deleted_under_a_running_mount(share, mount, files):
    daemon = mount(share.path, "--read-only", "--memory", "1M", cache=filled_cache(mount, share, files).cache)
    check_all(daemon, files)
    remove_tree(daemon.cache)
    check_all(daemon, files)
    assert share.counters().bytes_read > 0

    def is_whole_again():
        share.reset()
        check_all(daemon, files)
        return share.counters().bytes_read == 0

    wait_for(is_whole_again, "the cache to be made anew", 60)
    assert cache_files(daemon, "*.segment")


def test_full_cache_disk_lets_reads_through(share, mount, scratch, files):
    (scratch / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", scratch / "small"], check=True)
    daemon = mount(share.path, "--cache-size", "1G", "--memory", "2M", cache=scratch / "small")
    for _ in range(2):
        check_all(daemon, files)
    assert "No space left" in wait_for(lambda: daemon.status()["last_error"], "the error")


def test_cache_made_for_another_source_is_not_served(share, mount, scratch, files):
    first = filled_cache(mount, share, files)
    for name, content in files.items():
        (scratch / "other" / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / "other" / name).write_bytes(content[::-1])
    daemon = mount(scratch / "other", cache=first.cache)
    assert daemon.status()["cache_bytes"] == 0
    check_all(daemon, {name: content[::-1] for name, content in files.items()})


def test_users_files_in_the_cache_directory_are_left_alone(share, mount, scratch, files):
    theirs = [
        "notes.txt",
        "00000001.segment",
        "catalog.sqlite",
        "stoker-cache/thesis.tex",
        "stoker-cache/1.segment",
    ]
    kept = {name: make_file(scratch / "shared" / name, 100).read_bytes() for name in theirs}
    for source in share.path, share.disk:
        daemon = mount(source, "--cache-size", "1M", cache=scratch / "shared")
        check_all(daemon, files)
        daemon.stop()
    assert {name: (scratch / "shared" / name).read_bytes() for name in theirs} == kept


def test_smaller_limit_shrinks_an_old_cache(share, mount, files):
    first = filled_cache(mount, share, files)
    daemon = mount(share.path, "--cache-size", "2M", cache=first.cache)
    assert daemon.status()["cache_bytes"] > MIB
    wait_for(lambda: disk_usage(daemon.cache) <= 2 * MIB, "the cache to shrink")
    check_all(daemon, files)


def test_least_recently_used_goes_first_across_a_restart(share, mount):
    for name in "abcd":
        make_file(share.disk / f"{name}.npy", MIB)
    flags = "--cache-size", "3.5M", "--no-prefetch", "--memory", "0"
    first = mount(share.path, *flags)
    for name in "abca":
        (first.path / f"{name}.npy").read_bytes()
        await_cached(first.path / f"{name}.npy")
        drop_pages(first.path / f"{name}.npy")
    first.stop()
    second = mount(share.path, *flags, cache=first.cache)
    share.reset()
    for name in "dac":
        (second.path / f"{name}.npy").read_bytes()
        await_cached(second.path / f"{name}.npy")
    assert list(share.paths_read()) == ["d.npy"]


@pytest.mark.concurrent
@pytest.mark.parametrize("cache_size", ["0", "16M"])
def test_memory_limit_holds_under_load(share, mount, cache_size):
    share.set(bandwidth=0)
    names = make_samples(share.disk, 24, 2 * MIB)
    daemon = mount(share.path, "--cache-size", cache_size, "--memory", "4M", "--disable", "push")
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit((daemon.path / name).read_bytes) for name in names]
        samples = [daemon.status()["memory_bytes"]]
        while not all(job.done() for job in jobs):
            samples.append(daemon.status()["memory_bytes"])
    assert [job.result() for job in jobs] == [(share.disk / name).read_bytes() for name in names]
    assert 0 < max([*samples, daemon.status()["memory_bytes"]]) <= 4 * MIB
    assert bool(daemon.cache.exists()) == (cache_size != "0")


@pytest.mark.concurrent
@both_modes
def test_a_chunk_is_fetched_once_for_many_readers(share, mount, mode):
    content = make_file(share.disk / "data.bin", 12 * MIB + 5).read_bytes()
    path = mount(share.path, *mode).path / "data.bin"

    def read(seed):
        fd = os.open(path, os.O_RDONLY | os.O_DIRECT)  # or the kernel would merge the readers by itself
        offsets = list(range(0, len(content), 100_000))
        for offset in offsets if seed % 2 else random.Random(seed).sample(offsets, len(offsets)):
            assert os.pread(fd, 100_000, offset) == content[offset : offset + 100_000]
        os.close(fd)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, range(8)))
    assert share.counters().bytes_read == len(content)


def test_open_files_are_bounded_and_expire(share, mount):
    names = make_samples(share.disk, 40, 600 * KIB)
    daemon = mount(share.path, "--max-open-files", "5", "--idle-timeout", "1s", "--no-prefetch")

    def source_descriptors():
        return sum(target.endswith(".jpg") for target in open_files(daemon.status()["pid"]))

    for name in names:
        (daemon.path / name).read_bytes()
    assert daemon.status()["open_files"] <= 5
    wait_for(lambda: source_descriptors() <= 5, "descriptors to be closed")
    wait_for(lambda: daemon.status()["open_files"] == source_descriptors() == 0, "idle files to be dropped")


def test_many_files_under_a_low_descriptor_limit(share, mount):
    share.set(latency_ms=0)
    names = make_samples(share.disk, 1200, 100, classes=300)
    daemon = mount(share.path, prefix=["prlimit", "--nofile=128:128"])
    for name in random.Random(0).sample(names, len(names)):
        assert (daemon.path / name).read_bytes() == (share.disk / name).read_bytes()
    assert daemon.status()["last_error"] is None


def test_bandwidth_limits_background_traffic(share, mount):
    make_file(share.disk / "model.safetensors", 64 * MIB)
    daemon = mount(share.path, "--bandwidth", "2M")
    with (daemon.path / "model.safetensors").open("rb") as file:
        os.pread(file.fileno(), 1, 30 * MIB)
    status = wait_for(lambda: (seen := daemon.status())["prefetched_bytes"] > 2 * MIB and seen, "prefetch")
    assert status["prefetched_bytes"] <= MIB + 2 * MIB * status["uptime_seconds"]


def test_cache_names_its_format(share, mount):
    assert re.match(r"stoker cache 3\n", cache_files(mount(share.path), "owner")[0].read_text())
