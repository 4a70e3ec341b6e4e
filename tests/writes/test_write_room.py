"""A save succeeds whenever the share would take it: past a full stage, a full disk, and others' backlogs."""

import contextlib
import errno
import os
import signal
import subprocess
import tempfile

import pytest
from writing import files_in, fsync_path

from helpers import as_user, disk_usage, drop_pages, errno_of
from rig import KIB, MIB, make_file, run_stoker, wait_for

ALICE, BOB = 4001, 4002
LARGE = os.urandom(MIB) * 7 + b"tail"


@pytest.fixture
def small(start_node, share):
    (share.disk / "model.pt").write_bytes(b"old")
    return start_node("back", "--cache-size", "4M")


@pytest.mark.parametrize("way", ["in place", "renamed", "renamed while open", "read-only"])
def test_a_file_larger_than_the_cache_lands_whole(small, way):
    final = small.path / "model.pt"
    path = final if way == "in place" else small.path / "draft"
    mode = 0o400 if way == "read-only" else 0o644
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, mode), "r+b", 0) as file:
        file.write(LARGE[: 6 * MIB])
        if way == "renamed while open":
            path.rename(final)
        file.write(LARGE[6 * MIB :])
        os.fsync(file.fileno())
        assert disk_usage(small.daemon.cache) <= 4 * MIB
        assert (small.disk / "model.pt").read_bytes() == b"old"
        drop_pages(f"/proc/self/fd/{file.fileno()}")
        assert os.pread(file.fileno(), 8 * MIB, 0) == LARGE
    if way in ("renamed", "read-only"):
        path.rename(final)
    small.sync()
    assert files_in(small.disk) == files_in(small.path) == {"model.pt": LARGE}
    assert (small.disk / "model.pt").stat().st_mode & 0o777 == mode


def test_a_large_file_keeps_its_place_in_the_order(small):
    small.hold_flusher()
    (small.path / "model.pt").write_bytes(LARGE)
    (small.path / "_SUCCESS").touch()
    assert small.try_sync().returncode == 1
    assert [path.name for path in small.disk.glob("[!.]*")] == ["model.pt"]
    assert (small.disk / "model.pt").read_bytes() == b"old"
    small.release_flusher()
    assert files_in(small.disk) == {"model.pt": LARGE, "_SUCCESS": b""}


def test_a_large_file_may_be_cut_rewritten_and_sparse(small):
    with (small.path / "model.pt").open("wb", 0) as file:
        file.seek(20 * MIB)
        file.write(LARGE)
        file.truncate(21 * MIB)
        os.pwrite(file.fileno(), b"head", 0)
    small.sync()
    assert (small.disk / "model.pt").read_bytes() == b"head".ljust(20 * MIB, b"\0") + LARGE[:MIB]
    assert disk_usage(small.disk) < 2 * MIB


@pytest.mark.parametrize("unlinked", ["at once", "later"])
def test_a_large_scratch_file_leaves_nothing(small, unlinked):
    fd, path = tempfile.mkstemp(dir=small.path)
    with open(fd, "r+b", 0) as file:
        if unlinked == "at once":
            os.unlink(path)
        file.write(LARGE)
        if unlinked == "later":
            os.unlink(path)
        drop_pages(f"/proc/self/fd/{fd}")
        assert os.pread(fd, 8 * MIB, 0) == LARGE
    small.sync()
    wait_for(lambda: os.listdir(small.disk) == ["model.pt"], "the scratch file to go")


def test_a_large_edit_and_a_large_log_drain_as_they_are_written(small):
    for name, how in ("model.pt", "r+b"), ("train.log", "ab"):
        with (small.path / name).open(how) as file:
            file.write(LARGE)
    small.sync()
    assert files_in(small.disk) == {"model.pt": LARGE, "train.log": LARGE}


def test_a_large_save_outlives_the_serving_process(share, mount):
    daemon = mount(share.path, "--writes", "back", "--cache-size", "4M")
    with (daemon.path / "model.pt").open("wb", 0) as file:
        file.write(LARGE[: 6 * MIB])
        os.kill(pid := daemon.status()["pid"], signal.SIGKILL)
        wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")
        file.write(LARGE[6 * MIB :])
    run_stoker("sync", daemon.path, check=True)
    assert files_in(share.disk) == {"model.pt": LARGE}


@pytest.mark.parametrize("state", ["closed", "synced", "half written"])
def test_a_large_save_is_recovered_like_any_other(small, state):
    small.hold_flusher()
    fd = os.open(small.path / "model.pt", os.O_WRONLY | os.O_TRUNC)
    os.write(fd, LARGE)
    if state != "half written":
        (os.close if state == "closed" else os.fsync)(fd)
    small.crash()
    if state != "closed":
        errno_of(lambda: os.close(fd))
    small.reboot()
    small.start()
    if state == "closed":
        assert (small.path / "model.pt").read_bytes() == LARGE
    small.share.heal()
    assert small.try_sync(timeout=30).returncode == (state != "closed")
    small.daemon.stop()
    found = files_in(small.disk)
    assert found.pop("model.pt") == (LARGE if state == "closed" else b"old")
    assert [(name[:24], data) for name, data in found.items()] == [("model.pt.stoker-conflict", LARGE)] * (
        state != "closed"
    )


