"""With `--writes back`: when a file is sealed, the order in which changes land, and the limits on staging."""

import errno
import json
import os
import pty
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from writing import GATE, LONG_AGO_NS, files_in

from helpers import disk_usage, errno_of, overwrite, read_or_none, wait_until_reads
from rig import KIB, MIB, is_mounted, make_file, stoker_program, wait_for
from stalls import unless_stalled


def let_the_flusher_run(node):
    """Returns once an append to a log, which nothing holds back, has been made and has landed."""
    with (node.path / "clock.log").open("ab") as log:
        log.write(b".")
    wait_until_reads(node.disk / "clock.log", (node.path / "clock.log").read_bytes())


def landed(node):
    names = files_in(node.disk).items()
    return {name: data for name, data in names if name != "clock.log" and "/.stoker-" not in f"/{name}"}


@pytest.fixture
def back(share, start_node):
    (share.disk / "clock.log").write_bytes(b".")
    return start_node("back")


def test_a_save_does_not_wait_for_the_share(back):
    back.share.set(hang=["write", "sync", "close"])
    with (back.path / "draft").open("wb") as file:
        file.write(content := os.urandom(3 * MIB))
        os.fsync(file.fileno())
    (back.path / "draft").rename(back.path / "model.pt")
    wait_for(lambda: back.share.counters().held_calls, "the flusher to begin")
    assert (back.path / "model.pt").read_bytes() == content
    assert sorted(os.listdir(back.path)) == ["clock.log", "model.pt"]
    assert landed(back) == {}
    back.share.heal()
    wait_until_reads(back.disk / "model.pt", content)


@pytest.mark.parametrize("replaces", [False, True], ids=["new", "replacing"])
@pytest.mark.parametrize("event", ["fsync", "rename", "link", "close of a copy", "close of another writer"])
def test_a_file_is_sealed_by_its_last_close_alone(back, event, replaces):
    path = back.path / "model.pt"
    before = {"model.pt": b"old"} if replaces else {}
    if replaces:
        (back.disk / "model.pt").write_bytes(b"old")
    written = back.path / "draft" if event == "rename" else path

    with written.open("wb", buffering=0) as file:
        file.write(b"first ")
        {
            "fsync": lambda: os.fsync(file.fileno()),
            "rename": lambda: written.rename(path),
            "link": lambda: os.link(path, back.path / "best.pt"),
            "close of a copy": lambda: os.close(os.dup(file.fileno())),
            "close of another writer": lambda: path.open("r+b").close(),
        }[event]()
        let_the_flusher_run(back)
        assert landed(back) == before
        file.write(b"second")
    wait_until_reads(back.disk / "model.pt", b"first second")


@pytest.mark.parametrize("event", ["rename", "link"])
def test_naming_an_open_file_holds_back_later_changes(back, event):
    (back.disk / "old.pt").write_bytes(b"old")
    with (back.path / "draft").open("wb", buffering=0) as file:
        file.write(b"new")
        getattr(os, event)(back.path / "draft", back.path / "new.pt")
        (back.path / "old.pt").unlink()
        let_the_flusher_run(back)
        assert landed(back) == {"old.pt": b"old"}
    wait_for(lambda: not (back.disk / "old.pt").exists(), "the removal")
    assert (back.disk / "new.pt").read_bytes() == b"new"


def test_a_marker_waits_for_a_shard_whose_release_comes_late(back):
    """A map, or a child's copy of the descriptor, delays the release."""
    back.share.set(trace=True)
    with (back.path / "shard").open("wb", buffering=0) as file:
        file.write(b"shard")
        copy = os.dup(file.fileno())
    closed = time.monotonic()
    (back.path / "_SUCCESS").write_bytes(b"marker")
    time.sleep(0.5)
    is_early = (back.disk / "_SUCCESS").exists() and time.monotonic() - closed < 4
    os.close(copy)
    assert not is_early
    wait_until_reads(back.disk / "_SUCCESS", b"marker")
    wait_until_reads(back.disk / "shard", b"shard")


def test_a_file_that_stays_open_does_not_hold_the_rest_for_ever(back):
    with (back.path / "open").open("wb", buffering=0) as file:
        file.write(b"data")
        os.close(os.dup(file.fileno()))
        (back.path / "later").write_bytes(b"later")
        wait_until_reads(back.disk / "later", b"later")
        assert landed(back) == {"later": b"later"}


def test_sync_sends_an_open_file_as_it_stands(back):
    with (back.path / "file.bin").open("wb", buffering=0) as file:
        file.write(b"first ")
        back.sync()
        assert landed(back) == {"file.bin": b"first "}
        file.write(b"second")
        os.pwrite(file.fileno(), b"F", 0)
    back.sync()
    assert landed(back) == {"file.bin": b"First second"}


