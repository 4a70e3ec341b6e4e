"""A bucket's keys as a tree."""

import errno
import os
import re
import time

import pytest
from bucketing import ODD_PARTS, on_both_servers, on_garage, read_tree

from helpers import errno_of
from rig import wait_for
from rig.proxy import Reply, error
from stalls import unless_stalled

ODD_NAMES = [*ODD_PARTS, "[{^`|}]", " x ", "-", "n" * 255]


@on_both_servers
def test_any_character_may_be_in_a_name(bucket):
    files = bucket.put({f"{name}/{name}": name.encode() for name in ODD_NAMES} | {"empty": b""})
    looked_up = bucket.mount().path
    assert {name: (looked_up / name).read_bytes() for name in files} == files
    for absent in "a", "a b/a", "a b/a b ", os.fsdecode(b"\xff"), "/".join(["n" * 255] * 2 + ["m" * 255] * 3):
        assert not (looked_up / absent).exists()
    assert errno_of((looked_up / ("n" * 256)).stat) == errno.ENAMETOOLONG
    walked = bucket.mount()
    assert read_tree(walked.path) == files
    assert (walked.status()["skipped_keys"], walked.status()["last_error"]) == (0, None)


@on_garage
def test_markers_shadows_and_keys_that_are_no_path(bucket):
    # So many names sort between "blue" and "blue/" that one page of a lookup does not reach the second.
    shown = {f"blue.{index}": b"between" for index in range(12)} | {"blue/image": b"1", "green": b"2"}
    shown |= {f"green.{index}": b"between" for index in range(12)} | {"odd/file": b"3"}
    skipped = ["blue", "odd//file", "odd/./file", "odd/../file", "odd/" + "n" * 256, "odd/nul\0"]
    bucket.put(shown | dict.fromkeys(skipped, b"hidden") | {"": b"", "blue/": b"", "red/": b""})
    root = bucket.mount().path
    assert [(root / name).is_dir() for name in ("blue", "red", "green")] == [True, True, False]

    daemon = bucket.mount()
    for _ in range(2):
        assert read_tree(daemon.path) == shown | {"red": None}
        time.sleep(1)
    assert daemon.status()["skipped_keys"] == len(skipped)
    assert f"{bucket.url}/blue: skipped, because a directory has its name" in daemon.stderr

    bucket.delete("blue/image")
    bucket.delete("blue/")
    wait_for((daemon.path / "blue").is_file, "the object to come out of the shadow")
    assert (daemon.path / "blue").read_bytes() == b"hidden"


@pytest.mark.exhaustive
@on_both_servers
def test_a_directory_of_many_pages(bucket):
    names = [f"{index:04}{'/x' * (index % 50 == 0)}" for index in range(1010)]
    bucket.put(dict.fromkeys(names, b""))
    root = bucket.mount().path
    with bucket.requests() as made:
        entries = {entry.name: entry.is_dir() for entry in os.scandir(root)}
    assert entries == {name[:4]: "/" in name for name in names}
    assert sum("continuation-token" in request.target for request in made["list"]) == 1


@on_both_servers
def test_a_walk_lists_many_directories_at_once(bucket):
    # Some names sort otherwise with a slash after them.
    tops = [f"{index // 3}{('', '-b', '.c')[index % 3]}" for index in range(60)]
    files = bucket.put({f"set/{top}/{below}": b"" for top in tops for below in ("f", "g/h", "g-i/j/k")})
    bucket.put({"set/7/marked/": b"", "set/8 is a file": b""})
    root = bucket.mount().path
    with bucket.requests() as made:
        assert read_tree(root) == files | {"set/7/marked": None, "set/8 is a file": b""}
    flat = [request for request in made["list"] if "delimiter" not in request.target]
    assert flat and not made["head"] and not made["get"]


def test_a_server_that_lists_out_of_order_hides_nothing(bucket):
    def reverse(request, forward):
        reply = forward(request)
        items = re.findall(rb"<Contents>.*?</Contents>", reply.body)
        reply.body = reply.body.replace(b"".join(items), b"".join(items[::2] + items[1::2]))
        return reply

    files = bucket.put({f"set/{top:02}/{name}": b"" for top in range(20) for name in "abc"})
    bucket.proxy.inject(reverse, 1000, lambda request: request.kind == "list")
    assert read_tree(bucket.mount().path) == files
    assert any("delimiter" not in request.target for request in bucket.proxy.requests)


def test_a_listing_that_goes_round_ends(bucket):
    def go_round(request, forward):
        token = f"<NextContinuationToken>{len(bucket.proxy.requests) % 3}</NextContinuationToken>"
        return Reply(
            200, f"<ListBucketResult><IsTruncated>true</IsTruncated>{token}</ListBucketResult>".encode()
        )

    bucket.put({"file": b""})
    daemon = bucket.mount()
    bucket.proxy.inject(go_round, 100)
    assert errno_of(lambda: os.listdir(daemon.path)) == errno.EIO
    assert "repeats itself" in daemon.status()["last_error"]


def test_a_directory_is_found_where_only_its_own_keys_may_be_listed(bucket):
    bucket.put({"mine/file": b"mine"})
    root = bucket.mount().path
    bucket.proxy.inject(
        error(403, "AccessDenied"),
        100,
        lambda request: "mine%2F" not in request.target and request.kind == "list",
    )
    assert (root / "mine/file").read_bytes() == b"mine"


def test_changes_show_and_an_idle_mount_asks_nothing(bucket, stoker):
    bucket.put({"d/old": b"old", "kept": b"kept"})
    daemon = bucket.mount("--ttl", "1s")
    assert read_tree(daemon.path) == {"d/old": b"old", "kept": b"kept"}
    with (daemon.path / "kept").open("rb"):
        time.sleep(0.5)
        with bucket.requests() as made:
            time.sleep(3)
            daemon.status()
    with unless_stalled():
        assert made == {"list": [], "get": [], "head": []}

    bucket.delete("d/old")
    bucket.put({"e/new": b"new", "kept": b"same"})
    time.sleep(1)
    assert not (daemon.path / "d").exists()
    assert read_tree(daemon.path) == {"e/new": b"new", "kept": b"same"}

    fixed = bucket.mount("--immutable").path
    assert (fixed / "kept").read_bytes() == b"same"
    bucket.put({"kept": b"anew"})
    stoker("refresh", fixed, check=True)
    assert (fixed / "kept").read_bytes() == b"anew"
