"""Views while their store changes."""

import errno
import os
import shutil
import threading

import bigfile
import numpy as np
import pytest
from viewing import crash, make_store, noise, same, update

from helpers import both_modes, errno_of, overwrite
from rig import run_stoker, wait_for
from stoker import Store

HEADER = 4096


def test_a_writable_mount_shows_a_commit_at_the_next_open(share, mount):
    table = noise(50, 8)
    store = make_store(share.disk / "s", emb=table)
    root = mount(share.path).path / "s"
    inodes = set()
    for seed in range(1, 6):
        assert same(np.load(root / "emb.npy"), table)
        assert same(np.load(root / "shards/0-of-1/emb.npy"), table)
        inodes.add((root / "emb.npy").stat().st_ino)
        update(store, "emb", table, [seed], seed)
    assert len(inodes) == 5
    store.persist({"new": noise(2)})
    assert (root / "new.npy").exists()


def test_a_commit_through_the_mount_shows_at_once(share, mount):
    root = mount(share.path).path / "s"
    root.mkdir()
    assert not (root / "emb.npy").exists()
    store = Store(root)
    for rows in 3, 5, 4:
        store.persist({"emb": noise(rows)})
        assert (root / "emb.npy").stat().st_size == HEADER + 4 * rows


@pytest.mark.parametrize("listed", [False, True], ids=["by name", "listed"])
def test_a_store_made_in_a_known_directory_shows_at_the_next_lookup(share, mount, listed):
    (share.disk / "s").mkdir()
    root = mount(share.path).path / "s"
    assert not (root / "emb.npy").exists() and not (listed and os.listdir(root))
    make_store(share.disk / "s", emb=noise(3))
    assert same(np.load(root / "emb.npy"), noise(3))


def test_a_read_only_mount_shows_a_commit_within_the_ttl_or_on_refresh(share, mount):
    store = make_store(share.disk / "s", emb=noise(3))
    brief = mount(share.path, "--read-only", "--ttl", "0.3").path / "s"
    frozen = mount(share.path, "--immutable").path / "s"
    checking = mount(share.path, "--read-only", "--ttl", "0").path / "s"
    for root in brief, frozen, checking:
        assert len(np.load(root / "emb.npy")) == 3
    store.persist({"emb": noise(4)})
    assert len(np.load(checking / "emb.npy")) == 4
    wait_for(lambda: len(np.load(brief / "emb.npy")) == 4, "the new generation")
    assert len(np.load(frozen / "emb.npy")) == 3
    run_stoker("refresh", frozen, check=True)
    assert len(np.load(frozen / "emb.npy")) == 4


def test_a_store_made_anew_is_not_taken_for_the_old_one(share, mount):
    make_store(share.disk / "s", emb=noise(3))
    root = mount(share.path).path / "s"
    assert same(np.load(root / "generations/1/emb.npy"), noise(3))
    for name in "blocks", "manifests":
        shutil.rmtree(share.disk / "s" / name)
    make_store(share.disk / "s", emb=noise(3, seed=1))
    assert same(np.load(root / "generations/1/emb.npy"), noise(3, seed=1))


@both_modes
def test_an_open_view_stays_on_its_generation_through_a_compaction(share, mount, mode):
    table = noise(4096, 256)
    store = make_store(share.disk / "s", emb=table)
    update(store, "emb", table, [1, 4000])
    opened = table.copy()
    view = mount(share.path, "--ttl", "0.2", "--no-prefetch", *mode).path / "s/emb.npy"
    mapped = np.load(view, mmap_mode="r")
    assert same(mapped[0], opened[0])
    update(store, "emb", table, [2, 4000], seed=2)
    assert store.compact(keep=1)["dropped_generations"]
    wait_for(lambda: same(np.load(view, mmap_mode="r")[2], table[2]), "the new generation")
    assert same(mapped, opened)
    assert not (view.parent / "generations/2").exists()


def test_a_view_whose_files_are_deleted_gives_its_old_bytes_or_estale(share, mount):
    table = noise(4096, 256)
    store = make_store(share.disk / "s", emb=table)
    with (mount(share.path, "--no-prefetch").path / "s/emb.npy").open("rb", 0) as file:
        assert os.pread(file.fileno(), 1024, HEADER) == table[0].tobytes()
        store.persist({"emb": noise(4096, 256, seed=1)})
        store.compact(keep=1, grace_seconds=0)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for row in 0, 4000:
            try:
                assert os.pread(file.fileno(), 1024, HEADER + 1024 * row) == table[row].tobytes()
            except OSError as error:
                assert error.errno == errno.ESTALE


