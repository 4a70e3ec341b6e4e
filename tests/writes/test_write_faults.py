"""The Nth call to the share or to the cache disk fails, once and for good.

By default each test takes every third N, and the errors take turns. STOKER_TEST_EVERY_ERROR=1 tries each
error at every N.
"""

import errno
import itertools
import os
import time

import pytest
from checkpointing import Job
from writing import files_in

from helpers import drop_pages
from rig import MIB

ERRORS = [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.EACCES]
ROTATIONS = range(len(ERRORS) if os.environ.get("STOKER_TEST_EVERY_ERROR") else 1)
STEP = 1 if len(ROTATIONS) > 1 else 3
SHORT_TIMEOUT = ("--source-timeout", "0.05")

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.timeout(400),
    pytest.mark.parametrize("lasting", [False, True], ids=["once", "for good"]),
    pytest.mark.parametrize("rotation", ROTATIONS),
]


def faulty_jobs(node, where, lasting, rotation, least_calls=20):
    """Yields a job that has run, and its error, for each N. The caller heals `where`."""
    timeouts = 0
    for nth in itertools.count(1 + lasting * (STEP // 2), STEP):
        error = ERRORS[(nth + rotation + 2 * lasting) % len(ERRORS)]
        print(f"job-{nth}: {errno.errorcode[error]}")
        job = Job(node, f"job-{nth}", 3, checkpoints=1)
        where.reset()
        where.fail_call(nth, error, lasting=lasting)
        job.run()
        yield job, error
        if where.counters().faults == 0:
            # On a loaded machine even a healthy share can outlast the short --source-timeout.
            if job.error and job.error.errno == errno.EIO and (timeouts := timeouts + 1) < 3:
                continue
            assert job.error is None
            assert nth > least_calls
            return


def check_mount_agrees(job):
    """A stall can outlast the short --source-timeout, and a walk then fails or misses files."""
    for _ in range(3):
        began = time.monotonic()
        try:
            return job.check_mount_agrees()
        except (AssertionError, OSError):
            if time.monotonic() - began < float(SHORT_TIMEOUT[1]):
                raise
    return job.check_mount_agrees()


def check_after_back(node, job, where):
    """A sync that succeeds is right, and one succeeds once the fault is over."""
    job.forgive_torn_save()
    if node.try_sync(timeout=0.02).returncode == 0:
        job.check_complete()
    where.heal()
    notes = node.drain()
    assert job.error or not notes
    job.check_order()
    job.check_complete()
    check_mount_agrees(job)


def check_after_through(job):
    """The step that failed may have left any part of its work, as on the share itself."""
    found = files_in(job.landed)
    unsure = job.steps[job.done].effect if job.error else {}
    for path in (found.keys() | job.states[job.done].keys()) - unsure.keys():
        assert found.get(path) == job.states[job.done].get(path), path
    check_mount_agrees(job)


def test_through_a_failing_share(start_node, share, lasting, rotation):
    node = start_node("through", *SHORT_TIMEOUT)
    for job, error in faulty_jobs(node, share, lasting, rotation):
        share.heal()
        # A question that goes on failing ends as EIO.
        assert job.error is None or job.error.errno in (error, errno.EIO)
        check_after_through(job)


def test_through_with_a_failing_cache_disk(local_disk, start_on_local_disk, lasting, rotation):
    node = start_on_local_disk("through")
    for job, _ in faulty_jobs(node, local_disk, lasting, rotation, least_calls=3):
        assert job.error is None
        check_after_through(job)
        # Small files reach the cache disk later, in batches, and a large one at once.
        (node.path / "large.pt").write_bytes(content := os.urandom(5 * MIB))
        drop_pages(node.path / "large.pt")
        assert (node.path / "large.pt").read_bytes() == (node.disk / "large.pt").read_bytes() == content
        node.daemon.stop()
        local_disk.heal()
        node.start()
        assert (node.path / "large.pt").read_bytes() == content


def test_back_with_a_failing_share(start_node, share, lasting, rotation):
    node = start_node("back", *SHORT_TIMEOUT)
    for job, _ in faulty_jobs(node, share, lasting, rotation):
        check_after_back(node, job, share)


def test_back_with_a_failing_cache_disk(local_disk, start_on_local_disk, lasting, rotation):
    node = start_on_local_disk("back")
    for index, (job, _) in enumerate(faulty_jobs(node, local_disk, lasting, rotation)):
        if index % 4 == 0:  # what was acknowledged is in the journal too, and not just in memory
            node.crash()
            local_disk.heal()
            node.start()
        check_after_back(node, job, local_disk)


def test_a_crash_after_the_cache_disk_failed_in_a_flush(local_disk, start_on_local_disk, lasting, rotation):
    """The share may then be ahead of the journal, and must not be taken for another node's work."""
    node = start_on_local_disk("back")
    for nth in itertools.count(1):
        root, landed = node.path / f"{nth}", node.disk / f"{nth}"
        node.hold_flusher()
        root.mkdir()
        (root / "draft").write_bytes(b"data")
        os.link(root / "draft", root / "model.pt")
        (root / "draft").unlink()
        (root / "_SUCCESS").touch()

        local_disk.reset()
        local_disk.fail_call(nth, ERRORS[(nth + rotation) % len(ERRORS)], calls="changes", lasting=lasting)
        node.share.heal()
        node.try_sync(timeout=0.2)
        node.crash()
        faults = local_disk.counters().faults
        local_disk.heal()
        node.start()
        node.sync()
        assert files_in(landed) == {"model.pt": b"data", "_SUCCESS": b""}, f"after a fault at call {nth}"
        if faults == 0:
            return