@pytest.mark.parametrize(
    ("name", "how"), [("train.log", "wb"), ("events.out.tfevents.1.host", "wb"), ("metrics.jsonl", "ab")]
)
def test_a_log_that_stays_open_reaches_the_share_by_its_appends(back, name, how):
    content = b""
    with (back.path / name).open(how, buffering=0) as log:
        for _ in range(2):
            content += (line := os.urandom(50 * KIB).hex().encode() + b"\n")
            log.write(line)
            wait_until_reads(back.disk / name, content)
    back.sync()
    assert back.share.counters().bytes_written <= len(content) + 8 * KIB


def test_changes_land_in_the_order_made(back):
    for name in "old/shard", "old/_SUCCESS":
        make_file(back.disk / name, 10)
    back.share.set(trace=True, bandwidth=40 * MIB)
    back.hold_flusher()
    (back.path / "new").mkdir()
    for name, size in ("large", 4 * MIB), ("small", 10), ("_SUCCESS", 0):
        make_file(back.path / "new" / name, size)
    (back.path / "latest").symlink_to("new")
    for name in "old/_SUCCESS", "old/shard":
        (back.path / name).unlink()
    back.release_flusher()

    expected = ["new/large", "new/small", "new/_SUCCESS", "latest", "old/_SUCCESS", "old/shard"]
    namings = [
        change for change in back.share.trace() if change.call in ("create", "link", "rename", "remove")
    ]
    names = [change.new_path or change.path for change in namings]
    assert [name for name in names if name in expected] == expected


def test_edits_land_in_place_in_the_order_of_their_fsyncs(back):
    """A database's log must be on the share before the pages that it protects."""
    for name in "data", "undo":
        make_file(back.disk / name, 10 * KIB)
    inodes = [(back.disk / name).stat().st_ino for name in ("data", "undo")]
    back.hold_flusher()
    back.share.set(trace=True)
    with (back.path / "data").open("r+b", buffering=0) as data, (back.path / "undo").open("r+b", 0) as undo:
        data.write(b"page")
        for file in undo, data:
            file.write(b"record")
            os.fsync(file.fileno())
    back.release_flusher()
    writes = [change.path for change in back.share.trace() if change.call == "write"]
    assert list(dict.fromkeys(path for path in writes if path in ("data", "undo"))) == ["undo", "data"]
    assert [(back.disk / name).stat().st_ino for name in ("data", "undo")] == inodes


def test_work_that_was_undone_leaves_nothing(back):
    back.hold_flusher()
    make_file(back.path / "scratch.tmp", 2 * MIB).unlink()
    back.release_flusher()
    assert sorted(os.listdir(back.disk)) == ["clock.log", GATE]
    with unless_stalled():
        assert back.share.counters().bytes_written < MIB


def test_skipping_a_deleted_checkpoint_never_leaves_the_share_without_one(back):
    (back.disk / "1.pt").write_bytes(b"first")
    back.hold_flusher()
    for step in 2, 3:
        (back.path / f"{step}.pt").write_bytes(b"checkpoint")
        (back.path / f"{step - 1}.pt").unlink()
    back.share.set(only="3.pt")
    assert back.try_sync(timeout=1).returncode == 1
    assert landed(back)


def test_mkdir_goes_straight_to_the_share_unless_its_path_is_pending(back):
    (back.disk / "old").mkdir()
    back.hold_flusher()
    (back.path / "step-1").mkdir()
    (back.path / "old").rename(back.path / "moved")
    (back.path / "moved/inner").mkdir()
    (back.path / "old").mkdir()
    assert [str(path.relative_to(back.disk)) for path in sorted(back.disk.glob("**/"))] == [
        ".",
        "old",
        "step-1",
    ]
    back.release_flusher()
    assert (back.disk / "moved/inner").is_dir()
    assert os.listdir(back.disk / "old") == []


def test_writes_in_a_tensor_store_go_straight_to_the_share(back):
    (back.disk / "store/blocks").mkdir(parents=True)
    (back.disk / "store/stoker.json").write_text('{"format": "stoker", "version": 1}')
    back.hold_flusher()
    (back.path / "store/blocks/data").write_bytes(b"rows")
    assert read_or_none(back.disk / "store/blocks/data") == b"rows"


@pytest.mark.parametrize("error", ["ENOSPC", "EDQUOT", "EIO", "ESTALE", "EACCES"])
def test_data_that_cannot_land_stays_shows_and_is_retried(back, error):
    number = getattr(errno, error)
    back.share.set(write_errno=number)
    content = make_file(back.path / "model.pt", 300 * KIB).read_bytes()
    wait_for(lambda: os.strerror(number) in (back.status()["last_error"] or ""), "the error to show")
    status = back.status()
    assert "model.pt" in status["last_error"]
    assert status["dirty_bytes"] >= len(content)
    assert status["oldest_dirty_seconds"] > 0

    result = back.try_sync()
    assert result.returncode == 1
    assert "model.pt" in result.stdout + result.stderr
    assert os.strerror(number) in result.stdout + result.stderr

    back.share.heal()
    wait_until_reads(back.disk / "model.pt", content)
    wait_for(lambda: back.status()["dirty_bytes"] == 0, "the count to fall")
    wait_for(lambda: back.status()["oldest_dirty_seconds"] == 0, "the age to fall")
    assert files_in(back.disk).keys() == {"clock.log", "model.pt"}


