"""What is in use below a directory that is renamed or removed."""

import os
import shutil

import pytest

from rig import MIB, make_file, make_samples

each_mode = pytest.mark.parametrize("writes", ["through", "back"])


@each_mode
def test_a_directory_that_is_renamed_while_it_is_listed_is_listed_whole(share, mount, stoker, writes):
    make_samples(share.disk, 2000, 10, classes=1)
    root = mount(share.path, "--writes", writes).path
    with os.scandir(root / "train/class0000") as entries:
        names = [next(entries).name]
        (root / "train").rename(root / "done")
        stoker("sync", root, check=True)
        names += [entry.name for entry in entries]
    assert sorted(names) == sorted(os.listdir(share.disk / "done/class0000"))


def test_a_directory_that_comes_back_is_listed_anew(share, mount):
    make_file(share.disk / "work/old.jpg", 10)
    share.set(cache_seconds=0)
    root = mount(share.path).path
    assert os.listdir(root / "work") == ["old.jpg"]
    shutil.rmtree(share.disk / "work")
    assert os.listdir(root) == []
    make_file(share.disk / "work/new.jpg", 10)
    assert os.listdir(root) == ["work"]
    assert os.listdir(root / "work") == ["new.jpg"]


@each_mode
@pytest.mark.parametrize("change", ["unlink", "rename", "replace"])
def test_an_open_file_outlives_changes_below_a_renamed_directory(share, mount, stoker, writes, change):
    content = make_file(share.disk / "old/cats/0001.jpg", 2 * MIB).read_bytes()
    make_file(share.disk / "spare.jpg", 10)
    root = mount(share.path, "--writes", writes, "--no-prefetch").path
    with (root / "old/cats/0001.jpg").open("rb", 0) as file:
        (root / "old").rename(root / "new")
        stoker("sync", root, check=True)
        moved = root / "new/cats/0001.jpg"
        if change == "unlink":
            moved.unlink()
        elif change == "rename":
            moved.rename(root / "kept.jpg")
        else:
            (root / "spare.jpg").rename(moved)
        stoker("sync", root, check=True)
        assert file.read() == content


def test_a_listing_stays_with_its_directory_when_another_takes_the_name(share, mount):
    make_samples(share.disk, 2000, 10, classes=1)
    root = mount(share.path).path
    with os.scandir(root / "train/class0000") as entries:
        names = [next(entries).name]
        (root / "train").rename(root / "done")
        (root / "train/class0000").mkdir(parents=True)
        assert os.listdir(root / "train/class0000") == []
        names += [entry.name for entry in entries]
    assert sorted(names) == sorted(os.listdir(share.disk / "done/class0000"))
