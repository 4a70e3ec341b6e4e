"""Staged data that the cache disk has failed to store never passes for good, on the share or to a reader."""

import errno
import os
import signal

import pytest
from writing import files_in

from helpers import drop_pages, errno_of, overwrite
from rig import KIB, MIB, run_stoker, wait_for

OLD = b"o" * 8 * KIB
NEW = b"a" * 4 * KIB + b"b" * 4 * KIB
each_kind = pytest.mark.parametrize("how", ["wb", "r+b"], ids=["save", "edit"])


@pytest.fixture
def daemon(local_disk, mount, share):
    """With a supervisor. Nothing lands until the share is healed."""
    (share.disk / "model.pt").write_bytes(OLD)
    cache, env = local_disk.path / "cache", {"STOKER_TRUST_CACHE_DIR": "1"}
    daemon = mount(share.path, "--writes", "back", cache=cache, env=env)
    share.set(only="gate", write_errno=errno.EIO)
    (daemon.path / "gate").touch()
    yield daemon
    local_disk.heal()


def newest_data(daemon):
    return max((daemon.cache / "stoker-writes").glob("*.data"))


def write_new(file, in_order):
    for offset in (0, 4 * KIB) if in_order else (4 * KIB, 0):
        os.pwrite(file.fileno(), NEW[offset : offset + 4 * KIB], offset)


def fail_next_sync(local_disk, data):
    local_disk.set(only=f"*/{data.name}")
    local_disk.fail_call(1, errno.EIO, calls="sync")


def lose_a_page(data):
    overwrite(data, bytes(4 * KIB))


def restart(daemon):
    pid = daemon.status()["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")


def sync(daemon, *flags):
    return run_stoker("sync", daemon.path, "--timeout", 40, *flags)


def assert_held_back(daemon, share, why):
    share.heal()
    wait_for(lambda: why in run_stoker("sync", daemon.path, "--timeout", 0.1).stderr, "the refusal")
    assert (share.disk / "model.pt").read_bytes() == OLD
    assert sync(daemon, "--set-aside", daemon.path / "model.pt").returncode == 1
    assert (share.disk / "model.pt").read_bytes() == OLD


@each_kind
@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_failed_sync_is_not_forgotten(daemon, local_disk, share, how, restarts):
    with (daemon.path / "model.pt").open(how, 0) as file:
        write_new(file, in_order=False)
        fail_next_sync(local_disk, data := newest_data(daemon))
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO
        lose_a_page(data)
        if restarts:
            restart(daemon)
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO
    drop_pages(daemon.path / "model.pt")
    assert errno_of((daemon.path / "model.pt").read_bytes) == errno.EIO
    assert_held_back(daemon, share, "has no checksum")


@each_kind
def test_data_without_a_checksum_is_synced_before_it_is_sent(daemon, local_disk, share, how):
    with (daemon.path / "model.pt").open(how, 0) as file:
        write_new(file, in_order=False)
        fail_next_sync(local_disk, data := newest_data(daemon))
        lose_a_page(data)
    assert_held_back(daemon, share, "has no checksum")


@each_kind
@pytest.mark.parametrize("rescue", ["checksum", "force", "writing again"])
def test_data_in_doubt_can_still_land(daemon, local_disk, share, how, rescue):
    with (daemon.path / "model.pt").open(how, 0) as file:
        write_new(file, in_order=rescue == "checksum" or (rescue, how) == ("writing again", "r+b"))
        fail_next_sync(local_disk, newest_data(daemon))
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO
        if rescue == "writing again":
            file.truncate(0)
            write_new(file, in_order=False)
    share.heal()
    assert sync(daemon, *["--force"] * (rescue == "force")).returncode == 0
    assert files_in(share.disk) == files_in(daemon.path) == {"model.pt": NEW}


@each_kind
def test_a_checksum_finds_a_loss_that_no_sync_has_heard_of(daemon, share, how):
    with (daemon.path / "model.pt").open(how, 0) as file:
        write_new(file, in_order=True)
        lose_a_page(newest_data(daemon))
    assert_held_back(daemon, share, "damaged")


def test_an_edit_that_is_damaged_on_its_way_is_reported(daemon, share):
    with (daemon.path / "model.pt").open("r+b", 0) as file:
        file.write(b"x" * 3 * MIB)
        data = newest_data(daemon)
    share.set(hang="write")
    share.set(only="model.pt", write_errno=0)
    wait_for(lambda: share.counters().held_calls, "the edit to begin")
    overwrite(data, bytes(4 * KIB), 3 * MIB - 4 * KIB)
    share.heal()
    wait_for(lambda: "damaged" in (daemon.status()["last_error"] or ""), "the report")
    assert sync(daemon, "--set-aside", daemon.path / "model.pt").returncode == 1


def test_a_failure_behind_a_large_save_outlives_the_serving_process(daemon, local_disk, share):
    """After one save that is synced, the next is synced along the way, which takes the disk's one report."""
    content = os.urandom(MIB) * 49
    with (daemon.path / "first.pt").open("wb", 0) as file:
        file.write(content)
        os.fsync(file.fileno())
        (daemon.path / "first.pt").unlink()
    with (daemon.path / "model.pt").open("wb", 0) as file:
        fail_next_sync(local_disk, newest_data(daemon))
        file.write(content)
        wait_for(lambda: "failed to store" in daemon.stderr, "the report")
        restart(daemon)
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO
    assert_held_back(daemon, share, "has no checksum")
