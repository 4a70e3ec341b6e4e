"""Everyday work on a default mount asks the server no more than it does on the bare share."""

import errno
import os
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


@pytest.mark.parametrize("work", [walk, stat_again, look_for_absent_names, set_attributes_while_writing])
def test_round_trips_are_the_shares(share, mount, work):
    share.set(cache_seconds=300, latency_ms=0)
    trips = []
    for name, root in ("bare", share.path), ("mounted", mount(share.path, "--no-prefetch").path):
        for step in range(STEPS):
            make_file(share.disk / name / f"tree/{step}/frames/0.png", 10)
        share.reset()
        work(root / name)
        trips.append(share.counters().round_trips)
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
