"""A test for each row of the table in docs/consistency.md.

Where the promise is "at once", --ttl is an hour. Where it is "within a time", the change is waited for.
"""

import os
import time

import pytest

from helpers import both_modes, drop_pages, overwrite, wait_until_reads
from rig import KIB, make_file, make_samples, make_text, replace_file, wait_for

SAMPLE = "train/cats/0001.jpg"
LONG = ("--ttl", "1h")
SHORT = ("--ttl", "500ms")


@pytest.fixture(autouse=True)
def share_caches_no_names(share):
    share.set(cache_seconds=0)


def same_size_edit(path):
    overwrite(path, b"edited")


def edit_that_hides_its_time(path):
    before = path.stat()
    overwrite(path, b"hidden")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


EDITS = [
    same_size_edit,
    edit_that_hides_its_time,
    lambda path: path.write_bytes(b"shorter"),
    lambda path: path.write_bytes(b"longer" * 40_000),
    lambda path: replace_file(path, b"replaced"),
]


def test_added_name_shows_at_the_next_lookup(share, mount):
    make_file(share.disk / SAMPLE, 10)
    directory = mount(share.path, *LONG).path / "train/cats"
    assert os.listdir(directory) == ["0001.jpg"]
    assert not (directory / "0002.jpg").exists()
    make_file(share.disk / "train/cats/0002.jpg", 10)
    assert (directory / "0002.jpg").exists()
    make_file(share.disk / "train/cats/0003.jpg", 10)
    assert len(os.listdir(directory)) == 3


def test_each_walk_sees_what_came_before_it(share, mount):
    make_samples(share.disk, 40, 10, classes=40)
    root = mount(share.path, *LONG).path
    for added in range(3):
        assert sum(len(files) for _, _, files in os.walk(root)) == 40 * (added + 1)
        for directory in (share.disk / "train").iterdir():
            (directory / f"new{added}.jpg").touch()


def test_a_walk_from_the_top_is_no_part_of_one_that_began_below(share, mount):
    share.set(latency_ms=0)
    make_samples(share.disk, 20, 10, classes=20)
    root = mount(share.path, *LONG).path
    classes = sorted(os.listdir(root / "train"))
    time.sleep(0.05)  # ends that walk
    os.listdir(root / "train" / classes[0])
    time.sleep(0.01)
    for name in classes:
        (share.disk / "train" / name / "new.jpg").touch()
    os.listdir(root / "train")
    assert [len(os.listdir(root / "train" / name)) for name in classes[1:]] == [2] * 19


def test_added_name_shows_within_the_ttl_when_read_only(share, mount):
    root = mount(share.path, "--read-only", *SHORT).path
    assert os.listdir(root) == []
    assert not (root / "late").exists()
    (share.disk / "late").touch()
    time.sleep(0.5)
    assert (root / "late").exists()
    assert os.listdir(root) == ["late"]


@both_modes
def test_repointed_link_shows_within_the_ttl(share, mount, mode):
    (share.disk / "latest").symlink_to("one")
    root = mount(share.path, *mode, *SHORT).path
    assert os.readlink(root / "latest") == "one"
    (share.disk / "next").symlink_to("two")
    (share.disk / "next").replace(share.disk / "latest")
    time.sleep(0.5)
    assert os.readlink(root / "latest") == "two"


@pytest.mark.parametrize("name", ["config.json", "train.log", "notes.xyz", "model.safetensors", "table.npy"])
def test_change_shows_at_the_next_open(share, mount, name):
    real = make_file(share.disk / name, 100 * KIB)
    path = mount(share.path, *LONG).path / name
    for edit in EDITS:
        assert path.read_bytes() == real.read_bytes()
        edit(real)
    assert path.read_bytes() == real.read_bytes()


@pytest.mark.parametrize(
    ("names", "ttl", "promise"),
    [(("config.json", "train.log", "notes.xyz"), LONG, 1), (("model.safetensors", "table.npy"), SHORT, 0.5)],
)
def test_change_shows_in_time_when_read_only(share, mount, names, ttl, promise):
    edits = {f"{index}/{name}": edit for name in names for index, edit in enumerate(EDITS)}
    for name in edits:
        make_file(share.disk / name, 100 * KIB)
    root = mount(share.path, "--read-only", *ttl).path
    for name, edit in edits.items():
        assert (root / name).read_bytes() == (share.disk / name).read_bytes()
        edit(share.disk / name)
    time.sleep(promise)
    for name in edits:
        assert (root / name).read_bytes() == (share.disk / name).read_bytes(), name


@both_modes
def test_removed_or_replaced_sample_shows_within_the_ttl(share, mount, mode):
    replaced, removed = make_samples(share.disk, 2, 1000, classes=1)
    root = mount(share.path, *mode, *SHORT).path
    for name in os.listdir((root / removed).parent):
        (root / removed).with_name(name).read_bytes()
    replace_file(share.disk / replaced, b"new")
    (share.disk / removed).unlink()
    time.sleep(0.5)
    assert (root / replaced).read_bytes() == b"new"
    assert not (root / removed).exists()


@both_modes
def test_sweep_finds_an_edit_in_place(share, mount, mode):
    real = make_file(share.disk / SAMPLE, 1000)
    daemon = mount(share.path, *mode, *SHORT)
    with (daemon.path / SAMPLE).open("rb", buffering=0) as file:
        file.read()
        overwrite(real, b"edited")
        wait_for(lambda: os.pread(file.fileno(), 6, 0) == b"edited", "the sweep")
    assert daemon.status()["sweep_seconds"] == 0.5


