"""Uploads on shares with odd habits, what they leave behind, and which filesystem they go to."""

import contextlib
import errno
import os
import shutil
import subprocess

import pytest
from writing import files_in

from helpers import overwrite, running
from rig import KIB, MIB, make_file, stoker_program, wait_for


@pytest.mark.parametrize("change", ["replace", "edit"])
def test_an_error_at_close_keeps_the_data_here(back, change):
    (back.disk / "model.pt").write_bytes(b"old")
    content = os.urandom(100 * KIB)
    back.share.set(only="*" if change == "edit" else ".stoker-upload-*", close_errno=errno.EDQUOT)
    (back.path / "model.pt").write_bytes(content) if change == "replace" else overwrite(
        back.path / "model.pt", content
    )
    wait_for(lambda: "quota" in (back.status()["last_error"] or ""), "the error")
    assert back.try_sync().returncode == 1
    assert change == "edit" or (back.disk / "model.pt").read_bytes() == b"old"
    back.release_flusher()
    assert files_in(back.disk) == {"model.pt": content}


def test_hung_prefetch_stops_no_upload(back):
    make_file(back.disk / "dead.tar", 64 * MIB)
    back.share.set(only="dead.tar", hang="reads")
    with running(subprocess.Popen([stoker_program(), "warm", back.path / "dead.tar"])):
        wait_for(lambda: back.share.counters().held_calls >= 3, "a window of reads to hang")
        content = make_file(back.path / "model.pt", 8 * MIB).read_bytes()
        back.sync()
    assert (back.disk / "model.pt").read_bytes() == content


def test_a_hung_upload_stops_no_other(back):
    back.share.set(only="dead/*", hang="write")
    (back.path / "dead").mkdir()
    for index in range(3):
        make_file(back.path / f"dead/{index}.pt", 4 * MIB)
    wait_for(lambda: back.share.counters().held_calls >= 2, "the uploads to hang")
    (back.path / "train.log").write_bytes(b"")
    with (back.path / "train.log").open("ab") as log:
        log.write(b"alive")
    wait_for(lambda: files_in(back.disk).get("train.log") == b"alive", "the log")


def test_large_files_are_sent_side_by_side(back):
    back.share.set(hang="sync")
    for index in range(2):
        make_file(back.path / f"{index}.pt", 20 * MIB)
    wait_for(lambda: back.share.counters().held_calls == 2, "both to be sent")


def test_a_later_file_gives_way_where_the_share_has_no_room_for_both(scratch, mount):
    (source := scratch / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "small", source], check=True)
    make_file(source / "old.pt", 8 * MIB)
    node = mount(source, "--writes", "back")
    with (node.path / "first.tmp").open("wb") as first:  # which holds it back while the second is uploaded
        first.write(bytes(8 * MIB))
        (node.path / "first.tmp").rename(node.path / "first.pt")
        (node.path / "old.pt").unlink()
        make_file(node.path / "second.pt", 8 * MIB)
        wait_for(lambda: sum(map(len, files_in(source).values())) == 16 * MIB, "the second upload")
    wait_for(lambda: sorted(os.listdir(source)) == ["first.pt", "second.pt"], "both to land")


def test_a_share_that_takes_only_sequential_writes_gets_holes_as_zeros(back):
    back.share.set(sequential_writes=True)
    with (back.path / "sparse.db").open("wb") as file:
        file.truncate(7 * MIB)
        for offset in 5 * MIB, 100:
            os.pwrite(file.fileno(), b"row", offset)
    make_file(back.path / "model.pt", 9 * MIB)
    expected = files_in(back.path)
    back.sync()
    assert files_in(back.disk) == expected


def test_a_rewritten_file_does_not_inherit_an_acl_that_it_lacked(back):
    (back.disk / "secret").write_bytes(b"old")
    subprocess.run(["setfacl", "-d", "-m", "u:4001:r", back.disk], check=True)
    (back.path / "secret").write_bytes(b"new")
    back.sync()
    assert os.listxattr(back.disk / "secret") == []


# Stale uploads


def uploads_in(directory):
    return sorted(path.name for path in directory.rglob(".stoker-upload-*"))


def upload_ahead(node, count):
    """Returns an open file, behind which `count` files have been uploaded and wait."""
    (node.path / "run").mkdir()
    fd = os.open(node.path / "open.tmp", os.O_WRONLY | os.O_CREAT)
    (node.path / "open.tmp").rename(node.path / "open")
    for index in range(count):
        (node.path / f"run/{index}").write_bytes(b"data")
    wait_for(lambda: list(files_in(node.disk).values()).count(b"data") == count, "the uploads")
    return fd


@pytest.mark.parametrize("use", ["save", "remove back", "remove through"])
def test_what_a_wiped_cache_left_on_the_share_goes(back, start_node, use):
    fd = upload_ahead(back, 40)
    back.crash()
    with contextlib.suppress(OSError):
        os.close(fd)
    shutil.rmtree(back.daemon.cache)
    node = start_node("through" if use == "remove through" else "back")
    if use == "save":
        (back.disk / "run/.stoker-upload-1234500000007.0123456789abcdef").touch()
        (node.path / "run/next").touch()
        node.sync()
        assert uploads_in(back.disk) == [".stoker-upload-1234500000007.0123456789abcdef"]
    else:
        shutil.rmtree(node.path / "run")
        node.sync()
        assert os.listdir(back.disk) == []


def test_another_mounts_uploads_stay(back, start_node):
    fd = upload_ahead(back, 2)
    before = uploads_in(back.disk)
    other = start_node("back")
    (other.path / "run/next").touch()
    other.sync()
    after = uploads_in(back.disk)
    os.close(fd)
    assert after == before


# The journal's filesystem


def test_a_journal_waits_for_its_own_filesystem(scratch, stoker):
    """All have the same path, type and root inode, and the first comes back as another device."""
    (source := scratch / "source").mkdir()
    mount = ["mount", source, scratch / "mount", "--writes", "back", "--cache-dir", scratch / "cache"]

    @contextlib.contextmanager
    def mounted(image, *options):
        subprocess.run(["mount", "-o", ",".join(["loop", *options]), scratch / image, source], check=True)
        yield
        subprocess.run(["umount", "-l", source], check=True)

    for image in "own", "other":
        subprocess.run(["mkfs.ext4", "-q", scratch / image, "4M"], check=True, capture_output=True)
    with mounted("own"):
        stoker(*mount, "--drain-timeout", "0.1", check=True)
        make_file(source / "filler", 2 * MIB)
        make_file(scratch / "mount/model.pt", 2 * MIB)
        assert stoker("unmount", scratch / "mount").returncode == 1
        (source / "filler").unlink()
    with mounted("other"):
        result = stoker(*mount)
        assert (result.returncode, "another filesystem" in result.stderr) == (1, True), result.stderr
        keeps_its_device = os.open(source, os.O_RDONLY)
    with mounted("own"):
        os.close(keeps_its_device)
        stoker(*mount, check=True)
        stoker("unmount", scratch / "mount", check=True)
        assert (source / "model.pt").stat().st_size == 2 * MIB
