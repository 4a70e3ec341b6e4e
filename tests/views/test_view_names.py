"""Where views show, and what can be done to their names."""

import errno
import os
import shutil
import subprocess

import bigfile
import numpy as np
import pytest
from viewing import make_store, noise, same

from helpers import as_user, both_modes, errno_of
from rig import make_file, run_stoker
from stoker import Store

REAL = ["blocks", "manifests", "stoker.json"]
ALICE, BOB = 61001, 61002


def make_block(path, array):
    with bigfile.File(str(path.parent), create=True) as file:
        file.create_from_array(path.name, array, Nfile=2)


def make_graph(path):
    run_stoker("partition", "-", path, "--parts", 2, input="0 1\n1 2\n2 3\n", check=True)


@both_modes
def test_views_are_listed_but_not_generations_or_shards(share, mount, mode):
    make_store(share.disk / "s", a=noise(3), b=noise(300, 1000))
    root = mount(share.path, *mode).path / "s"
    assert sorted(os.listdir(root)) == sorted([*REAL, "a.npy", "b.npy", "model.pt", "model.safetensors"])
    assert sorted(path.name for path in root.rglob("*.npy")) == ["a.npy", "b.npy"]
    assert os.listdir(root / "shards") == []


def test_no_list_views_leaves_them_to_be_found_by_name(share, mount):
    make_store(share.disk / "s", a=noise(3))
    make_block(share.disk / "snap/x", noise(10))
    root = mount(share.path, "--no-list-views").path
    assert sorted(os.listdir(root / "s")) == REAL and "data.npy" not in os.listdir(root / "snap/x")
    assert same(np.load(root / "s/a.npy"), noise(3)) and same(np.load(root / "snap/x/data.npy"), noise(10))


@both_modes
def test_a_graph_shows_the_files_of_its_export(share, mount, scratch, mode):
    make_graph(share.disk / "g")
    Store(share.disk / "g").export(scratch / "plain", "pyg")
    root = mount(share.path, *mode).path / "g"
    exported = [
        path.relative_to(scratch / "plain") for path in (scratch / "plain").rglob("*") if path.is_file()
    ]
    assert len(exported) >= 5
    for name in exported:
        assert (root / name).read_bytes() == (scratch / "plain" / name).read_bytes()
        assert (root / "generations/1" / name).read_bytes() == (root / name).read_bytes()
    assert os.listdir(root).count("part_1") == 1
    assert sorted(os.listdir(root / "part_1")) == sorted(os.listdir(scratch / "plain/part_1"))
    assert not (root / "part_2").exists() and not (root / "shards/0-of-1/part_0").exists()


@both_modes
def test_a_view_hides_a_real_file_in_a_store_alone(share, mount, mode):
    make_store(share.disk / "s", a=noise(3))
    make_block(share.disk / "snap/x", noise(10))
    for name in "s/a.npy", "s/mine.npy", "snap/x/data.npy":
        np.save(share.disk / name, np.arange(4))
    root = mount(share.path, *mode).path
    for _ in "by name", "after a listing":
        assert same(np.load(root / "s/a.npy"), noise(3))
        assert same(np.load(root / "s/mine.npy"), np.arange(4))
        assert same(np.load(root / "snap/x/data.npy"), np.arange(4))
        assert os.listdir(root / "s").count("a.npy") == os.listdir(root / "snap/x").count("data.npy") == 1


def test_a_new_tensor_hides_a_file_that_the_kernel_remembers(share, mount):
    root = mount(share.path).path / "s"
    store = make_store(root, a=noise(3))
    np.save(root / "b.npy", np.arange(4))
    store.persist({"b": noise(5)})
    assert same(np.load(root / "b.npy"), noise(5))


def test_files_that_only_share_a_name_make_no_store_or_block(share, mount):
    for name in "stoker.json", "header", "000000":
        (share.disk / name).write_text("mine")
    root = mount(share.path).path
    assert sorted(os.listdir(root)) == ["000000", "header", "stoker.json"]
    np.save(root / "data.npy", np.arange(3))
    assert same(np.load(root / "data.npy"), np.arange(3))


REMOVERS = {
    "rm": lambda path: subprocess.run(["rm", "-r", path], check=True, stdin=subprocess.DEVNULL),
    "rmtree": shutil.rmtree,
    "find": lambda path: subprocess.run(["find", path, "-delete"], check=True),
}


@pytest.mark.parametrize("remover", REMOVERS)
@pytest.mark.parametrize("flags", [(), ("--no-list-views",)], ids=["listed", "unlisted"])
def test_stores_and_blocks_can_be_removed(share, mount, remover, flags):
    store = make_store(share.disk / "all/s", a=noise(3))
    store.persist({"b": noise(300, 1000)})
    make_graph(share.disk / "all/g")
    make_block(share.disk / "all/snap/x", noise(10))
    shutil.copytree(mount(share.path).path / "all", share.disk / "copy")  # which has the views as real files
    root = mount(share.path, *flags).path
    for name in "all", "copy":
        REMOVERS[remover](root / name)
    assert os.listdir(share.disk) == []


