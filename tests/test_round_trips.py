"""Everyday work on a default mount asks the server no more than it does on the bare share."""

import errno
import fcntl
import os
import stat
import time

import pytest

from helpers import errno_of
from rig import make_file

STEPS = 60


def walk(top):
    assert sum(len(names) for _, _, names in os.walk(top / "tree")) == STEPS


def stat_again(top):
    for pause in 0, 1.1:  # the second time the kernel has to look each name up again
        time.sleep(pause)
        assert all((top / f"tree/{step}/frames/0.png").stat().st_size == 10 for step in range(STEPS))


def look_for_absent_names(top):
    assert not any((top / f"tree/0/frames/{step}.jpg").exists() for step in range(STEPS))


def set_attributes_while_writing(top):
    with (top / "tree/0/frames/0.png").open("r+b", buffering=0) as file:
        file.write(b"new")
        for step in range(STEPS):
            os.utime(file.fileno(), (step, step))
            assert os.fstat(file.fileno()).st_mtime == step


def make_names(top):
    fd = os.open(top, os.O_PATH)
    for step in range(STEPS):
        (top / f"{step}").mkdir()
        (top / f"{step}/label.json").write_text("{}")
        os.close(os.open(f"./{step}/lock", os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=fd))
    os.close(fd)


def save_arrays_in_new_directories(top):
    for step in range(STEPS):
        (top / f"{step}").mkdir()
        (top / f"{step}/features.npy").write_bytes(b"array")


def save_and_rename(top):
    for step in range(STEPS):
        (top / "state.tmp").write_text("{}")
        (top / "state.tmp").replace(top / f"{step % 2 * step}.json")


def reopen_log(top):
    for _ in range(STEPS):
        (top / "tree/0/frames/0.png").open("a").close()


def open_directories(top):
    for step in range(STEPS):
        os.close(os.open(top / f"tree/{step}", os.O_RDONLY))


def sync_directories(top):
    for step in range(STEPS):
        fd = os.open(top / f"tree/{step}", os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)


def list_directories_opened_plainly(top):
    for step in range(STEPS):
        fd = os.open(top / f"tree/{step}", os.O_RDONLY)
        assert os.listdir(fd) == ["frames"]
        os.close(fd)


def lock_in_steps(top):
    with (top / "runs.db").open("w+b", buffering=0) as file:
        file.write(b"rows")
        for step in range(STEPS):
            fcntl.lockf(file, fcntl.LOCK_EX, 1, step)


WORKS = [lock_in_steps, walk, stat_again, look_for_absent_names, set_attributes_while_writing]
WORKS += [make_names, save_and_rename, reopen_log, open_directories, list_directories_opened_plainly]
WORKS += [save_arrays_in_new_directories, sync_directories]


@pytest.mark.parametrize("work", WORKS)
def test_round_trips_are_the_shares(share, mount, work):
    share.set(cache_seconds=300, latency_ms=0)
    trips = []
    for name, root in ("bare", share.path), ("mounted", mount(share.path, "--no-prefetch").path):
        for step in range(STEPS):
            make_file(share.disk / name / f"tree/{step}/frames/0.png", 10)
        share.reset()
        work(root / name)
        # Nobody waits for the closes of the daemon's further descriptors.
        trips.append(share.counters().round_trips - share.calls()["close"])
    assert trips[1] <= 1.1 * trips[0] + 8


@pytest.mark.parametrize(
    "take",
    [
        lambda path: path.touch(exist_ok=False),
        lambda path: path.mkdir(),
        lambda path: path.symlink_to("other"),
        lambda path: path.hardlink_to(path.with_name("other")),
    ],
    ids=["create", "mkdir", "symlink", "link"],
)
@pytest.mark.parametrize("made_here", [False, True])
def test_a_call_that_needs_a_free_name_goes_past_the_client(share, mount, take, made_here):
    share.set(cache_seconds=300, latency_ms=0)
    make_file(share.disk / "other", 10)
    root = mount(share.path).path
    ((root if made_here else share.disk) / "lock").write_text("held")
    assert (root / "lock").exists()
    assert errno_of(lambda: take(root / "lock")) == errno.EEXIST
    (share.disk / "lock").unlink()
    take(root / "lock")
    assert os.path.lexists(share.disk / "lock")


def test_an_open_is_not_refused_for_a_type_that_the_name_no_longer_has(share, mount):
    share.set(cache_seconds=300, latency_ms=0)
    was_directory, was_file = share.disk / "was-directory", share.disk / "was-file"
    was_directory.mkdir()
    was_file.touch()
    root = mount(share.path).path
    assert (share.path / was_directory.name).is_dir()
    assert (share.path / was_file.name).is_file()
    was_directory.rmdir()
    was_file.unlink()
    make_file(was_file / "inside", 10)
    (root / was_directory.name).write_text("new")
    assert was_directory.read_text() == "new"
    assert os.listdir(root / was_file.name) == ["inside"]


