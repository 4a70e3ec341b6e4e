"""What views hold."""

import errno
import fcntl
import json
import os
import subprocess

import bigfile
import numpy as np
import pytest
from safetensors.numpy import load_file
from viewing import data_file, digest, flip_byte, make_store, noise, same, update

from helpers import both_modes, drop_pages, errno_of
from rig import GIB, KIB, MIB, run_stoker, wait_for
from stalls import unless_stalled
from stoker import Store

HEADER = 4096


def varied():
    return {
        "emb": noise(3001, 97),
        "step": np.array(7),
        "mask": noise(9, 2) > 0.5,
        "half": noise(5, 3, 2).astype("f2"),
        "empty": np.zeros((0, 4), "i2"),
        "ids": np.arange(11, dtype="u8"),
    }


@both_modes
def test_every_view_holds_the_tensors(share, mount, mode):
    tensors = varied()
    store = make_store(share.disk / "s", **tensors)
    update(store, "emb", tensors["emb"], [0, 5, 1500, 3000])
    root = mount(share.path, *mode).path / "s"
    for name, tensor in tensors.items():
        assert same(np.load(root / f"{name}.npy"), tensor), name
    assert same(np.load(root / "emb.npy", mmap_mode="r"), tensors["emb"])
    loaded = load_file(root / "model.safetensors")
    assert loaded.keys() == tensors.keys() and all(same(loaded[name], tensors[name]) for name in tensors)


def test_views_are_the_bytes_of_an_export_on_every_mount(share, mount, scratch):
    store = make_store(share.disk / "s", **varied())
    store.export(scratch / "npy", "npy")
    store.export(scratch / "npy/model.safetensors", "safetensors")
    store.export(scratch / "npy/model.pt", "pt")
    roots = [mount(share.path).path / "s", mount(share.path, "--read-only").path / "s/generations/1"]
    for exported in (scratch / "npy").iterdir():
        assert {digest(root / exported.name) for root in roots} == {digest(exported)}, exported.name
    assert len({(root / "emb.npy").stat().st_mtime_ns for root in roots}) == 1


def test_any_range_reads_right(share, mount, scratch):
    table = noise(9000, 131)
    store = make_store(share.disk / "s", a=noise(3, 3), emb=table, z=noise(70001))
    for seed in range(3):
        update(store, "emb", table, np.random.default_rng(seed).choice(9000, 200), seed)
    store.export(scratch / "model.safetensors", "safetensors")
    expected = (scratch / "model.safetensors").read_bytes()
    random = np.random.default_rng(0)
    fd = os.open(mount(share.path).path / "s/model.safetensors", os.O_RDONLY)
    for offset, size in zip(
        random.integers(len(expected), size=150), random.integers(300_000, size=150), strict=True
    ):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(fd, size, offset) == expected[offset : offset + size]
    os.close(fd)


def test_odd_tensor_names_have_views(share, mount):
    tensors = {name: noise(2, seed=len(name)) for name in ("a/b", "..", "a b", "größe", "x" * 1000, "100%")}
    make_store(share.disk / "s", **tensors)
    views = sorted((mount(share.path).path / "s").glob("*.npy"))
    assert sorted(np.load(view).tobytes() for view in views) == sorted(t.tobytes() for t in tensors.values())


def test_a_store_may_be_the_whole_source(share, mount):
    make_store(share.disk / "s", emb=noise(10, 3))
    assert same(np.load(mount(share.path / "s").path / "emb.npy"), noise(10, 3))


@both_modes
def test_shards_of_any_count_join_to_the_whole(share, mount, mode):
    table = noise(103, 5)
    store = make_store(share.disk / "s", emb=table, step=np.array(3))
    update(store, "emb", table, [0, 51, 102])
    shards = mount(share.path, *mode).path / "s/shards"
    for count in 1, 2, 3, 7, 8, 103, 150:
        parts = [np.load(shards / f"{k}-of-{count}/emb.npy") for k in range(count)]
        assert [len(part) for part in parts] == [
            103 * (k + 1) // count - 103 * k // count for k in range(count)
        ]
        assert same(np.concatenate(parts), table)
    both = load_file(shards / "2-of-8/model.safetensors")
    assert same(both["emb"], table[25:38]) and both["step"] == 3
    assert same(np.load(shards / f"{2**62 - 1}-of-{2**62}/emb.npy"), table[102:])
    assert sorted(os.listdir(shards / "0-of-2")) == ["emb.npy", "model.pt", "model.safetensors", "step.npy"]
    for name in "8-of-8", "0-of-0", "-1-of-2", "1-of", "1-of-2x", "a", f"1-of-{2**64}", "0-of-2/shards":
        assert not (shards / name).exists(), name


