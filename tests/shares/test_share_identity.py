"""Files that a share's numbers and times cannot tell apart."""

import os
import time

import pytest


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
