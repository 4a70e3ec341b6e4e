"""With `--writes back`: sequences in which a byte could be lost unseen, or the queue stuck for good."""

import contextlib
import errno
import os
import subprocess

import pytest
from writing import each_mode, files_in

from helpers import as_user, errno_of
from rig import MIB, make_file

ALICE = 4001


@each_mode
def test_an_append_follows_what_another_node_has_appended(node):
    (node.disk / "results.dat").write_bytes(b"one\n")
    assert (node.path / "results.dat").read_bytes() == b"one\n"
    for root, line in (node.share.path, b"two, from afar\n"), (node.path, b"three\n"):
        fd = os.open(root / "results.dat", os.O_WRONLY | os.O_APPEND)
        os.write(fd, line)
        os.close(fd)
    node.sync()
    assert files_in(node.disk) == files_in(node.path) == {"results.dat": b"one\ntwo, from afar\nthree\n"}


def write_after_unlinking_one_of_two_names(back):
    (back.disk / "first").write_bytes(b"old")
    os.link(back.disk / "first", back.disk / "second")
    fd = os.open(back.path / "first", os.O_RDWR)
    (back.path / "first").unlink()
    os.write(fd, b"NEW")
    os.fsync(fd)
    return fd


@pytest.mark.parametrize(("mode", "expected"), [("r+b", b"NEWmore"), ("wb", b"\0\0\0more")])
def test_writes_to_an_unlinked_name_land_once_another_is_known(back, mode, expected):
    fd = write_after_unlinking_one_of_two_names(back)
    with (back.path / "second").open(mode, buffering=0) as file:
        os.pwrite(file.fileno(), b"more", 3)
        file.truncate(7)
    os.close(fd)
    (back.path / "later").write_bytes(b"later")
    back.sync()
    assert files_in(back.disk) == {"second": expected, "later": b"later"}


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_writes_to_an_unlinked_name_are_kept_if_no_other_is_known(back, ending):
    fd = write_after_unlinking_one_of_two_names(back)
    if ending == "crash":
        back.crash()
    with contextlib.suppress(OSError):
        os.close(fd)
    if ending == "crash":
        back.start()
    assert back.daemon.stop() == 1
    back.crash()
    assert list(files_in(back.daemon.cache / "stoker-kept").values()) == [b"NEW"]


@pytest.mark.parametrize("sequel", ["rename", "link", "rename of its directory", "nothing"])
def test_a_save_that_failed_replaces_nothing(start_node, share, sequel):
    (share.disk / "run").mkdir()
    (share.disk / "run/model.pt").write_bytes(b"whole")
    node = start_node("back", "--cache-size", "4M")
    failed = node.path / ("run/draft" if sequel in ("rename", "link") else "run/model.pt")
    share.set(space=MIB)
    assert errno_of(lambda: make_file(failed, 6 * MIB)) == errno.ENOSPC
    if sequel == "rename":
        assert errno_of(lambda: failed.rename(node.path / "run/model.pt")) in (errno.EIO, errno.ENOSPC)
    elif sequel == "link":
        assert errno_of(lambda: os.link(failed, node.path / "run/best.pt")) in (errno.EIO, errno.ENOSPC)
    elif sequel == "rename of its directory":
        with contextlib.suppress(OSError):
            (node.path / "run").rename(node.path / "done")
    assert node.daemon.stop() == 1
    node.crash()
    assert list(files_in(share.disk).values()) == [b"whole"]


@pytest.mark.parametrize("content", [b"half", b""])
def test_a_childs_close_does_not_make_half_a_save_look_whole(back, content):
    (back.disk / "model.pt").write_bytes(b"whole")
    fd = os.open(back.path / "model.pt", os.O_WRONLY | os.O_TRUNC)
    os.write(fd, content)
    subprocess.run(["true"], check=True)
    back.crash()
    with contextlib.suppress(OSError):
        os.close(fd)
    back.start()
    back.drain()
    assert (back.disk / "model.pt").read_bytes() == b"whole"


def test_a_move_to_another_filesystem_is_a_copy(mount, scratch, stoker):
    source = scratch / "source"
    (source / "other").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "none", source / "other"], check=True)
    root = mount(source, "--writes", "back").path
    with (root / "open").open("wb"):
        (root / "file").write_bytes(b"data")
        assert errno_of(lambda: os.link(root / "file", root / "other/file")) == errno.EXDEV
        subprocess.run(["mv", root / "file", root / "other"], check=True)
    stoker("sync", root, check=True)
    assert files_in(source) == {"open": b"", "other/file": b"data"}


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exec 3> d/file; echo data >&3; chmod 555 d; echo more >&3", {"d/file": b"data\nmore\n"}),
        ("chmod 555 d; echo > busy; chmod 755 d; mkdir d/x; echo > d/x/f", {"busy": b"\n", "d/x/f": b"\n"}),
    ],
    ids=["closed behind an open file", "opened before a mkdir"],
)
def test_a_directorys_rights_change_in_order(start_node, share, script, expected):
    (share.disk / "d").mkdir()
    for path in share.disk, share.disk / "d":
        os.chown(path, ALICE, ALICE)
    share.set(latency_ms=5)
    node = start_node("back", "--allow-other")
    subprocess.run([*as_user(ALICE), "sh", "-ec", script], cwd=node.path, check=True)
    node.sync()
    assert files_in(share.disk) == expected


def test_a_directory_is_removed_once_nfs_has_let_go_of_its_last_file(back):
    (back.disk / "run").mkdir()
    back.hold_flusher()
    (back.path / "run").rmdir()
    (back.disk / "run/.nfs0001").touch()
    back.share.heal()
    assert back.try_sync(timeout=0.01).returncode == 1
    (back.disk / "run/.nfs0001").unlink()
    back.sync()
    assert not (back.disk / "run").exists()


def test_two_nodes_that_write_the_same_small_file_do_not_clash(back):
    back.hold_flusher()
    for root in back.path, back.disk:
        (root / "config.json").write_bytes(b"{}")
    back.release_flusher()
    assert files_in(back.disk) == {"config.json": b"{}"}
    assert back.status()["conflicts"] == 0
