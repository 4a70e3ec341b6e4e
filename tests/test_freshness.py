"""A test for each row of the table in docs/consistency.md.

Where the promise is "at once", --ttl is an hour. Where it is "within a time", the change is waited for.
"""

import errno
import fcntl
import mmap
import os
import time

import pytest

from helpers import both_modes, drop_pages, errno_of, overwrite, wait_until_reads
from rig import KIB, make_file, make_samples, make_text, replace_file, wait_for
from stalls import unless_stalled

SAMPLE = "train/cats/0001.jpg"
LARGE_SET = 1100
LONG = ("--ttl", "1h")
SHORT = ("--ttl", "500ms")
stable_modes = pytest.mark.parametrize(
    "mode", [("--stable", "train"), ("--read-only",)], ids=["stable", "read-only"]
)


@pytest.fixture(autouse=True)
def share_caches_no_names(share):
    share.set(cache_seconds=0)


def list_tree(root):
    return sum(len(files) for _, _, files in os.walk(root))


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


@pytest.mark.parametrize(
    "name", ["config.json", "train.log", "model.pt", "results.csv", "z.zarr/0.0", SAMPLE]
)
@pytest.mark.parametrize(
    "client",
    [{}, {"cache_seconds": 30}, {"cache_seconds": 30, "close_to_open": False, "listing_attributes": False}],
    ids=["exact", "caching", "keeps attributes across opens"],
)
def test_change_shows_at_the_next_open(share, mount, name, client):
    share.set(**client)
    real = make_file(share.disk / name, 100 * KIB)
    path = mount(share.path, *LONG).path / name
    # Such a client finds no other file under a name that it has cached.
    for edit in EDITS[:-1] if "close_to_open" in client else EDITS:
        assert path.read_bytes() == real.read_bytes()
        edit(real)
    assert path.read_bytes() == real.read_bytes()


def test_stat_is_as_right_as_a_coherent_share(share, mount):
    real = make_file(share.disk / SAMPLE, 10)
    path = mount(share.disk, *LONG).path / SAMPLE
    assert path.stat().st_size == 10
    real.write_bytes(b"x")
    assert path.stat().st_size == 1
    real.unlink()
    assert not path.exists()
    real.mkdir()
    assert os.listdir(path) == []
    real.rmdir()
    path.write_bytes(b"a file again")
    assert real.read_bytes() == b"a file again"


def create_exclusively(path):
    os.close(os.open(path, os.O_CREAT | os.O_EXCL))


@pytest.mark.parametrize("cache_seconds", [0, 30])
@pytest.mark.parametrize("take", [os.mkdir, create_exclusively, lambda path: os.symlink("holder", path)])
@pytest.mark.parametrize("by_rename", [False, True])
def test_a_released_name_is_free_at_once(share, mount, cache_seconds, take, by_rename):
    share.set(cache_seconds=cache_seconds)
    path, real = mount(share.path, *LONG).path / "job.lock", share.disk / "job.lock"
    take(real)
    assert errno_of(lambda: take(path)) == errno.EEXIST
    time.sleep(0.02)  # so that a rename shows in the ctime
    if by_rename:
        real.rename(share.disk / "done")
    else:
        (os.rmdir if take is os.mkdir else os.unlink)(real)
    take(path)
    assert os.path.lexists(real)


def test_a_lock_shows_what_its_last_holder_wrote(share, mount):
    share.set(cache_seconds=30)
    real = make_file(share.disk / "results.csv", 100)
    with (mount(share.path, *LONG).path / real.name).open("rb", buffering=0) as file:
        file.read()
        real.write_bytes(b"one more row")
        fcntl.flock(file, fcntl.LOCK_SH)
        assert os.pread(file.fileno(), 100, 0) == b"one more row"


@pytest.mark.parametrize("use", ["read", "map", "size", "append"])
def test_and_so_it_does_in_a_file_that_this_node_is_writing(share, mount, use):
    share.set(cache_seconds=30)
    real = share.disk / "runs.db"
    with (mount(share.path, *LONG).path / real.name).open("a+b", buffering=0) as file:
        file.write(b"old")
        with mmap.mmap(file.fileno(), 3, prot=mmap.PROT_READ) as mapped:
            assert mapped[:] == os.pread(file.fileno(), 100, 0) == b"old"
            real.write_bytes(b"newer")
            fcntl.lockf(file, fcntl.LOCK_SH)
            fcntl.lockf(file, fcntl.LOCK_EX)
            if use == "read":
                assert os.pread(file.fileno(), 100, 0) == b"newer"
            elif use == "map":
                assert mapped[:] == b"new"
            elif use == "size":
                assert os.fstat(file.fileno()).st_size == 5
            else:
                file.write(b"!")
                assert real.read_bytes() == os.pread(file.fileno(), 100, 0) == b"newer!"