@both_modes
def test_warm_samples_cost_the_source_nothing(share, mount, mode):
    names = make_samples(share.disk, 50, 1000)
    root = mount(share.path, *mode, *LONG, "--no-prefetch").path
    for _ in range(2):
        share.reset()
        for name in names:
            (root / name).read_bytes()
            drop_pages(root / name)
    assert share.counters().opens == share.counters().getattrs == 0


@both_modes
def test_ttl_zero_checks_at_every_open(share, mount, mode):
    real = make_file(share.disk / SAMPLE, 100 * KIB)
    path = mount(share.path, *mode, "--ttl", "0").path / SAMPLE
    for edit in EDITS:
        path.read_bytes()
        edit(real)
        assert path.read_bytes() == real.read_bytes()


@pytest.mark.parametrize("flags", [("--immutable",), ("--read-only", *LONG), LONG], ids=str)
def test_refresh_shows_every_change(share, mount, stoker, flags):
    names = make_samples(share.disk, len(EDITS) + 1, 100 * KIB, classes=2)
    root = mount(share.path, *flags).path
    old = {name: (root / name).read_bytes() for name in names}
    assert len(os.listdir(root / "train")) == 2
    for name, edit in zip(names, EDITS, strict=False):
        edit(share.disk / name)
    (share.disk / names[-1]).unlink()
    make_file(share.disk / "train/added/0.jpg", 1)
    assert {name: (root / name).read_bytes() for name in names} == old

    stoker("refresh", root, check=True)
    for name in names[:-1]:
        assert (root / name).read_bytes() == (share.disk / name).read_bytes(), name
    assert not (root / names[-1]).exists()
    assert len(os.listdir(root / "train")) == 3


def test_immutable_checks_only_on_refresh(share, mount, stoker):
    real = make_file(share.disk / "config.json", 100)
    path = mount(share.path, "--immutable", "--ttl", "0").path / "config.json"
    old = path.read_bytes()
    real.write_bytes(b"new")
    share.reset()
    time.sleep(1.1)
    assert path.read_bytes() == old
    assert share.counters().round_trips == 0
    stoker("refresh", path, check=True)
    assert path.read_bytes() == b"new"
    assert stoker("refresh", path.with_name("never-there")).returncode == 1


@pytest.mark.parametrize("flags", [(), ("--read-only",), ("--immutable",)], ids=str)
def test_new_mount_checks_before_first_use(share, mount, flags):
    names = make_samples(share.disk, len(EDITS), 100 * KIB, classes=1)
    first = mount(share.path, *flags)
    for name, edit in zip(names, EDITS, strict=True):
        (first.path / name).read_bytes()
        edit(share.disk / name)
    first.stop()
    root = mount(share.path, *flags, cache=first.cache).path
    for name in names:
        assert (root / name).read_bytes() == (share.disk / name).read_bytes()


@both_modes
def test_swapped_directory_shows_within_the_ttl(share, mount, mode):
    make_file(share.disk / SAMPLE, 100)
    new = make_file(share.disk / "next/cats/0001.jpg", 200).read_bytes()
    root = mount(share.path, *mode, *SHORT).path
    assert len((root / SAMPLE).read_bytes()) == 100
    (share.disk / "train").rename(share.disk / "old")
    (share.disk / "next").rename(share.disk / "train")
    time.sleep(0.5)
    assert (root / SAMPLE).read_bytes() == new


@both_modes
def test_hard_links_change_together(share, mount, stoker, mode):
    real = make_file(share.disk / "a/0001.jpg", 100)
    (share.disk / "b").mkdir()
    os.link(real, share.disk / "b/0001.jpg")
    root = mount(share.path, *mode, *LONG).path
    assert os.listdir(root / "a") == os.listdir(root / "b")
    (root / "a/0001.jpg").read_bytes()
    real.write_bytes(b"new")
    stoker("refresh", root / "a", check=True)
    os.listdir(root / "b")
    assert (root / "a/0001.jpg").read_bytes() == (root / "b/0001.jpg").read_bytes() == b"new"


@both_modes
@pytest.mark.parametrize("name", ["train.log", "results.jsonl"])
def test_tail_follows_a_growing_file(share, mount, mode, name):
    real = make_text(share.disk / name, 10_000)
    path = mount(share.path, *mode, *SHORT).path / name
    wait_until_reads(path, real.read_bytes())
    with path.open("rb", buffering=0) as file, real.open("ab", buffering=0) as writer:
        seen = bytearray(file.read())
        for line in range(100):
            writer.write(b"line %d\n" % line * 50)
            seen += file.read()
            time.sleep(0.015)
        wait_for(lambda: seen.extend(file.read()) or len(seen) >= real.stat().st_size, "the last lines")
    assert seen == real.read_bytes()


def test_next_open_sees_a_name_move_to_another_file(share, mount):
    old = make_file(share.disk / "epoch1.ckpt", 100)
    os.link(old, share.disk / "last.ckpt")
    root = mount(share.path, *LONG).path
    assert (root / "last.ckpt").read_bytes() == (root / "epoch1.ckpt").read_bytes()
    replace_file(share.disk / "last.ckpt", b"new")
    assert (root / "last.ckpt").read_bytes() == b"new"

    old.rename(share.disk / "kept.ckpt")
    old.write_bytes(b"newer")
    assert (root / "kept.ckpt").stat().st_size == 100
    assert (root / "epoch1.ckpt").read_bytes() == b"newer"