def test_sync_ends_by_itself_when_an_entry_cannot_land(back, stoker):
    back.hold_flusher()
    (back.path / 'odd "name"\n').write_bytes(b"data")
    result = stoker("sync", back.path, "--json")
    assert result.returncode == 1
    assert json.dumps('odd "name"\n')[1:] in json.dumps(json.loads(result.stdout))


def test_sync_gives_up_on_a_hung_share_at_its_timeout(back):
    back.share.set(hang="write")
    (back.path / "model.pt").write_bytes(b"data")
    result = back.try_sync()
    assert result.returncode == 1
    assert "model.pt" in result.stdout + result.stderr


def test_sync_shows_progress_on_a_terminal_alone(back):
    back.share.set(bandwidth=4 * MIB)
    make_file(back.path / "first", 4 * MIB)
    terminal, device = pty.openpty()
    with open(terminal, "rb", buffering=0) as screen:
        subprocess.run([stoker_program(), "sync", back.path], stdout=device, stderr=device, check=True)
        os.write(device, b"\n")
        os.close(device)
        with unless_stalled():
            assert b"%" in screen.read(64 * KIB)
    make_file(back.path / "second", 2 * MIB)
    assert back.try_sync(timeout=30).stderr == ""


def test_a_stuck_entry_holds_back_later_ones_until_it_is_set_aside(back):
    (back.disk / "old.pt").write_bytes(b"old")
    back.share.set(only="stuck.pt", write_errno=errno.EACCES)
    content = make_file(back.path / "stuck.pt", 100 * KIB).read_bytes()
    (back.path / "later.pt").write_bytes(b"later")
    assert back.try_sync().returncode == 1
    let_the_flusher_run(back)
    assert landed(back) == {"old.pt": b"old"}

    result = back.try_sync("--set-aside", back.path / "stuck.pt", timeout=30)
    assert result.returncode == 1
    back.sync()
    assert files_in(back.disk) == {"old.pt": b"old", "later.pt": b"later", "clock.log": b".."}
    assert back.status()["dirty_bytes"] == 0

    [kept] = [name for name, data in files_in(back.daemon.cache).items() if data == content]
    assert os.path.dirname(kept) in result.stdout + result.stderr
    assert back.daemon.stop() == 0
    back.start()
    assert (back.daemon.cache / kept).read_bytes() == content


def test_setting_aside_what_is_not_pending_is_an_error(back):
    result = back.try_sync("--set-aside", back.path / "clock.log")
    assert result.returncode == 1
    assert "clock.log" in result.stderr
    assert (back.path / "clock.log").read_bytes() == b"."


def test_evict_and_refresh_leave_unflushed_data_alone(back, stoker):
    expected = bytearray(make_file(back.disk / "edited", 200 * KIB).read_bytes())
    back.hold_flusher()
    overwrite(back.path / "edited", b"edit")
    expected[:4] = b"edit"
    (back.path / "new").write_bytes(b"new")
    for command in "evict", "refresh":
        stoker(command, back.path, check=True)
        assert [(back.path / name).read_bytes() for name in ("edited", "new")] == [expected, b"new"]
    back.release_flusher()
    assert landed(back) == {"edited": expected, "new": b"new"}


def test_holes_and_times_survive_a_share_without_fallocate(back):
    back.share.set(nfs3=True)
    with (back.path / "sparse").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 8 * KIB)
        file.seek(64 * MIB)
        file.write(b"end")
    os.utime(back.path / "sparse", ns=(LONG_AGO_NS, LONG_AGO_NS))
    back.sync()
    info = (back.disk / "sparse").stat()
    assert (info.st_size, info.st_mtime_ns) == (64 * MIB + 3, LONG_AGO_NS)
    assert info.st_blocks * 512 < 4 * MIB


def test_an_xattr_that_the_share_cannot_keep_stops_nothing(back):
    back.share.set(nfs3=True)
    with (back.path / "file").open("wb") as file:
        file.write(b"data")
        assert errno_of(lambda: os.setxattr(file.fileno(), "user.a", b"1")) == errno.EOPNOTSUPP
    back.sync()
    assert landed(back) == {"file": b"data"}