COPIERS = {
    "cp": lambda source, target: subprocess.run(["cp", "-a", source, target], check=True),
    "copytree": shutil.copytree,
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("writes", ["through", "back"])
def test_a_copy_within_the_mount_is_a_store_whose_views_do_not_go_stale(share, mount, copier, writes):
    make_store(share.disk / "all/s", a=noise(3))
    make_graph(share.disk / "all/g")
    make_block(share.disk / "all/snap/x", noise(10))
    root = mount(share.path, "--writes", writes).path
    COPIERS[copier](root / "all", root / "copy")
    run_stoker("sync", root, check=True)
    Store(root / "copy/s").persist({"a": noise(5)})
    assert same(np.load(root / "copy/s/a.npy"), noise(5)) and same(
        np.load(share.disk / "copy/s/a.npy"), noise(3)
    )
    assert same(np.load(root / "copy/snap/x/data.npy"), noise(10))


def test_an_emptied_store_is_a_plain_directory(share, mount):
    make_store(share.disk / "s", a=noise(3))
    root = mount(share.path).path / "s"
    subprocess.run(["rm", "-r", *sorted(root.iterdir(), key=lambda path: path.name not in REAL)], check=True)
    assert os.listdir(root) == [] and not (root / "a.npy").exists()
    np.save(root / "a.npy", np.arange(2))
    assert os.listdir(share.disk / "s") == ["a.npy"]


def test_a_view_cannot_be_moved_or_replaced(share, mount):
    make_store(share.disk / "s", a=noise(3))
    root = mount(share.path).path / "s"
    (root / "notes").write_text("mine")
    for change in (
        lambda: (root / "a.npy").rename(root / "b.npy"),
        lambda: (root / "notes").rename(root / "a.npy"),
        lambda: os.link(root / "a.npy", root / "b.npy"),
        lambda: os.truncate(root / "a.npy", 0),
        lambda: np.save(root / "a.npy", noise(3)),
        (root / "shards/0-of-2/new").touch,
        (root / "generations/2").mkdir,
    ):
        assert errno_of(change) == errno.EPERM
    for name in "model.pt", "generations/1/a.npy":
        assert errno_of(lambda name=name: (root / name).open("r+b")) == errno.EACCES
        assert os.access(root / name, os.R_OK) and not os.access(root / name, os.W_OK)
    (root / "a.npy").unlink()
    assert same(np.load(root / "a.npy"), noise(3))
    assert sorted(os.listdir(share.disk / "s")) == sorted([*REAL, "notes"])


def test_an_open_view_follows_its_store_to_another_name(share, mount):
    table = noise(2048, 256)
    make_store(share.disk / "s", emb=table)
    root = mount(share.path, "--no-prefetch").path
    mapped = np.load(root / "s/emb.npy", mmap_mode="r")
    assert same(mapped[0], table[0])
    (root / "s").rename(root / "t")
    assert same(mapped, table) and same(np.load(root / "t/emb.npy"), table)


@both_modes
@pytest.mark.parametrize("listed", [False, True], ids=["by name", "listed"])
def test_other_directories_cost_no_more_calls_for_names_like_a_view(share, mount, mode, listed):
    def calls(suffix, name):
        root = mount(share.path, "--no-prefetch", *mode).path / suffix
        root.stat()
        share.reset()
        for index in range(20):
            if listed:
                os.listdir(root / str(index))
            (root / f"{index}/{name}.{suffix}").stat()
            assert not (root / f"{index}/missing.{suffix}").exists()
        return share.counters().round_trips

    for suffix in "npy", "npz":
        for index in range(20):
            make_file(share.disk / f"{suffix}/{index}/data.{suffix}", 100)
    # Listings in the background make the counts differ, but a call for each directory would show every time.
    assert any(calls("npy", "data") < calls("npz", "data") + 20 for _ in range(5))


def can(user, *command):
    return subprocess.run([*as_user(user), *command], capture_output=True, check=False).returncode == 0


@both_modes
def test_other_users_get_no_view_of_what_the_source_refuses_them(share, mount, mode):
    for name in "data", "manifest":
        make_store(share.disk / name, emb=noise(300, 1000), small=noise(3))
    make_block(share.disk / "snap/x", noise(10))
    secrets = [
        *(path for path in (share.disk / "data/blocks").glob("*/000000") if path.stat().st_size > 1000),
        share.disk / "manifest/manifests/1.json",
        share.disk / "snap/x/000001",
    ]
    subprocess.run(["setfacl", "-m", f"u:{BOB}:-", *secrets], check=True)
    root = mount(share.path, "--allow-other", *mode).path
    for name in "data/emb.npy", "data/model.pt", "manifest/emb.npy", "snap/x/data.npy":
        (root / name).read_bytes()
        assert can(ALICE, "cat", root / name) and not can(BOB, "cat", root / name), name
    assert can(BOB, "cat", root / "data/small.npy")
    listed = subprocess.run(
        [*as_user(BOB), "ls", root / "manifest"], capture_output=True, text=True, check=True
    )
    assert listed.stdout.split() == REAL


def test_other_users_write_views_in_their_own_name(share, mount):
    make_store(share.disk / "s", emb=np.zeros((4, 2), "u1"))
    subprocess.run(["chown", "-R", f"{ALICE}:{ALICE}", share.disk / "s"], check=True)
    view = mount(share.path, "--allow-other").path / "s/emb.npy"
    write = ["dd", "if=/dev/urandom", f"of={view}", "bs=8", "count=1", "seek=512", "conv=notrunc,fsync"]
    assert not can(BOB, *write) and can(ALICE, *write)
    assert Store(share.disk / "s").generations() == [1, 2]
    assert {path.stat().st_uid for path in (share.disk / "s").rglob("*")} == {ALICE}