def test_a_warm_open_costs_what_the_shares_own_does(share, mount):
    share.set(cache_seconds=30, latency_ms=0)
    names = make_samples(share.disk, 40, 1000, classes=1)
    root = mount(share.path, "--no-prefetch").path
    for pause in 0, 1.1:  # the second time the kernel has to look each name up again
        time.sleep(pause)
        share.reset()
        for name in names:
            (root / name).read_bytes()
    counters = share.counters()
    assert (counters.opens, counters.bytes_read) == (len(names), 0)
    with unless_stalled():
        assert counters.round_trips < 1.5 * len(names)


def test_a_client_that_drops_its_pages_at_each_open_is_asked_for_attributes_too(share, mount):
    share.set(cache_seconds=30, close_to_open=False, listing_attributes=False, latency_ms=0)
    real = make_file(share.disk / "table.csv", 100)
    first = mount(share.path)
    for daemon in first, None:
        path = (daemon or mount(share.path, cache=first.cache)).path / real.name
        for step in range(5):
            overwrite(real, b"%d" % step)
            assert path.read_bytes() == real.read_bytes()
        first.stop()


@stable_modes
def test_a_stable_file_shows_its_change_within_a_second(share, mount, mode):
    share.set(cache_seconds=30, listing_attributes=False)
    kinds = ["json", "csv", "jpg", "safetensors"]
    edits = {f"train/{index}.{kind}": edit for kind in kinds for index, edit in enumerate(EDITS)}
    for name in edits:
        make_file(share.disk / name, 100 * KIB)
    root = mount(share.path, *mode, *LONG).path
    for name, edit in edits.items():
        assert (root / name).read_bytes() == (share.disk / name).read_bytes()
        edit(share.disk / name)
    time.sleep(1)
    assert list_tree(root) == len(edits)
    for name in edits:
        assert (root / name).read_bytes() == (share.disk / name).read_bytes(), name


@stable_modes
def test_every_file_of_a_large_set_shows_its_change_within_the_ttl(share, mount, mode):
    share.set(latency_ms=0)
    names = make_samples(share.disk, LARGE_SET, 100)
    root = mount(share.path, *mode, "--ttl", "2s").path
    assert list_tree(root) == LARGE_SET
    for name in names:
        (root / name).read_bytes()
        same_size_edit(share.disk / name)
    time.sleep(2)
    assert [name for name in names if not (root / name).read_bytes().startswith(b"edited")] == []


@stable_modes
def test_the_size_of_a_directory_alone_makes_no_large_set(share, mount, mode):
    share.set(cache_seconds=30, latency_ms=0, directory_sums=True)
    make_file(share.disk / "train/model.safetensors", 1024 * KIB)
    real = make_file(share.disk / "train/config.json", 10)
    path = mount(share.path, *mode, *LONG).path / "train/config.json"
    path.read_bytes()
    real.write_bytes(b"new")
    time.sleep(1)
    assert path.read_bytes() == b"new"


@stable_modes
def test_the_odd_file_in_a_large_set_is_no_part_of_it(share, mount, mode):
    share.set(cache_seconds=30, latency_ms=0)
    make_samples(share.disk, LARGE_SET, 10, classes=1)
    real = make_file(share.disk / "train/class0000/labels.csv", 10)
    root = mount(share.path, *mode, *LONG).path
    list_tree(root)
    (root / "train/class0000/labels.csv").read_bytes()
    real.write_bytes(b"new")
    time.sleep(1)
    assert (root / "train/class0000/labels.csv").read_bytes() == b"new"


@both_modes
def test_a_listing_is_renewed_where_directories_have_no_times(share, mount, mode):
    share.set(frozen_directories=True)
    make_file(share.disk / "saves/100.pt", 1)
    saves = mount(share.path, *mode, *LONG).path / "saves"
    assert os.listdir(saves) == ["100.pt"]
    make_file(share.disk / "saves/200.pt", 1)
    time.sleep(1 if mode else 0)
    assert sorted(os.listdir(saves)) == ["100.pt", "200.pt"]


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
def test_an_open_file_shows_an_edit_in_place(share, mount, mode):
    real = make_file(share.disk / SAMPLE, 1000)
    with (mount(share.path, *mode, *SHORT).path / SAMPLE).open("rb", buffering=0) as file:
        file.read()
        overwrite(real, b"edited")
        time.sleep(0.5)
        assert os.pread(file.fileno(), 6, 0) == b"edited"


@stable_modes
def test_a_warm_large_set_costs_the_source_nothing(share, mount, mode):
    share.set(cache_seconds=30, latency_ms=0)
    names = make_samples(share.disk, LARGE_SET, 100)
    root = mount(share.path, *mode, *LONG, "--no-prefetch").path
    list_tree(root)
    for _ in range(2):
        share.reset()
        for name in names:
            (root / name).read_bytes()
            drop_pages(root / name)
    assert share.counters().round_trips == 0