@both_modes
def test_older_generations_have_views(share, mount, mode):
    table = noise(40, 3)
    store = make_store(share.disk / "s", emb=table, gone=noise(2))
    first = table.copy()
    update(store, "emb", table, [1, 30])
    generations = mount(share.path, *mode).path / "s/generations"
    assert sorted(os.listdir(generations)) == ["1", "2"]
    assert same(np.load(generations / "1/emb.npy"), first)
    assert same(np.load(generations / "2/emb.npy"), table)
    assert same(np.load(generations / "1/shards/1-of-2/emb.npy"), first[20:])
    for name in "0", "3", "1x", "1/other.npy", "1/generations":
        assert not (generations / name).exists(), name


@both_modes
def test_blocks_that_upstream_wrote_have_a_view(share, mount, mode):
    position, ids = noise(100_000, 3), np.arange(1000, dtype="i8")
    with bigfile.File(str(share.disk / "snap"), create=True) as file:
        file.create_from_array("1/Position", position, Nfile=7)
        file.create_from_array("1/ID", ids, Nfile=1)
    root = mount(share.path, *mode).path / "snap"
    assert same(np.load(root / "1/Position/data.npy"), position)
    assert same(np.load(root / "1/ID/data.npy", mmap_mode="r"), ids)
    assert sorted(path.parent.name for path in root.rglob("*.npy")) == ["ID", "Position"]


def test_a_view_above_4_gib(share, mount):
    """Rows that a table has grown by are zeros, which take no room."""
    rows, ids, values = 5 * GIB // 1024, [3, 4 * GIB // 1024, 5 * GIB // 1024 - 1], noise(3, 256)
    store = make_store(share.disk / "s", emb=np.zeros((4, 256), "f4"), last=np.arange(5))
    store.persist(updates={"emb": (ids, values, rows)})
    root = mount(share.path).path / "s"
    table = np.load(root / "emb.npy", mmap_mode="r+")
    assert table.shape == (rows, 256) and same(table[ids], values) and not table[rows - 2].any()
    table[rows - 2] = 1
    table.flush()
    assert (store.restore(rows=slice(rows - 2, rows - 1), names="emb")["emb"] == 1).all()
    assert same(np.load(root / f"shards/{rows - 1}-of-{rows}/emb.npy"), values[2:])
    with (root / "model.safetensors").open("rb") as file:
        file.seek(-2 * KIB, os.SEEK_END)
        assert file.tell() > 4 * GIB and values[2].tobytes() in file.read()


def test_views_can_be_locked(share, mount):
    make_store(share.disk / "s", emb=noise(4))
    view = mount(share.path).path / "s/emb.npy"
    with view.open("rb") as one, view.open("rb") as other:
        fcntl.flock(one, fcntl.LOCK_EX)
        assert errno_of(lambda: fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)) == errno.EAGAIN


# Through the cache


@pytest.mark.concurrent
@pytest.mark.parametrize("name", ["emb.npy", "model.safetensors"])
def test_a_cold_view_is_fetched_once_and_ahead_and_then_is_cached(share, mount, name):
    table = noise(24 * 1024, 256)
    make_store(share.disk / "s", emb=table)
    share.set(latency_ms=2)
    daemon = mount(share.path)
    view = daemon.path / "s" / name
    assert view.read_bytes().endswith(table.tobytes())
    assert share.counters().bytes_read < 1.01 * table.nbytes
    assert daemon.status()["prefetched_bytes"] > 0
    wait_for(lambda: daemon.status()["cache_bytes"] > 0.8 * table.nbytes, "the cache to fill")
    daemon.stop()

    view = mount(share.path, cache=daemon.cache).path / "s" / name
    share.reset()
    assert view.read_bytes().endswith(table.tobytes())
    assert share.counters().bytes_read < MIB


def test_a_shard_fetches_its_own_rows_alone(share, mount):
    table = noise(32 * 1024, 256)
    make_store(share.disk / "s", emb=table)
    root = mount(share.path, "--read-only").path
    assert same(load_file(root / "s/shards/3-of-8/model.safetensors")["emb"], table[12 * 1024 : 16 * 1024])
    assert share.counters().bytes_read <= 1.1 * table.nbytes / 8


@pytest.mark.concurrent
def test_views_work_with_hardly_any_cache(share, mount):
    table = noise(12 * 1024, 256)
    make_store(share.disk / "s", emb=table)
    root = mount(share.path, "--cache-size", "0", "--memory", "4M").path
    assert same(np.load(root / "s/emb.npy"), table)


