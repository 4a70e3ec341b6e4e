"""Which file is which, on sources whose numbers, clocks and handles cannot be relied on."""

import errno
import fcntl
import mmap
import os
import shutil
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import await_cached, both_modes, drop_pages, errno_of, open_files
from rig import KIB, MIB, forget_inodes, make_file, replace_file, wait_for
from stalls import unless_stalled

LONG_AGO = (1_600_000_000, 1_600_000_000)
LIKE_SSHFS = {"own_inodes": True, "whole_seconds": True, "no_ctime": True, "cache_seconds": 1}


def make_twins(directory, count):
    """Files that differ in nothing but their names and bytes, as an archive's do."""
    paths = [
        make_file(directory / f"shard-{index}.tar", 100 * KIB, seed=str(index)) for index in range(count)
    ]
    for path in paths:
        os.utime(path, LONG_AGO)
    return {path.name: path.read_bytes() for path in paths}


@both_modes
@pytest.mark.parametrize("remounts_stoker", [False, True])
def test_a_new_mount_of_the_share_mixes_up_no_files_and_keeps_the_cache(share, mount, mode, remounts_stoker):
    share.set(**LIKE_SSHFS)
    twins = make_twins(share.disk, 8)
    daemon = mount(share.path, *mode, "--no-prefetch")
    for name, content in twins.items():
        assert (daemon.path / name).read_bytes() == content
        await_cached(daemon.path / name)
    if remounts_stoker:
        daemon.stop()
    share.restart()
    share.set(**LIKE_SSHFS)
    if remounts_stoker:
        daemon = mount(share.path, *mode, "--no-prefetch", cache=daemon.cache)
    time.sleep(1)
    fetched = daemon.status()["source_read_bytes"]
    for name, content in reversed(twins.items()):
        drop_pages(daemon.path / name)
        assert (daemon.path / name).read_bytes() == content
    assert daemon.status()["source_read_bytes"] == fetched


@both_modes
def test_files_and_directories_outlast_their_numbers(share, mount, mode):
    share.set(own_inodes=True, cache_seconds=1)
    content = make_file(share.disk / "job/train.tar", 4 * MIB).read_bytes()
    root = mount(share.path, *mode, "--no-prefetch").path
    directory = os.open(root / "job", os.O_RDONLY)
    with (root / "job/train.tar").open("rb", buffering=0) as file:
        file.read(100)
        time.sleep(2.2)  # idle descriptors are closed
        forget_inodes(share.path)
        assert os.listdir(root / "job") == ["train.tar"]
        assert os.pread(file.fileno(), 100, 3 * MIB) == content[3 * MIB :][:100]
    assert os.readlink(f"/proc/self/fd/{directory}") == str(root / "job")
    os.close(directory)


@pytest.mark.parametrize("writes", ["through", "back"])
def test_twins_that_pass_through_one_temporary_name_stay_apart(share, mount, stoker, writes):
    share.set(**LIKE_SSHFS)
    root = mount(share.path, "--writes", writes).path
    contents = [bytes([index]) * 100 * KIB for index in range(4)]
    for index, content in enumerate(contents):
        for name in f"shard-{index}", "last":
            (root / "draft").write_bytes(content)
            os.utime(root / "draft", LONG_AGO)
            stoker("sync", root, check=True)
            assert (root / "draft").read_bytes() == content
            (root / "draft").rename(root / name)
            stoker("sync", root, check=True)
            assert (root / name).read_bytes() == content
    for index, content in enumerate(contents):
        drop_pages(root / f"shard-{index}")
        assert (root / f"shard-{index}").read_bytes() == content


@both_modes
@pytest.mark.parametrize("skew", [-300, -1, 3, 300])
def test_two_writes_in_one_second_of_a_wrong_clock(share, mount, mode, skew):
    share.set(whole_seconds=True, skew_seconds=skew)
    daemon = mount(share.path, *mode)
    time.sleep(1.02 - time.time() % 1)
    for content in b"step 1", b"step 2":
        (share.disk / "state.json").write_bytes(content)
        assert (daemon.path / "state.json").read_bytes() == content or mode
    time.sleep(1.1)
    assert (daemon.path / "state.json").read_bytes() == b"step 2"
    daemon.stop()
    assert (mount(share.path, *mode, cache=daemon.cache).path / "state.json").read_bytes() == b"step 2"


@pytest.mark.parametrize("change", [os.unlink, lambda path: replace_file(path, b"next")])
@pytest.mark.parametrize("crashes", [False, True])
def test_an_open_file_outlasts_its_name(share, mount, change, crashes):
    real = make_file(share.disk / "last.pt", 8 * MIB)
    content = real.read_bytes()
    daemon = mount(share.disk, "--no-prefetch")
    with (daemon.path / "last.pt").open("rb", buffering=0) as file:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        assert file.read(10) == content[:10]
        change(real)
        if crashes:
            wait_for(lambda: f"{real} (deleted)" in open_files(daemon.pid), "the supervisor to have the file")
            os.kill(daemon.status()["pid"], signal.SIGKILL)
        time.sleep(0.1)
        assert os.fstat(file.fileno()).st_nlink == 0
        fcntl.flock(file, fcntl.LOCK_SH)
        assert os.pread(file.fileno(), 10, 4 * MIB) == content[4 * MIB :][:10]
        assert mapped[-10:] == content[-10:]
        with open(f"/proc/self/fd/{file.fileno()}", "rb") as again:
            assert again.read() == content
        mapped.close()