def test_the_flusher_obeys_the_bandwidth(start_node):
    node = start_node("back", "--bandwidth", "4M")
    start = time.monotonic()
    make_file(node.path / "model.pt", 10 * MIB)
    node.sync()
    assert time.monotonic() - start > 1.5


def test_a_read_does_not_wait_behind_the_flusher(back):
    content = make_file(back.disk / "sample.jpg", 100 * KIB).read_bytes()
    back.share.set(hang="write")
    for index in range(80):
        make_file(back.path / f"{index}.pt", 10 * KIB)
    wait_for(lambda: back.share.counters().held_calls, "the flusher to be held")
    assert (back.path / "sample.jpg").read_bytes() == content


def test_unflushed_data_is_not_evicted_by_reads(start_node, share):
    names = [make_file(share.disk / f"train/{index}.bin", 2 * MIB).name for index in range(16)]
    node = start_node("back", "--cache-size", "24M")
    node.hold_flusher()
    content = make_file(node.path / "model.pt", 8 * MIB).read_bytes()
    for name in names:
        assert len((node.path / "train" / name).read_bytes()) == 2 * MIB
        assert disk_usage(node.daemon.cache) <= 24 * MIB
    node.release_flusher()
    assert (share.disk / "model.pt").read_bytes() == content


@pytest.mark.concurrent
def test_writers_wait_for_the_flusher_when_staging_is_full(start_node, share):
    node = start_node("back", "--cache-size", "24M")
    share.set(bandwidth=40 * MIB)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(make_file, node.path / f"{index}.pt", 4 * MIB, index) for index in range(16)]
        while not all(save.done() for save in saves):
            assert disk_usage(node.staging) <= 24 * MIB
            time.sleep(0.02)
    node.sync()
    for save in saves:
        assert (share.disk / save.result().name).read_bytes() == save.result().read_bytes()


def test_writers_get_enospc_when_neither_the_stage_nor_the_share_takes_it(start_node):
    node = start_node("back", "--cache-size", "24M")
    node.share.set(write_errno=errno.EIO)
    kept = make_file(node.path / "kept.pt", 8 * MIB).read_bytes()
    assert errno_of(lambda: make_file(node.path / "large.pt", 20 * MIB)) == errno.ENOSPC
    assert disk_usage(node.daemon.cache) <= 24 * MIB

    (node.path / "large.pt").unlink()
    node.release_flusher()
    make_file(node.path / "next.pt", 8 * MIB)
    node.sync()
    assert sorted(files_in(node.disk)) == ["kept.pt", "next.pt"]
    assert (node.disk / "kept.pt").read_bytes() == kept


def test_staging_does_not_grow_with_what_has_landed(back):
    for index in range(250):
        (back.path / f"{index % 10}-{'n' * 200}").write_bytes(b"data")
    back.sync()
    wait_for(lambda: disk_usage(back.staging) < 52 * KIB, "staging to shrink")


@pytest.mark.parametrize("writes", ["back", "collective"])
def test_staging_needs_a_cache_directory_on_a_local_disk(share, scratch, stoker, writes):
    (scratch / "mount").mkdir()
    for flags, status, cause in (
        ([], 2, "--cache-dir"),
        (["--cache-dir", share.path / "cache"], 1, "local"),
        (["--cache-dir", scratch / "cache", "--cache-size", 0], 2, "--cache-size"),
        (["--cache-dir", scratch / "cache", "--read-only"], 2, "--read-only"),
    ):
        result = stoker("mount", share.disk, scratch / "mount", "--writes", writes, *flags)
        assert result.returncode in (1, status)
        assert cause in result.stderr
        assert not is_mounted(scratch / "mount")


def test_a_disk_error_behind_a_large_save_reaches_its_fsync(local_disk, start_on_local_disk):
    """After one save that is synced, the next is synced along the way, which takes the disk's one report."""
    node = start_on_local_disk("back")
    content = os.urandom(MIB) * 56
    with (node.path / "first.pt").open("wb", 0) as file:
        file.write(content)
        os.fsync(file.fileno())
    node.sync()
    assert (node.disk / "first.pt").read_bytes() == content

    with (node.path / "second.pt").open("wb", 0) as file:
        local_disk.set(only="*/" + max(node.staging.glob("*.data")).name)
        local_disk.fail_call(1, errno.EIO, calls="sync")
        file.write(content)
        wait_for(lambda: local_disk.counters().faults, "a sync that the writer has not asked for")
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EIO


def test_a_directory_of_unflushed_files_is_not_looked_up_for_each(back):
    back.hold_flusher()
    (back.path / "out").mkdir()
    (back.path / "out/first").touch()
    before, began = back.status()["requests"]["lookup"], time.monotonic()
    for index in range(200):
        (back.path / f"out/{index}").write_bytes(b"data")
    expiries = 20 * (1 + time.monotonic() - began)
    assert back.status()["requests"]["lookup"] - before < 200 + expiries
