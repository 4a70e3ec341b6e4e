"""Files that a share's numbers and times cannot tell apart."""

import os
import time

import pytest
from sources import TICK_S

from helpers import drop_pages


def put(path, content, second):
    path.with_name("next").write_bytes(content)
    os.utime(path.with_name("next"), (second, second))
    path.with_name("next").rename(path)


@pytest.mark.sources("bucket")
@pytest.mark.uncached
def test_a_file_that_lost_its_name_within_the_second_is_not_cached_under_it(source, mount):
    root, second = mount(source.a).path, int(time.time())
    put(source.disk / "rows.csv", b"old", second)
    began = time.monotonic()
    with open(root / "rows.csv", "rb", buffering=0) as slow_reader:
        (source.disk / "rows.csv").rename(source.disk / "previous.csv")
        put(source.disk / "rows.csv", b"new", second)
        if time.monotonic() - began > 0.9:  # no real share would have given it the same time
            put(source.disk / "rows.csv", b"new", second + 1)
        time.sleep(1.2)
        slow_reader.read()
    assert [(root / "rows.csv").read_bytes() for _ in range(2)] == [b"new"] * 2


@pytest.mark.sources("coarse")
@pytest.mark.uncached
def test_a_lookalike_that_replaces_one_of_two_links_is_another_file(source, mount):
    root, second = mount(source.a).path, int(time.time())
    time.sleep(1 - time.time() % 1)  # so that all share a ctime
    put(source.disk / "best.pt", b"old", second)
    os.link(source.disk / "best.pt", source.disk / "last.pt")
    with open(root / "best.pt", "rb"), open(root / "last.pt", "rb"):
        put(source.disk / "last.pt", b"new", second)
        assert not (root / "last.pt").samefile(root / "best.pt")
    assert [(root / name).read_bytes() for name in ("last.pt", "best.pt")] == [b"new", b"old"]


@pytest.mark.sources("rclone")
def test_the_next_draft_is_not_the_file_that_had_its_name(source, mount):
    """The client numbers a file by its path, and for a while by the old one. `mv` would refuse."""
    root = mount(source.a).path
    for step in range(4):
        (root / "last.pt.tmp").write_text(f"step {step}")
        assert step == 0 or not (root / "last.pt.tmp").samefile(root / "last.pt")
        (root / "last.pt.tmp").rename(root / "last.pt")
    assert (root / "last.pt").read_text() == "step 3"


def swap_behind_the_version(disk):
    """Gives a.npy the bytes of b.npy, which has its size and its time."""
    (disk / "b.npy").rename(disk / "a.npy")


def make_twins(disk, size):
    for name, byte in ("a.npy", b"a"), ("b.npy", b"b"):
        put(disk / name, byte * size, 1_000_000_000)


@pytest.mark.sources("sshfs", "rclone")
@pytest.mark.uncached
@pytest.mark.parametrize("size", [5000, 3_000_000])
def test_without_a_ctime_each_open_reads_the_share(source, mount, size):
    make_twins(source.disk, size)
    root = mount(source.a).path
    with open(root / "a.npy", "rb") as earlier:
        assert earlier.read() == b"a" * size
        swap_behind_the_version(source.disk)
        bare = (source.a / "a.npy").read_bytes()
        assert (root / "a.npy").read_bytes() == bare
    assert (root / "a.npy").read_bytes() == b"b" * size


@pytest.mark.sources("sshfs")
@pytest.mark.uncached
def test_without_a_ctime_a_stable_file_is_cached_until_a_refresh(source, mount, stoker):
    make_twins(source.disk, 5000)
    daemon = mount(source.a, "--read-only")
    assert (daemon.path / "a.npy").read_bytes() == b"a" * 5000
    drop_pages(daemon.path / "a.npy")
    assert (daemon.path / "a.npy").read_bytes() == b"a" * 5000
    assert daemon.status()["source_read_bytes"] == 5000
    swap_behind_the_version(source.disk)
    stoker("refresh", daemon.path, check=True)
    assert (daemon.path / "a.npy").read_bytes() == b"b" * 5000


@pytest.mark.sources("rclone")
@pytest.mark.uncached
def test_stat_is_never_behind_a_client_that_keeps_names_but_no_attributes(source, mount):
    root = mount(source.a).path
    for run in range(5):
        (root / f"run{run}").mkdir()
        (root / f"run{run}/rows").write_text("text")
        assert os.listdir(root / f"run{run}") == ["rows"]
        os.rename(source.b / f"run{run}", source.b / f"old{run}")
        time.sleep(TICK_S)
        with pytest.raises(PermissionError):  # but first the client looks the name up again
            os.link(source.a, source.a / f"run{run}")
        assert not (source.a / f"run{run}/rows").exists()
        assert not (root / f"run{run}/rows").exists()
