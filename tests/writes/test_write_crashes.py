"""A daemon that is killed, or a node that loses its power, at seeded calls to the cache disk and the share.

The mount that recovers from one crash runs the next job, so a kill point costs one start of the daemon.
"""

import random

import pytest
from checkpointing import Job
from writing import SEEDS

KILLS = 16  # for each seed of each test

pytestmark = [pytest.mark.timeout(400), pytest.mark.parametrize("seed", range(SEEDS))]


@pytest.fixture
def node(start_on_local_disk, share):
    share.set(trace=True)
    yield start_on_local_disk("back")
    print("the share's latest changes:", *(" ".join(change[1:]) for change in share.trace()), sep="\n")


def run_and_kill(node, job, where, nth):
    """Kills the daemon at the `nth` change to `where`. Returns whether there were that many."""
    node.share.reset()
    where.reset()
    where.fail_call(nth, calls="changes", kill=node.pid, lasting=True)
    job.run()
    node.try_sync(timeout=30)
    came = where.counters().faults > 0
    node.crash()
    return came


def recover(node, *disks):
    for disk in node.share, *disks:
        disk.heal()
    node.start()
    node.drain()


def count_changes(node, where, **options):
    where.reset()
    job = Job(node, "count", 0, **options)
    job.run()
    node.sync()
    assert job.error is None
    job.check_complete()
    return where.counters().changes


def kill_points(node, where, seed, **options):
    """Yields jobs that were cut short by a kill, until there have been KILLS."""
    generator = random.Random(seed)
    changes = count_changes(node, where, **options)
    kills = 0
    for attempt in range(3 * KILLS):
        nth = generator.randint(1, changes)
        print(f"job-{attempt}: kill at change {nth} of about {changes}")
        job = Job(node, f"job-{attempt}", generator.random(), **options)
        kills += run_and_kill(node, job, where, nth)
        yield job
        if kills == KILLS:
            return
    pytest.fail(f"only {kills} kills came")


def check_recovered(job):
    job.check_order()
    job.check_complete()
    job.check_mount_agrees()


@pytest.mark.parametrize("stage", ["staging", "flush"])
def test_a_kill_loses_nothing_that_was_closed(local_disk, node, stage, seed):
    for job in kill_points(node, local_disk if stage == "staging" else node.share, seed):
        job.check_order()
        recover(node, local_disk)
        check_recovered(job)


@pytest.mark.parametrize("stage", ["staging", "flush"])
def test_a_nodes_loss_of_power_loses_nothing_that_was_synced(local_disk, node, stage, seed):
    local_disk.set(track_syncs=True)
    where = local_disk if stage == "staging" else node.share
    for index, job in enumerate(kill_points(node, where, f"power {seed}", sync_rate=1)):
        local_disk.cut_power(seed=index % 2 * (index + seed))
        local_disk.restart()
        node.reboot()
        recover(node)
        check_recovered(job)


def test_a_loss_of_power_keeps_the_order_of_what_was_not_synced(local_disk, node, seed):
    local_disk.set(track_syncs=True)
    for index, job in enumerate(kill_points(node, local_disk, f"order {seed}", sync_rate=0.3)):
        local_disk.cut_power(seed=index + seed)
        local_disk.restart()
        node.reboot()
        recover(node)
        job.check_order()
        job.check_mount_agrees()


def test_the_share_may_lose_what_it_was_not_told_to_sync(local_disk, node, seed):
    """A node's client of the share goes down with it, and with that the data that it had not yet sent."""
    node.share.set(track_syncs=True)
    for index, job in enumerate(kill_points(node, node.share, f"client {seed}", sync_rate=1, checkpoints=1)):
        node.share.cut_power(seed=index % 2 * (index + seed), names=False)
        node.share.restart()
        job.check_order()
        recover(node)
        check_recovered(job)


def test_replay_can_be_cut_short_again_and_again(local_disk, node, seed):
    generator = random.Random(seed)
    kills = 0
    for attempt in range(KILLS):
        node.hold_flusher()
        job = Job(node, f"job-{attempt}", generator.random(), checkpoints=3)
        job.run()
        assert job.error is None
        node.crash()

        for patience in range(4, 1000):
            # The replay waits at its first change until the kill is set up.
            local_disk.heal()
            node.share.heal()
            node.share.set(hang="changes")
            node.start()
            where, nth = generator.choice([local_disk, node.share]), generator.randint(1, 3 * patience)
            print(f"job-{attempt}: kill at change {nth} to {where.path}")
            where.reset()
            where.fail_call(nth, calls="changes", kill=node.pid, lasting=True)
            node.share.set(hang=False)
            node.try_sync(timeout=30)
            if where.counters().faults == 0:
                break
            node.crash()
            kills += 1
            job.check_order()
        node.crash()
        recover(node, local_disk)
        check_recovered(job)
        if kills >= KILLS:
            return
    pytest.fail(f"only {kills} kills came")
