"""Writable .npy views."""

import errno
import os
import shutil
import threading

import numpy as np
import pytest
from viewing import make_store, noise, same, update

from helpers import errno_of
from rig import run_stoker, wait_for
from stoker import Store

HEADER = 4096


def newest(share, name="emb"):
    return Store(share.disk / "s").restore()[name]


def generations(share):
    return Store(share.disk / "s").generations()


@pytest.mark.parametrize("writes", ["through", "back", "collective"])
def test_a_flush_commits_the_changed_rows_alone(share, mount, writes):
    table = noise(20_000, 100)
    make_store(share.disk / "s", emb=table, other=noise(3))
    view = mount(share.path, "--writes", writes).path / "s/emb.npy"
    mapped = np.load(view, mmap_mode="r+")
    for seed in 1, 2:
        rows = np.random.default_rng(seed).choice(len(table), 200, replace=False)
        mapped[rows] = table[rows] = noise(200, 100, seed=seed)
        share.reset()
        mapped.flush()
        assert share.counters().bytes_written <= 1.2 * table[rows].nbytes
        assert generations(share)[-1] == seed + 1 and same(newest(share), table)
        assert same(np.load(view), table) and same(mapped, table)
    assert same(newest(share, "other"), noise(3)) and Store(share.disk / "s").verify()["ok"]


def test_the_last_close_commits_and_the_name_never_shows_the_old_rows_meanwhile(share, mount):
    table = noise(100, 7)
    make_store(share.disk / "s", emb=table)
    view = mount(share.path).path / "s/emb.npy"
    share.set(latency_ms=2)
    for row in range(4):
        mapped = np.load(view, mmap_mode="r+")
        mapped[row] = table[row] = row
        del mapped
        assert same(np.load(view), table)
    wait_for(lambda: same(newest(share), table), "the commit")


@pytest.mark.parametrize("command", ["sync", "unmount"])
def test_sync_and_unmount_wait_for_the_commit(share, mount, command):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[1] = 1
    share.set(latency_ms=5)
    del mapped
    run_stoker(command, daemon.path, check=True)
    assert newest(share).sum() == 2


def test_writing_the_same_values_commits_nothing(share, mount):
    make_store(share.disk / "s", emb=noise(100, 7))
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[:] = noise(100, 7)
    mapped.flush()
    assert generations(share) == [1] and daemon.status()["views"]["uncommitted_bytes"] == 0