def test_a_cached_file_is_read_to_its_end_where_opens_are_not_seen(share, mount):
    real = make_file(share.disk / "shard.tar", 2 * MIB)
    path = mount(share.path, "--read-only").path / real.name
    content = path.read_bytes()
    await_cached(path)
    with path.open("rb", buffering=0) as file:
        time.sleep(2.2)
        replace_file(real, b"next")
        assert file.read(2 * MIB) == content


@pytest.mark.concurrent
def test_a_name_that_keeps_changing_files_always_opens(share, mount):
    roots = [mount(share.disk).path for _ in range(2)] * 2
    content = b"k" * 70_000

    def publish_and_lock(root):
        for _ in range(150):
            draft = root / f"{uuid.uuid4()}.tmp"
            draft.write_bytes(content)
            draft.replace(root / "kernel.cubin")
            assert (root / "kernel.cubin").read_bytes() == content
            with (root / "data.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (root / "data.lock").unlink(missing_ok=True)

    with ThreadPoolExecutor(len(roots)) as pool:
        list(pool.map(publish_and_lock, roots))


@pytest.mark.parametrize("flags", [(), ("--stable", "."), ("--writes", "back")], ids=str)
def test_a_tree_that_was_just_read_or_written_can_be_removed(share, mount, stoker, flags):
    share.set(silly_rename=True)
    root = mount(share.path, *flags).path
    for step in range(5):
        make_file(share.disk / f"step-{step}/model.pt", 3 * MIB)
    for step in range(5):
        (root / f"step-{step}/model.pt").read_bytes()
        (root / f"step-{step}/note").write_bytes(b"read")
        shutil.rmtree(root / f"step-{step}")
    stoker("sync", root, check=True)
    assert os.listdir(share.disk) == []


@pytest.mark.parametrize("name", ["model.safetensors", "shard.tar"])
@pytest.mark.parametrize(
    "remove", [os.unlink, lambda path: replace_file(path, b"new")], ids=["unlink", "replace"]
)
@unless_stalled()
def test_a_file_that_is_being_fetched_ahead_leaves_no_hidden_name(share, mount, name, remove):
    make_file(share.disk / name, 32 * MIB)
    share.set(silly_rename=True, bandwidth=10_000_000)
    root = mount(share.path).path
    with (root / name).open("rb", buffering=0) as file:
        file.read(3 * MIB)
        time.sleep(0.3)  # until the kernel's own read-ahead has ended
    remove(root / name)
    assert set(os.listdir(share.disk)) <= {name}


@both_modes
def test_a_closed_file_does_not_keep_others_from_removing_its_directory(share, mount, mode):
    share.set(silly_rename=True)
    make_file(share.disk / "step/model.pt", 3 * MIB)
    (mount(share.path, *mode).path / "step/model.pt").read_bytes()
    (share.path / "step/model.pt").unlink()
    wait_for(lambda: not os.listdir(share.disk / "step"), "the daemon to close the file")


@pytest.mark.parametrize("mode", ["through", "back"])
@pytest.mark.parametrize("is_edited", [False, True])
@pytest.mark.parametrize(
    "remove", [os.unlink, lambda path: replace_file(path, b"new")], ids=["unlink", "replace"]
)
def test_a_file_can_be_linked_after_it_loses_a_name_that_another_node_gave_it(
    share, mount, stoker, mode, is_edited, remove
):
    share.set(cache_seconds=0)
    (share.disk / "best.pt").write_text("old")
    root = mount(share.path, "--writes", mode).path
    assert (root / "best.pt").read_text() == "old"
    os.link(share.disk / "best.pt", share.disk / "last.pt")
    remove(root / "last.pt")
    if is_edited:
        stoker("sync", root, check=True)
        time.sleep(0.02)  # a tick of the clock
        (share.disk / "best.pt").write_text("old and more")
    os.link(root / "best.pt", root / "kept.pt")
    assert (root / "kept.pt").read_text() == (share.disk / "best.pt").read_text()


def test_a_working_directory_does_not_become_its_successor(share, mount):
    make_file(share.disk / "run/config", 1)
    root = mount(share.disk).path
    directory = os.open(root / "run", os.O_RDONLY)
    (share.disk / "run").rename(share.disk / "archived")
    make_file(share.disk / "run/other", 1)
    time.sleep(0.01)
    os.close(os.open("result", os.O_CREAT, dir_fd=directory))
    assert (
        sorted(os.listdir(directory)) == sorted(os.listdir(share.disk / "archived")) == ["config", "result"]
    )
    assert os.listdir(root / "run") == ["other"]
    wait_for(
        lambda: os.readlink(f"/proc/self/fd/{directory}") == str(root / "archived"), "the kernel to follow"
    )
    os.close(directory)


@both_modes
def test_a_replaced_source_directory_is_followed(share, mount, stoker, mode):
    make_file(share.disk / "set/config.json", 10)
    root = mount(share.disk / "set", *mode).path
    (root / "config.json").read_bytes()
    (share.disk / "set").rename(share.disk / "old")
    new = make_file(share.disk / "set/config.json", 20).read_bytes()
    if mode:
        stoker("refresh", root, check=True)
    assert (root / "config.json").read_bytes() == new


def test_the_bare_mountpoint_of_a_share_that_is_away_is_not_taken_for_it(share, mount, stoker):
    make_file(share.disk / "config.json", 10)
    root = mount(share.path, "--source-timeout", "300ms").path
    share.stop()
    assert errno_of(lambda: (root / "result").write_bytes(b"x")) == errno.EIO
    assert stoker("refresh", root).returncode == 1
    assert os.listdir(share.path) == []
    share.start()
    with unless_stalled(OSError):
        assert os.listdir(root) == ["config.json"]
