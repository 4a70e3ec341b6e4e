"""A want of descriptors passes, and is no damage to the cache."""

import contextlib
import errno
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import drop_pages, errno_of
from rig import MIB, make_file, wait_for


@pytest.fixture
def pinned(share, mount, stoker):
    """The content of a file that is pinned in the cache of a daemon that has ended, and that cache."""
    share.set(latency_ms=0, bandwidth=0)
    content = make_file(share.disk / "model.safetensors", 8 * MIB).read_bytes()
    daemon = mount(share.path)
    stoker("warm", daemon.path / "model.safetensors", "--pin", check=True)
    assert daemon.stop() == 0
    share.reset()
    return content, daemon.cache


def assert_nothing_lost(daemon, share, content):
    drop_pages(daemon.path / "model.safetensors")
    assert (daemon.path / "model.safetensors").read_bytes() == content
    assert (daemon.status()["pinned_bytes"], daemon.status()["damaged_bytes"]) == (len(content), 0)
    assert "model.safetensors" not in share.paths_read()


def test_a_job_that_has_opened_all_that_it_may_still_reads_and_saves(share, mount, pinned):
    content, cache = pinned
    daemon = mount(share.path, cache=cache, prefix=["prlimit", "--nofile=512:512"])
    with contextlib.ExitStack() as stack:
        model = stack.enter_context((daemon.path / "model.safetensors").open("rb", buffering=0))
        outputs = []

        def open_many():
            while len(outputs) < 600:
                outputs.append(stack.enter_context((daemon.path / f"{len(outputs)}.out").open("wb", 0)))

        assert errno_of(open_many) == errno.EMFILE
        assert model.read() == content
        outputs[0].write(b"saved")
        outputs[0].close()
    assert (share.disk / "0.out").read_bytes() == b"saved"
    assert_nothing_lost(daemon, share, content)


def test_reads_and_writes_of_the_cache_outlast_a_shortage(share, mount, pinned):
    content, cache = pinned
    daemon = mount(share.path, "--no-prefetch", cache=cache)
    pid = daemon.status()["pid"]
    with (
        (daemon.path / "model.safetensors").open("rb", buffering=0) as model,
        (daemon.path / "new.pt").open("wb", buffering=0) as new,
        ThreadPoolExecutor(1) as pool,
    ):
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        try:
            reading = pool.submit(os.pread, model.fileno(), MIB, 4 * MIB)
            new.write(os.urandom(8 * MIB))
            time.sleep(0.5)
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert reading.result() == content[4 * MIB : 5 * MIB]
    assert_nothing_lost(daemon, share, content)


@pytest.mark.parametrize("name", ["catalog.sqlite", "00000001.segment"])
def test_a_shortage_at_the_start_only_delays_the_cache(share, mount, pinned, name):
    content, cache = pinned
    [path] = cache.glob(f"stoker-cache/*/{name}")
    fail = ["-e", "trace=open,openat", "-e", "inject=open,openat:error=EMFILE:when=1..3"]
    prefix = ["strace", "-D", "-f", "-o", cache / "calls", "-P", path, "-P", name, *fail]
    daemon = mount(share.path, cache=cache, prefix=prefix, env={"LSAN_OPTIONS": "detect_leaks=0"})
    wait_for(lambda: daemon.status()["pinned_bytes"] == len(content), "the cache to be restored")
    assert "EMFILE" in (cache / "calls").read_text()
    assert daemon.status()["damaged_bytes"] == 0