def test_a_read_only_mount_sees_no_opens_and_asks_the_source_nothing_more(share, mount):
    make_store(share.disk / "s", emb=noise(100, 4))
    daemon = mount(share.path, "--read-only")
    for _ in range(4):
        np.load(daemon.path / "s/emb.npy")
    before = daemon.status()["requests"]
    for _ in range(20):
        np.load(daemon.path / "s/emb.npy")
    after = daemon.status()["requests"]
    assert (after["open"], after["read"]) == (before["open"], before["read"])

    np.load(daemon.path / "s/emb.npy")  # which renews any check that has run out
    share.reset()
    assert same(np.load(daemon.path / "s/emb.npy"), noise(100, 4))
    with unless_stalled():
        assert share.counters().round_trips == 0


def test_warm_inspect_and_evict_take_a_view_for_its_files(share, mount):
    table = noise(2048, 256)
    make_store(share.disk / "s", emb=table, other=noise(4096, 256, seed=1))
    root = mount(share.path).path / "s"

    def cached_fraction(name):
        return json.loads(run_stoker("inspect", root / name, "--json", check=True).stdout)["cached_fraction"]

    run_stoker("warm", root / "emb.npy", check=True)
    assert cached_fraction("generations/1/emb.npy") == 1 and 0.3 < cached_fraction("shards/0-of-1") < 0.4
    share.reset()
    assert same(np.load(root / "emb.npy"), table) and share.counters().bytes_read == 0
    run_stoker("evict", root / "model.pt", check=True)
    assert cached_fraction("emb.npy") < 0.01
    assert "No such file" in run_stoker("warm", root / "missing.npy").stderr


# Damage


def test_a_damaged_chunk_is_an_error_and_a_repair_ends_that(share, mount):
    table = noise(2048, 256)
    make_store(share.disk / "s", emb=table)
    flip_byte(data_file(share.disk / "s"), MIB)
    daemon = mount(share.path)
    view = daemon.path / "s/emb.npy"
    for name in "emb.npy", "model.safetensors", "model.pt", "shards/1-of-2/emb.npy":
        assert errno_of((daemon.path / "s" / name).read_bytes) == errno.EIO
    assert "rows 1024 to 1087 of tensor 'emb'" in daemon.status()["last_error"]
    assert same(np.load(daemon.path / "s/shards/0-of-2/emb.npy"), table[:1024])
    with view.open("rb", 0) as file:
        assert os.pread(file.fileno(), KIB, HEADER + MIB - KIB) == table[1023].tobytes()
        assert errno_of(lambda: os.pread(file.fileno(), KIB, HEADER + MIB)) == errno.EIO
    flip_byte(data_file(share.disk / "s"), MIB)
    assert same(np.load(view), table)


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda path: os.truncate(path, 100 * KIB)], ids=["missing", "short"]
)
def test_a_lost_data_file_is_an_error(share, mount, harm):
    make_store(share.disk / "s", emb=noise(2048, 256))
    harm(data_file(share.disk / "s"))
    assert errno_of((mount(share.path).path / "s/emb.npy").read_bytes) == errno.EIO


def test_a_damaged_manifest_leaves_the_real_files_and_older_generations(share, mount):
    store = make_store(share.disk / "s", emb=noise(4))
    store.persist({"emb": noise(5)})
    flip_byte(share.disk / "s/manifests/2.json", 60)
    daemon = mount(share.path)
    root = daemon.path / "s"
    assert sorted(os.listdir(root)) == ["blocks", "manifests", "stoker.json"]
    assert errno_of((root / "emb.npy").read_bytes) == errno.EIO
    assert "2.json" in daemon.status()["last_error"]
    assert same(np.load(root / "generations/1/emb.npy"), noise(4))


def test_a_store_of_a_newer_format_is_refused_by_name(share, mount):
    make_store(share.disk / "s", emb=noise(4))
    (share.disk / "s/stoker.json").write_text('{"format": "stoker-store", "version": 99}')
    daemon = mount(share.path)
    assert errno_of((daemon.path / "s/emb.npy").read_bytes) == errno.EIO
    assert "version 99" in daemon.status()["last_error"]


@unless_stalled(OSError)
def test_a_hung_source_times_out_and_frees_a_killed_reader(share, mount):
    make_store(share.disk / "s", emb=noise(1024, 256))
    view = mount(share.path, "--source-timeout", "1").path / "s/emb.npy"
    patient = mount(share.path).path / "s/emb.npy"
    view.stat(), patient.stat()
    share.set(hang="reads", only="s/blocks/*")
    reader = subprocess.Popen(["cat", patient], stdout=subprocess.DEVNULL)
    assert errno_of(view.read_bytes) == errno.EIO
    reader.kill()
    reader.wait(20)
    share.heal()
    drop_pages(view)
    assert same(np.load(view), Store(share.disk / "s").restore()["emb"])