def test_a_row_that_is_changed_back_is_committed_again(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    mapped = np.load(mount(share.path).path / "s/emb.npy", mmap_mode="r+")
    for value in 1, 0:
        mapped[2] = value
        mapped.flush()
        assert newest(share).sum() == 2 * value


@pytest.mark.parametrize("shape", [(), (5000,), (700, 3), (7, 3000), (2, 600_000)], ids=str)
def test_seeded_writes_of_any_range_match_a_model(share, mount, shape):
    make_store(share.disk / "s", emb=noise(*shape))
    model = bytearray(noise(*shape).tobytes())
    view = mount(share.path).path / "s/emb.npy"
    random = np.random.default_rng(len(model))
    for flags in os.O_RDWR, os.O_WRONLY:
        fd = os.open(view, flags)
        for step in range(1, 41):
            offset = int(random.integers(len(model)))
            data = random.bytes(min(int(2 ** random.uniform(0, 15)), len(model) - offset))
            model[offset : offset + len(data)] = data
            assert os.pwrite(fd, data, HEADER + offset) == len(data)
            if step % 7 == 0 and flags == os.O_RDWR:
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                assert os.pread(fd, len(model), HEADER) == bytes(model)
            if step % 10 == 0:
                os.fsync(fd)
                assert newest(share).tobytes() == bytes(model)
        os.close(fd)


def test_a_long_chain_of_flushes_is_compacted_on_the_way(share, mount):
    table = noise(500, 16)
    make_store(share.disk / "s", emb=table)
    mapped = np.load(mount(share.path).path / "s/emb.npy", mmap_mode="r+")
    for step in range(40):
        rows = slice(None) if step in (36, 37) else step
        mapped[rows] = table[rows] = step
        mapped.flush()
    assert same(newest(share), table) and Store(share.disk / "s").verify()["ok"]


def test_the_header_and_the_size_cannot_change(share, mount):
    make_store(share.disk / "s", emb=np.zeros(8, "u1"))
    view = mount(share.path).path / "s/emb.npy"
    whole = view.read_bytes()
    with view.open("r+b", 0) as file:
        assert errno_of(lambda: os.pwrite(file.fileno(), b"<f4", 21)) == errno.EPERM
        assert errno_of(lambda: os.pwrite(file.fileno(), b"more", len(whole))) == errno.EFBIG
        assert errno_of(lambda: file.truncate(HEADER)) == errno.EPERM
        assert os.pread(file.fileno(), 2 * HEADER, 0) == whole
        file.write(whole[:-1] + b"\x07")
        os.fsync(file)
    assert list(newest(share)) == [0] * 7 + [7]


def test_readers_keep_their_generation_and_writers_share_a_draft(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    view = mount(share.path).path / "s/emb.npy"
    before = np.load(view, mmap_mode="r")
    one = np.load(view, mmap_mode="r+")
    one[0] = 1
    one.flush()
    between = np.load(view, mmap_mode="r")
    other = np.load(view, mmap_mode="r+")
    one[1], other[2] = 2, 3
    assert same(one, other)
    other.flush()
    assert [table[:, 0].tolist() for table in (before, between, newest(share))] == [
        [0, 0, 0, 0],
        [1, 0, 0, 0],
        [1, 2, 3, 0],
    ]


@pytest.mark.concurrent
def test_drafts_of_other_tensors_and_other_shards_do_not_conflict(share, mount):
    make_store(share.disk / "s", emb=np.zeros((9, 2)), bias=np.zeros(3))
    root = mount(share.path).path / "s"
    names = ["bias.npy", *(f"shards/{k}-of-3/emb.npy" for k in range(3))]

    def train(name):
        for _ in range(4):
            mapped = np.load(root / name, mmap_mode="r+")
            mapped[1] += 1
            mapped.flush()

    threads = [threading.Thread(target=train, args=[name]) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert newest(share)[:, 0].tolist() == [0, 4, 0] * 3 and newest(share, "bias").tolist() == [0, 4, 0]


def test_a_compaction_is_no_conflict(share, mount):
    table = noise(100, 7)
    store = make_store(share.disk / "s", emb=table)
    update(store, "emb", table, [3])
    mapped = np.load(mount(share.path).path / "s/emb.npy", mmap_mode="r+")
    mapped[5] = table[5] = 1
    store.compact(keep=1)
    mapped.flush()
    assert same(newest(share), table)


def test_rows_are_committed_after_a_compaction_has_deleted_their_base(share, mount, stoker):
    table = noise(2000, 7)
    store = make_store(share.disk / "s", emb=table)
    update(store, "emb", table, [3])
    daemon = mount(share.path, "--no-prefetch", "--cache-size", "0", "--memory", "1")
    with (daemon.path / "s/emb.npy").open("r+b", 0) as file:
        table.view("u1").flat[4095] ^= 1
        os.pwrite(file.fileno(), table.tobytes()[:4096], HEADER)
        store.compact(keep=1, grace_seconds=0)
        stoker("refresh", daemon.path / "s", check=True)
        os.fsync(file.fileno())
    assert same(newest(share), table)


def the_refusal(daemon):
    (refusal,) = wait_for(lambda: daemon.status()["views"]["refused"], "a refusal")
    kept = Store(refusal["kept_in"]).restore()
    assert refusal["rows"] == len(kept["rows"]) and refusal["path"] == str(daemon.path / "s/emb.npy")
    return refusal, kept


@pytest.mark.parametrize("ending", ["flush", "close"])
def test_rows_on_a_stale_base_are_refused_and_kept(share, mount, ending):
    table = noise(100, 7)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[[4, 90]] = noise(2, 7, seed=9)
    update(store, "emb", table, [50])
    if ending == "flush":
        assert errno_of(mapped.flush) == errno_of(mapped.flush) == errno.ESTALE
        assert same(mapped[[4, 90]], noise(2, 7, seed=9))
    del mapped
    refusal, kept = the_refusal(daemon)
    assert "stale" in refusal["cause"] and refusal["kept_in"] in daemon.status()["last_error"]
    assert kept["rows"].tolist() == [4, 90] and same(kept["values"], noise(2, 7, seed=9))
    assert generations(share) == [1, 2] and same(np.load(daemon.path / "s/emb.npy"), table)

    store = Store(share.disk / "s")
    store.restore(names=[])
    store.persist(updates={"emb": (kept["rows"], kept["values"])})
    assert store.verify()["ok"] and same(newest(share)[[4, 90]], kept["values"])
    shutil.rmtree(refusal["kept_in"])
    assert daemon.status()["views"]["refused"] == []


def test_a_draft_does_not_land_in_a_store_that_was_made_anew(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[1] = 1
    for name in "blocks", "manifests":
        shutil.rmtree(share.disk / "s" / name)
    make_store(share.disk / "s", emb=np.full((4, 2), 5.0))
    assert errno_of(mapped.flush) == errno.ESTALE
    assert (newest(share) == 5).all() and 1 in the_refusal(daemon)[1]["rows"]


def test_a_full_share_fails_the_flush_and_a_later_one_succeeds(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    mapped = np.load(mount(share.path).path / "s/emb.npy", mmap_mode="r+")
    mapped[1] = 1
    share.set(space=0)
    assert errno_of(mapped.flush) == errno.ENOSPC and generations(share) == [1]
    share.heal()
    mapped.flush()
    assert newest(share).sum() == 2


def test_rows_that_the_share_will_not_take_are_kept_on_the_node(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[1] = 1
    share.set(write_errno=errno.EDQUOT)
    del mapped
    refusal, kept = the_refusal(daemon)
    assert refusal["kept_in"].startswith(str(daemon.cache)) and "quota" in refusal["cause"]
    assert kept["rows"].tolist() == [1] and kept["values"].tolist() == [[1, 1]]


def test_a_failure_at_any_step_leaves_the_old_generation_or_the_new(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2)))
    view = mount(share.path).path / "s/emb.npy"
    for step in range(1, 100):
        old = newest(share)
        mapped = np.load(view, mmap_mode="r+")
        mapped[1] = step
        share.reset()
        share.fail_call(step, calls="changes")
        try:
            mapped.flush()
        except OSError:
            assert same(newest(share), old) or same(newest(share), mapped)
            share.heal()
            try:
                mapped.flush()
            except OSError as error:  # the commit that was thought to have failed is in its way
                assert error.errno == errno.ESTALE
        assert same(newest(share), mapped)
        del mapped
        if not share.counters().faults:
            break
    assert 5 < step < 99 and Store(share.disk / "s").verify()["ok"]
