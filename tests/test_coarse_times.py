"""A source whose times are whole seconds, as Lustre's are: two changes can leave the same version."""

import time

import pytest

from helpers import wait_until_reads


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
