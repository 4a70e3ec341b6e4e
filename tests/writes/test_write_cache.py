"""What a node wrote stays in its cache, and is never served once the share has something else."""

import os

import pytest
from writing import disk_usage, each_mode

from helpers import drop_pages, overwrite
from rig import KIB, MIB, make_file, replace_file

pytestmark = each_mode


def save(path, size):
    content = os.urandom(size)
    with path.with_suffix(".tmp").open("wb") as file:
        file.write(content)
        os.fsync(file.fileno())
    path.with_suffix(".tmp").rename(path)
    return content


def read_uncached(path):
    drop_pages(path)
    return path.read_bytes()


@pytest.mark.parametrize("size", [10 * KIB, 9 * MIB + 1], ids=["small", "large"])
def test_resuming_costs_no_traffic(node, size):
    (node.path / "step").mkdir()
    content = save(node.path / "step/model.pt", size)
    node.sync()
    (node.path / "step").rename(node.path / "final")
    os.link(node.path / "final/model.pt", node.path / "best.pt")
    (node.path / "best.pt").chmod(0o444)
    node.sync()
    assert read_uncached(node.path / "final/model.pt") == read_uncached(node.path / "best.pt") == content

    assert node.daemon.stop() == 0
    node.start()
    assert (node.path / "final/model.pt").read_bytes() == content
    assert node.share.counters().bytes_read == 0
    assert node.share.counters().bytes_written == size


def test_an_edit_sends_little(node):
    content = make_file(node.disk / "table.npy", 8 * MIB).read_bytes()
    assert (node.path / "table.npy").read_bytes() == content
    node.share.reset()
    overwrite(node.path / "table.npy", b"row", 5 * MIB + 1)
    node.sync()
    assert read_uncached(node.path / "table.npy") == content[: 5 * MIB + 1] + b"row" + content[5 * MIB + 4 :]
    assert node.share.counters().bytes_written <= 128 * KIB


def test_another_nodes_change_to_our_file_shows(node):
    path = node.path / "model.pt"
    content = save(path, 300 * KIB)
    node.sync()
    overwrite(node.disk / "model.pt", b"theirs", 100 * KIB)
    os.utime(node.disk / "model.pt", (1, 1))
    assert path.read_bytes() == content[: 100 * KIB] + b"theirs" + content[100 * KIB + 6 :]
    save(path, 300 * KIB)
    node.sync()
    replace_file(node.disk / "model.pt", content)
    assert path.read_bytes() == content


def test_our_edit_does_not_hide_an_earlier_one_of_another_node(node):
    """A dataset file is not rechecked at an open, but for one that is for writing."""
    content = make_file(node.disk / "train/shard.tar", 300 * KIB).read_bytes()
    path = node.path / "train/shard.tar"
    assert path.read_bytes() == content
    overwrite(node.disk / "train/shard.tar", b"theirs", 200 * KIB)
    overwrite(path, b"ours")
    node.sync()
    expected = b"ours" + content[4 : 200 * KIB] + b"theirs" + content[200 * KIB + 6 :]
    assert path.read_bytes() == (node.disk / "train/shard.tar").read_bytes() == expected


def test_damage_to_the_cached_copy_costs_only_time(node):
    content = save(node.path / "model.pt", 9 * MIB)
    node.sync()
    assert node.daemon.stop() == 0
    large = [
        path for path in node.daemon.cache.rglob("*") if path.is_file() and path.stat().st_size >= 8 * MIB
    ]
    assert large
    for path in large:
        overwrite(path, b"damage", 3 * MIB)
    node.start()
    assert (node.path / "model.pt").read_bytes() == content


def test_written_data_counts_toward_the_cache_size(start_node, mode):
    node = start_node(mode, "--cache-size", "24M")
    contents = {f"{step}.pt": save(node.path / f"{step}.pt", 7 * MIB) for step in range(7)}
    node.sync()
    assert disk_usage(node.daemon.cache) <= 24 * MIB
    for name, content in contents.items():
        assert read_uncached(node.path / name) == (node.disk / name).read_bytes() == content