@pytest.fixture
def unseen(share, mount):
    """The root of a mount that has not looked any of the share's names up."""
    share.set(latency_ms=0)
    (share.disk / "file").write_text("old")
    (share.disk / "directory").mkdir()
    (share.disk / "link").symlink_to("file")
    (share.disk / "dangling").symlink_to("missing")
    return mount(share.path, "--no-prefetch").path


@pytest.mark.parametrize("name", ["file", "directory", "link", "dangling"])
@pytest.mark.parametrize("take", [os.mkdir, lambda path: path.touch(exist_ok=False)], ids=["mkdir", "create"])
def test_a_name_that_was_never_looked_up_is_still_taken(unseen, name, take):
    assert errno_of(lambda: take(unseen / name)) == errno.EEXIST
    assert os.path.lexists(unseen / name)


@pytest.mark.parametrize(
    ("name", "mode", "target", "expected"),
    [
        ("file", "w", "file", "n"),
        ("file", "a", "file", "oldn"),
        ("file", "a+", "file", "oldn"),
        ("link", "a", "file", "oldn"),
        ("dangling", "w", "missing", "n"),
    ],
)
def test_and_an_open_that_may_create_finds_what_has_it(share, unseen, name, mode, target, expected):
    with (unseen / name).open(mode) as file:
        assert file.tell() == len(expected) - 1
        file.write("n")
    assert (unseen / name).read_text() == (share.disk / target).read_text() == expected


def test_or_is_refused_as_on_the_share(share, unseen):
    os.mkfifo(share.disk / "fifo")
    assert errno_of(lambda: (unseen / "directory").open("w")) == errno.EISDIR
    assert errno_of(lambda: os.open(unseen / "fifo", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK)) == errno.ENXIO


@pytest.mark.parametrize("given", ["x/x", "way/x", "back/x", "x/../x", "x/."])
def test_a_walk_through_the_name_that_it_makes_finds_that(share, unseen, given):
    (share.disk / "x").mkdir()
    (share.disk / "way").symlink_to("x")
    (share.disk / "back").symlink_to("x/..")
    if given in ("x/x", "way/x"):
        os.mkdir(f"{unseen}/{given}")
        assert (share.disk / "x/x").is_dir()
    else:
        assert errno_of(lambda: os.mkdir(f"{unseen}/{given}")) == errno.EEXIST


def test_a_link_finds_its_old_name_where_that_is_its_new_one(unseen):
    assert errno_of(lambda: os.link(unseen / "file", unseen / "file")) == errno.EEXIST


@pytest.mark.parametrize("is_known", [False, True])
def test_a_rename_finds_what_has_its_new_name(share, unseen, is_known):
    make_file(share.disk / "directory/inside", 1)
    (share.disk / "twin").hardlink_to(share.disk / "file")
    for name in "file", "twin", "link", "directory":
        assert not is_known or os.path.lexists(unseen / name)
    (unseen / "draft").write_text("new")
    (unseen / "made").mkdir()

    assert errno_of(lambda: os.rename(unseen / "draft", unseen / "directory")) == errno.EISDIR
    assert errno_of(lambda: os.rename(unseen / "made", unseen / "directory")) == errno.ENOTEMPTY
    assert errno_of(lambda: os.rename(unseen / "made", unseen / "link")) == errno.ENOTDIR
    assert errno_of(lambda: os.rename(unseen / "absent", unseen / "link")) == errno.ENOENT
    os.rename(unseen / "file", unseen / "twin")
    assert [(unseen / name).read_text() for name in ("file", "twin")] == ["old", "old"]
    with (unseen / "file").open() as replaced:
        os.rename(unseen / "draft", unseen / "file")
        assert (replaced.read(), (unseen / "link").read_text()) == ("old", "new")
    assert sorted(os.listdir(unseen)) == ["dangling", "directory", "file", "link", "made", "twin"]


def test_a_rename_is_not_misled_by_what_the_client_has_under_its_new_name(share, mount):
    share.set(cache_seconds=300, latency_ms=0)
    root = mount(share.path).path
    for name in "best", "draft", "log":
        (root / name).write_text(name)
    for name in "last", "made":
        (root / name).mkdir()
    (share.disk / "last").rmdir()
    (share.disk / "log").unlink()
    (share.disk / "best").rename(share.disk / "kept")
    for old, new in ("draft", "last"), ("made", "log"), ("kept", "best"):
        os.rename(root / old, root / new)
    assert sorted(os.listdir(share.disk)) == ["best", "last", "log"]


def test_a_directory_that_is_opened_to_be_synced_is_not_listed(share, unseen):
    for step in range(2000):
        (share.disk / f"directory/{step}").touch()
    share.reset()
    fd = os.open(unseen / "directory", os.O_RDONLY)
    os.fsync(fd)
    assert share.counters().round_trips < 10
    assert stat.S_ISDIR(os.fstat(fd).st_mode) and len(os.listdir(fd)) == 2000
    os.close(fd)