@pytest.mark.concurrent
def test_readers_see_whole_generations_while_commits_race_them(share, mount):
    store = make_store(share.disk / "s", emb=np.zeros((300, 256), "i4"))
    view = mount(share.path).path / "s/emb.npy"

    def commit():
        for number in range(1, 30):
            store.persist({"emb": np.full((300, 256), number, "i4")})

    committer = threading.Thread(target=commit)
    committer.start()
    seen = [0]
    while committer.is_alive():
        table = np.load(view)
        assert table.min() == table.max() >= seen[-1]
        seen.append(table[0, 0])
    assert (np.load(view) == 29).all()


def test_a_changed_block_gets_a_new_view_and_the_old_one_mixes_nothing(share, mount):
    old, new = noise(1_000_000), noise(1_000_000, seed=1)
    with bigfile.File(str(share.disk / "snap"), create=True) as file:
        file.create_from_array("x", old, Nfile=2)
    view = mount(share.path, "--no-prefetch").path / "snap/x/data.npy"
    with view.open("rb", 0) as opened:
        assert os.pread(opened.fileno(), 400, HEADER) == old[:100].tobytes()
        (share.disk / "snap/x/000001").write_bytes(new[500_000:].tobytes())
        assert same(np.load(view), np.concatenate([old[:500_000], new[500_000:]]))
        assert errno_of(lambda: os.pread(opened.fileno(), 400, HEADER + 3_000_000)) == errno.ESTALE


@pytest.mark.parametrize("writes", ["through", "back"])
def test_a_block_that_is_edited_through_the_mount_gets_a_new_view(share, mount, writes):
    rows = noise(100_000)
    with bigfile.File(str(share.disk / "snap"), create=True) as file:
        file.create_from_array("x", rows, Nfile=1)
    block = mount(share.path, "--writes", writes).path / "snap/x"
    for row in range(3):
        assert same(np.load(block / "data.npy"), rows)
        rows[row] += 1
        overwrite(block / "000000", rows[row].tobytes(), row * rows.itemsize)
        run_stoker("sync", block, check=True)
        wait_for(lambda: same(np.load(block / "data.npy"), rows), "the view to show the edit")


@both_modes
def test_open_views_survive_a_crash_of_the_daemon(share, mount, mode):
    table = noise(2048, 256)
    store = make_store(share.disk / "s", emb=table)
    with bigfile.File(str(share.disk / "snap"), create=True) as file:
        file.create_from_array("x", table)
    daemon = mount(share.path, "--no-prefetch", *mode)
    names = "s/emb.npy", "s/generations/1/shards/1-of-2/emb.npy", "snap/x/data.npy"
    whole, shard, block = (np.load(daemon.path / name, mmap_mode="r") for name in names)
    store.persist({"emb": noise(2048, 256, seed=1)})
    crash(daemon)
    assert same(whole, table) and same(shard, table[1024:]) and same(block, table)


def test_rows_that_are_not_committed_yet_survive_crashes(share, mount):
    table = noise(3000, 4)
    store = make_store(share.disk / "s", emb=table)
    daemon = mount(share.path)
    fd = os.open(daemon.path / "s/emb.npy", os.O_RDWR)
    for generation, row in enumerate([0, 2999, 1000], 1):
        table[row] = row
        os.pwrite(fd, table[row].tobytes(), HEADER + 16 * row)
        crash(daemon)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert os.pread(fd, table.nbytes, HEADER) == table.tobytes()
        assert store.generations()[-1] == generation
        if row != 1000:
            os.fsync(fd)
    os.close(fd)
    wait_for(lambda: same(store.restore()["emb"], table), "the commit at the last close")


def test_a_crash_in_the_commit_after_a_close_loses_nothing(share, mount):
    store = make_store(share.disk / "s", emb=np.zeros((4, 2)))
    daemon = mount(share.path)
    mapped = np.load(daemon.path / "s/emb.npy", mmap_mode="r+")
    mapped[1] = 1
    share.fail_call(1, calls="write", kill=daemon.status()["pid"])
    del mapped
    wait_for(lambda: store.restore()["emb"].sum() == 2, "the commit")
    assert share.counters().faults == 1


def test_rows_whose_base_has_gone_in_a_crash_are_kept(share, mount):
    store = make_store(share.disk / "s", emb=noise(100, 4))
    daemon = mount(share.path)
    fd = os.open(daemon.path / "s/emb.npy", os.O_RDWR)
    os.pwrite(fd, b"kept", HEADER)
    store.persist({"emb": noise(100, 4, seed=1)})
    store.compact(keep=1, grace_seconds=0)
    crash(daemon)
    assert errno_of(lambda: os.fsync(fd)) == errno_of(lambda: os.close(fd)) == errno.ESTALE
    (refusal,) = daemon.status()["views"]["refused"]
    assert "has gone" in daemon.status()["last_error"] and refusal["path"] == str(daemon.path / "s/emb.npy")
    assert (
        Store(refusal["kept_in"]).restore()["pages"].tobytes()[:1600] == b"kept" + noise(100, 4).tobytes()[4:]
    )
