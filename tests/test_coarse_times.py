"""A source whose times are whole seconds, as Lustre's are: two changes can leave the same version."""

import os
import time
from pathlib import Path

import pytest

from helpers import drop_pages, overwrite, wait_until_reads
from rig import MIB


@pytest.fixture(autouse=True)
def coarse_share(share):
    share.set(whole_seconds=True)


def await_next_second():
    time.sleep(1.02 - time.time() % 1)


@pytest.mark.parametrize("name", ["progress.log", "config.json"])
def test_a_rewrite_on_the_source_within_the_second_shows(share, mount, name):
    path = mount(share.path).path / name
    await_next_second()
    for content in b"step 1", b"step 2":
        (share.disk / name).write_bytes(content)
        wait_until_reads(path, content, 10)
    assert path.stat().st_mtime_ns % 10**9 == 0


def test_a_log_that_is_read_between_two_rewrites_in_one_second_shows_the_last(share, mount):
    path = mount(share.path).path / "progress.log"
    await_next_second()
    (share.disk / path.name).write_bytes(b"step 1")
    assert path.read_bytes() == b"step 1"
    (share.disk / path.name).write_bytes(b"step 2")
    await_next_second()
    wait_until_reads(path, b"step 2", 10)


def write_backwards(path, content):
    """The cache cannot keep what is written in this order."""
    with path.open("wb", 0) as file:
        for offset in reversed(range(0, len(content), MIB)):
            os.pwrite(file.fileno(), content[offset : offset + MIB], offset)


@pytest.mark.parametrize("writes", ["through", "back"])
@pytest.mark.parametrize("rewrite", [Path.write_bytes, write_backwards, overwrite])
def test_an_own_rewrite_within_the_second_reads_back(share, mount, stoker, writes, rewrite):
    share.set(bandwidth=0)
    root = mount(share.path, "--writes", writes).path
    path, last = root / "model.pt", os.urandom(3 * MIB)
    await_next_second()
    path.write_bytes(os.urandom(3 * MIB))
    stoker("sync", root, check=True)
    rewrite(path, last)
    stoker("sync", root, check=True)
    await_next_second()
    drop_pages(path)
    assert path.read_bytes() == last