@pytest.mark.parametrize("fault", [{"space": 5 * MIB}, {"close_errno": errno.EDQUOT}], ids=["write", "close"])
def test_a_large_save_hears_the_shares_refusal(small, fault):
    small.share.set(**fault)
    assert errno_of(lambda: (small.path / "model.pt").write_bytes(LARGE)) in (errno.ENOSPC, errno.EDQUOT)
    (small.path / "model.pt").unlink()
    small.share.heal()
    (small.path / "next.pt").write_bytes(b"next")
    small.sync()
    wait_for(lambda: files_in(small.disk) == {"next.pt": b"next"}, "the half to go")


# A disk that another job fills


@pytest.fixture
def disk(scratch):
    """A small filesystem of its own. Ask for it before anything that mounts."""
    image, path = scratch / "image", scratch / "small"
    path.mkdir()
    with image.open("wb") as file:
        file.truncate(64 * MIB)
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", image], check=True)
    subprocess.run(["mount", "-o", "loop", image, path], check=True)
    yield path
    subprocess.run(["umount", "-l", path], check=True)


def fill(disk):
    with (disk / "other-job").open("ab", 0) as file:
        for size in MIB, 4 * KIB:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(size))
            os.fsync(file.fileno())


def save(path, content):
    with path.with_suffix(".tmp").open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".tmp").rename(path)
    fsync_path(path.parent)


def test_clean_data_makes_way_on_a_full_disk(disk, start_node, share):
    make_file(share.disk / "shard.tar", 20 * MIB)
    node = start_node("back", cache=disk / "cache")
    run_stoker("warm", node.path / "shard.tar", check=True)
    wait_for(lambda: disk_usage(disk / "cache") > 19 * MIB, "the shard to be on the disk")
    share.set(write_errno=errno.EIO)  # so the saves can go nowhere else
    for index in range(3):
        fill(disk)
        save(node.path / f"{index}.pt", LARGE[: 2 * MIB])
    assert disk_usage(disk / "cache/stoker-cache") > 5 * MIB
    node.release_flusher()
    assert [(share.disk / f"{index}.pt").read_bytes() for index in range(3)] == [LARGE[: 2 * MIB]] * 3


@pytest.mark.parametrize("moment", ["before the first save", "during a save"])
def test_saves_go_to_the_share_while_the_disk_has_nothing_to_give(disk, start_node, share, moment):
    node = start_node("back", cache=disk / "cache")
    if moment == "before the first save":
        fill(disk)
    with (node.path / "first.pt").open("wb", 0) as file:
        file.write(LARGE[:MIB])
        fill(disk)
        file.write(LARGE[MIB:])
        os.fsync(file.fileno())
    fill(disk)
    save(node.path / "second.pt", LARGE)
    (node.path / "first.pt").unlink()
    node.sync()
    assert files_in(share.disk) == files_in(node.path) == {"second.pt": LARGE}

    (disk / "other-job").unlink()
    share.set(only="third*", write_errno=errno.EIO)

    def is_staged():
        with contextlib.suppress(OSError):
            save(node.path / "third.pt", LARGE)
            return True

    wait_for(is_staged, "saves to be staged again")


# Several users


@pytest.mark.parametrize("size", [100 * KIB, 0], ids=["data", "names"])
def test_a_stuck_user_leaves_room_for_the_others(start_node, share, size):
    for name, uid in ("alice", ALICE), ("bob", BOB):
        (share.disk / name).mkdir()
        os.chown(share.disk / name, uid, uid)
    node = start_node("back", "--allow-other", "--cache-size", "2M")

    def run(uid, script):
        return subprocess.run([*as_user(uid), "sh", "-ec", script], cwd=node.path, check=False).returncode

    share.set(write_errno=errno.EDQUOT)
    assert run(ALICE, f"i=0; while true; do i=$((i + 1)); head -c {size} /dev/urandom > alice/$i; done") != 0
    assert run(BOB, "head -c 100k /dev/zero > bob/staged.pt") == 0
    share.set(only="alice/*")
    assert run(BOB, "head -c 5M /dev/zero > bob/large.pt") == 0
    expected = {"staged.pt": bytes(100 * KIB), "large.pt": bytes(5 * MIB)}
    wait_for((share.disk / "bob/large.pt").exists, "bob's files to land")
    assert files_in(share.disk / "bob") == expected
    node.crash()


def test_a_save_does_not_wait_for_room_that_a_full_journal_cannot_free(local_disk, start_on_local_disk):
    node = start_on_local_disk("back")
    with contextlib.suppress(OSError), (node.path / "old.pt").open("wb", buffering=0) as file:
        file.write(b"old")
        local_disk.reset()
        local_disk.fail_call(1, errno.EDQUOT, lasting=True)
        (node.path / "old.pt").unlink()
    with subprocess.Popen(["sh", "-c", f"echo new >{node.path}/new.pt"]) as save:
        try:
            save.wait(timeout=60)
        finally:
            local_disk.heal()
    node.drain()
    assert save.returncode != 0 or (node.disk / "new.pt").read_text() == "new\n"


def test_a_disk_that_was_full_refuses_nothing_once_it_has_room(local_disk, start_on_local_disk):
    node = start_on_local_disk("back")
    (node.disk / "train.log").write_bytes(b"1")
    with (node.path / "train.log").open("ab", 0) as log:
        local_disk.fail_call(1, errno.ENOSPC, calls="changes", lasting=True)
        assert errno_of(lambda: log.write(b"lost")) == errno.ENOSPC
        local_disk.heal()
        log.write(b"2")
    node.sync()
    assert (node.disk / "train.log").read_bytes() == b"12"