@pytest.mark.parametrize("flags", [(), ("--stable", "train"), ("--read-only",)], ids=str)
@unless_stalled()
def test_an_idle_mount_asks_nothing(share, mount, flags):
    names = make_samples(share.disk, 20, 100)
    root = mount(share.path, *flags, *SHORT, "--no-prefetch").path
    for name in names:
        (root / name).read_bytes()
    time.sleep(0.5)
    share.reset()
    time.sleep(2.5)
    assert share.counters().round_trips == 0


@pytest.mark.parametrize("spelling", ["train", "./train/", "{source}/train", "{mount}/train", "current"])
def test_stable_covers_its_path_and_no_other(share, mount, scratch, spelling):
    share.set(cache_seconds=30, latency_ms=0)
    names = make_samples(share.disk, 30, 100, classes=1)
    beside = make_file(share.disk / "training.csv", 10)
    (share.disk / "current").symlink_to("train")
    stable = spelling.format(source=share.path, mount=scratch / "mnt")
    root = mount(share.path, "--stable", stable, "--no-prefetch", path=scratch / "mnt").path
    for _ in range(2):
        share.reset()
        for name in names:
            (root / name).read_bytes()
    with unless_stalled():
        assert share.counters().opens == 0
    (root / beside.name).read_bytes()
    beside.write_bytes(b"new")
    assert (root / beside.name).read_bytes() == b"new"
    (root / names[0]).write_bytes(b"this node may write there")
    assert (root / names[0]).read_bytes() == (share.disk / names[0]).read_bytes()


@pytest.mark.parametrize("path", ["../elsewhere", "/etc"])
def test_stable_outside_the_source_is_refused(share, stoker, scratch, path):
    result = stoker("mount", share.path, scratch / "mnt", "--stable", path)
    assert result.returncode != 0
    assert f"{path}: --stable needs a path inside the source" in result.stderr
    assert not os.path.ismount(scratch / "mnt")


@unless_stalled()
def test_reload_takes_stable_from_the_config_file(share, mount, stoker, scratch):
    names = make_samples(share.disk, 5, 100, classes=1, split="my data")
    config = scratch / "stoker.conf"
    config.write_text("")
    root = mount(share.path, "--config", config, "--no-prefetch").path
    config.write_text('stable = other\r\nstable = "my data"\r\n')
    stoker("reload", root, check=True)
    for _ in range(2):
        share.reset()
        for name in names:
            (root / name).read_bytes()
    assert share.counters().opens == 0


def test_status_and_run_name_the_stable_path_that_would_end_the_wait(share, stoker):
    share.set(cache_seconds=30, latency_ms=5)
    make_samples(share.disk, 40, 100, classes=4, split="data/train")
    job = 'cd "$STOKER_MOUNT"; for _ in 1 2 3 4; do cat data/train/*/* >/dev/null; done; "$0" status'
    program = stoker("--version").args[0]
    checked = stoker("run", share.path, "--", "sh", "-c", job, program, check=True)
    assert "--stable data/train ends that" in checked.stdout
    assert "--stable data/train ends that" in checked.stderr
    stable = stoker("run", share.path, "--stable", "data/train", "--", "sh", "-c", job, program, check=True)
    assert "--stable" not in stable.stdout + stable.stderr


@both_modes
def test_ttl_zero_checks_at_every_open(share, mount, mode):
    real = make_file(share.disk / SAMPLE, 100 * KIB)
    path = mount(share.path, *mode, "--ttl", "0").path / SAMPLE
    for edit in EDITS:
        path.read_bytes()
        edit(real)
        assert path.read_bytes() == real.read_bytes()


@pytest.mark.parametrize(
    "flags", [("--immutable",), ("--read-only", *LONG), ("--stable", ".", *LONG)], ids=str
)
def test_refresh_shows_every_change(share, mount, stoker, flags):
    share.set(cache_seconds=30, listing_attributes=False, latency_ms=0)
    names = make_samples(share.disk, LARGE_SET, 100, classes=2)[: len(EDITS) + 1]
    root = mount(share.path, *flags).path
    assert list_tree(root) == LARGE_SET
    old = {name: (root / name).read_bytes() for name in names}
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
    share.set(cache_seconds=30, listing_attributes=False)
    names = make_samples(share.disk, len(EDITS), 100 * KIB, classes=1)
    first = mount(share.path, *flags)
    for name, edit in zip(names, EDITS, strict=True):
        (first.path / name).read_bytes()
        edit(share.disk / name)
    first.stop()
    root = mount(share.path, *flags, cache=first.cache).path
    list_tree(root)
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
