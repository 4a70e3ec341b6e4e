"""The next mount finishes an earlier one's journal, whatever has happened to it or to the share meanwhile."""

import contextlib
import os
import random
import shutil

import pytest
from writing import files_in

from helpers import overwrite, wait_until_reads
from rig import KIB, MIB, RigError, make_file, remove_tree, replace_file, wait_for


def crash_with(node, change):
    """Leaves `change` in the journal of a dead daemon."""
    node.hold_flusher()
    change(node.path)
    node.crash()
    node.share.heal()


def sync(node):
    """Unlike Node.sync, asks in every mode."""
    result = node.try_sync(timeout=40)
    assert result.returncode == 0, result.stderr


def words_of(node):
    result = node.try_sync(timeout=40)
    return result.stdout + result.stderr + node.daemon.stderr + (node.status()["last_error"] or "")


def save_and_rotate(root):
    (root / "new.tmp").write_bytes(b"new")
    (root / "new.tmp").rename(root / "new.pt")
    (root / "old.pt").unlink()


@pytest.mark.parametrize("flags", ["--writes back", "--writes through", "--read-only", "--immutable"])
def test_a_mount_of_any_kind_finishes_the_journal(back, flags):
    (back.disk / "old.pt").write_bytes(b"old")
    crash_with(back, save_and_rotate)
    back.start(*flags.split())
    assert files_in(back.path) == {"new.pt": b"new"}
    wait_for(lambda: not (back.disk / "old.pt").exists(), "the replay")
    sync(back)
    assert files_in(back.disk) == files_in(back.path) == {"new.pt": b"new"}


def test_a_write_through_is_not_undone_by_an_older_journal(back):
    crash_with(back, lambda root: (root / "model.pt").write_bytes(b"older"))
    back.share.set(latency_ms=20)
    back.start("--writes", "through")
    (back.path / "model.pt").write_bytes(b"newer")
    assert (back.disk / "model.pt").read_bytes() == b"newer"
    sync(back)
    assert files_in(back.disk) == {"model.pt": b"newer"}


@pytest.mark.parametrize("syncs", [False, True], ids=["unsynced", "synced"])
def test_a_save_that_a_crash_cut_short_does_not_replace_the_last_one(back, syncs):
    (back.disk / "model.pt").write_bytes(b"whole")
    fd = os.open(back.path / "model.pt", os.O_WRONLY | os.O_TRUNC)
    os.write(fd, b"half of")
    if syncs:
        os.fsync(fd)
    back.crash()
    with contextlib.suppress(OSError):
        os.close(fd)
    back.start()
    assert back.try_sync(timeout=40).returncode == 1
    sync(back)
    assert (back.disk / "model.pt").read_bytes() == (back.path / "model.pt").read_bytes() == b"whole"
    if syncs:
        assert b"half of" in [*files_in(back.disk).values(), *files_in(back.daemon.cache).values()]
        assert "model.pt" in words_of(back)


def test_the_synced_part_of_an_open_log_and_of_an_open_edit_survive(back):
    content = make_file(back.disk / "runs.db", 20 * KIB).read_bytes()
    back.share.set(hang="write")
    fds = [os.open(back.path / name, os.O_WRONLY | os.O_CREAT) for name in ("train.log", "runs.db")]
    for fd in fds:
        os.write(fd, b"synced")
        os.fsync(fd)
    back.crash()
    for fd in fds:
        with contextlib.suppress(OSError):
            os.close(fd)
    back.share.heal()
    back.start()
    sync(back)
    assert files_in(back.disk) == {"train.log": b"synced", "runs.db": b"synced" + content[6:]}


@pytest.mark.parametrize("harm", ["none", "header", "removed"])
def test_unflushed_data_is_never_given_to_another_source(back, scratch, stoker, harm):
    crash_with(back, lambda root: (root / "model.pt").write_bytes(b"precious"))
    journal = back.staging / "journal"
    if harm == "header":
        overwrite(journal, b"\xff" * 4, len("stoker journal 1\n"))
    elif harm == "removed":
        journal.unlink()
    (other := scratch / "other").mkdir()
    stoker("run", other, "--writes", "back", "--cache-dir", back.daemon.cache, "--", "true", check=True)
    assert os.listdir(other) == []

    back.start()
    if harm == "none":
        sync(back)
    else:
        assert "journal" in words_of(back)
    if harm == "removed":
        assert kept_copies(back, b"precious")
    else:
        assert files_in(back.disk) == {"model.pt": b"precious"}


def test_a_journal_is_not_replayed_into_the_empty_mountpoint_of_the_share(back, stoker):
    """After a reboot, a job may start before the share is mounted."""
    crash_with(back, lambda root: (root / "model.pt").write_bytes(b"data"))
    back.share.stop()
    if stoker("mount", back.share.path, back.path, "--cache-dir", back.daemon.cache).returncode == 0:
        back.try_sync()
        stoker("unmount", back.path)
    assert os.listdir(back.share.path) == []
    back.share.restart()
    back.start()
    sync(back)
    assert files_in(back.disk) == {"model.pt": b"data"}


@pytest.mark.parametrize("harm", ["deleted", "garbled", "a smaller limit", "no disk cache"])
def test_unflushed_data_outlives_the_clean_cache(back, harm):
    content = os.urandom(3 * MIB)
    crash_with(back, lambda root: (root / "model.pt").write_bytes(content))
    for path in back.daemon.cache.iterdir():
        if path != back.staging and harm == "deleted":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        elif path.is_file() and harm == "garbled":
            path.write_bytes(os.urandom(path.stat().st_size))
    sizes = {"a smaller limit": ["--cache-size", "1M"], "no disk cache": ["--cache-size", "0"]}
    with contextlib.suppress(RigError):  # to refuse is as good as to replay
        back.start("--writes", "through", *sizes.get(harm, []))
        back.daemon.stop()
    back.start()
    sync(back)
    assert files_in(back.disk) == {"model.pt": content}


def save_many(root):
    for index in range(20):
        (root / f"{index:02}.pt").write_bytes(f"content of {index}".encode())


def kept_copies(node, content):
    return [name for name, data in files_in(node.daemon.cache).items() if data.startswith(content)]


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_journal_is_reported_kept_and_read_around_the_damage(back, seed):
    crash_with(back, save_many)
    journal = back.staging / "journal"
    size = len(journal.read_bytes().rstrip(b"\0"))
    overwrite(journal, b"\xaa\x55" * 4, random.Random(seed).randrange(size // 4, size * 3 // 4))
    damaged = journal.read_bytes()

    back.start()
    assert "damaged" in words_of(back)
    assert kept_copies(back, damaged)
    found = files_in(back.disk)
    assert len(found) >= 18
    for index in range(20):
        content = f"content of {index}".encode()
        assert (
            found.get(f"{index:02}.pt") == content or content in found.values() or kept_copies(back, content)
        )


def test_damage_to_the_record_of_a_new_checkpoint_does_not_delete_the_old(back):
    (back.disk / "old.pt").write_bytes(b"old")
    crash_with(back, lambda root: ((root / "new.pt").write_bytes(b"new"), (root / "old.pt").unlink()))
    journal = back.staging / "journal"
    content = journal.read_bytes()
    assert b"new.pt" in content
    journal.write_bytes(content.replace(b"new.pt", b"\xff" * 6))
    back.start()
    assert "damaged" in words_of(back)
    assert files_in(back.disk).get("old.pt") == b"old"


@pytest.mark.parametrize("harm", ["header", "noise", "emptied", "removed"])
def test_staged_data_is_kept_when_the_journal_says_nothing_of_it(back, harm):
    crash_with(back, lambda root: (root / "model.pt").write_bytes(b"precious"))
    journal = back.staging / "journal"
    if harm == "header":
        overwrite(journal, b"\xff" * 4)
    elif harm == "removed":
        journal.unlink()
    else:
        journal.write_bytes(random.Random(0).randbytes(5000) if harm == "noise" else b"")
    back.start()
    (back.path / "next.pt").write_bytes(b"next")
    assert "journal" in words_of(back)
    wait_until_reads(back.disk / "next.pt", b"next")
    assert b"precious" in files_in(back.disk).values() or kept_copies(back, b"precious")


@pytest.mark.parametrize("harm", ["removed", "cut"])
def test_a_staged_file_that_was_harmed_does_not_land(back, harm):
    (back.disk / "model.pt").write_bytes(b"old")
    content = os.urandom(200 * KIB)
    crash_with(back, lambda root: (root / "model.pt").write_bytes(content))
    [staged] = (back.daemon.cache / name for name in kept_copies(back, content))
    staged.unlink() if harm == "removed" else os.truncate(staged, 100 * KIB)
    back.start()
    assert "model.pt" in words_of(back)
    assert (back.disk / "model.pt").read_bytes() == b"old"


OURS = {
    "replace": lambda path: path.write_bytes(b"ours"),
    "rename onto": lambda path: replace_file(path, b"ours"),
    "edit": lambda path: overwrite(path, b"ours"),
}
THEIRS = {
    "replace": lambda path: replace_file(path, b"theirs, all of it"),
    "edit": lambda path: path.write_bytes(b"theirs, all of it"),
}
when = pytest.mark.parametrize("after_crash", [False, True], ids=["running", "replay"])


def clash(node, after_crash, ours, theirs):
    """Stages our change, makes theirs on the share, and flushes. Returns what was reported."""
    node.hold_flusher()
    ours()
    if after_crash:
        node.crash()
    theirs()
    node.share.heal()
    if after_crash:
        node.start()
    words = words_of(node)
    assert node.status()["dirty_bytes"] == 0
    return words


def assert_beside(node, name, theirs, words):
    found = files_in(node.disk)
    assert found.pop(name, None) == theirs
    [(beside, content)] = found.items()
    assert beside.startswith(f"{name}.stoker-conflict-")
    assert content.startswith(b"ours")
    assert name in words
    assert files_in(node.path) == files_in(node.disk)


@when
@pytest.mark.parametrize("ours", OURS)
@pytest.mark.parametrize("theirs", THEIRS)
def test_a_file_that_another_node_changed_keeps_its_name_and_ours_lands_beside(
    back, ours, theirs, after_crash
):
    (back.disk / "model.pt").write_bytes(b"original")
    words = clash(
        back,
        after_crash,
        lambda: OURS[ours](back.path / "model.pt"),
        lambda: THEIRS[theirs](back.disk / "model.pt"),
    )
    assert_beside(back, "model.pt", b"theirs, all of it", words)


@when
def test_two_nodes_that_make_the_same_name_lose_neither_file(back, after_crash):
    ours, theirs = back.path / "model.pt", back.disk / "model.pt"
    words = clash(back, after_crash, lambda: ours.write_bytes(b"ours"), lambda: theirs.write_bytes(b"theirs"))
    assert_beside(back, "model.pt", b"theirs", words)


def test_a_conflict_on_the_longest_name_still_lands(back):
    ours, theirs = back.path / ("n" * 255), back.disk / ("n" * 255)
    clash(back, False, lambda: ours.write_bytes(b"ours"), lambda: theirs.write_bytes(b"theirs"))
    assert sorted(files_in(back.disk).values()) == [b"ours", b"theirs"]


@when
@pytest.mark.parametrize("removal", ["file", "directory"])
@pytest.mark.parametrize("ours", OURS)
def test_our_data_is_kept_when_another_node_removed_its_place(back, ours, removal, after_crash):
    back.share.set(cache_seconds=0.1)
    make_file(back.disk / "run/model.pt", 10)
    remove = (
        (back.disk / "run/model.pt").unlink if removal == "file" else lambda: remove_tree(back.disk / "run")
    )
    clash(back, after_crash, lambda: OURS[ours](back.path / "run/model.pt"), remove)
    assert [content[:4] for content in files_in(back.disk).values()] == [b"ours"]


@when
@pytest.mark.parametrize("ours", ["unlink", "rename"])
@pytest.mark.parametrize("theirs", THEIRS)
def test_a_removal_or_rename_of_what_has_changed_is_skipped_and_reported(back, ours, theirs, after_crash):
    (back.disk / "model.pt").write_bytes(b"original")
    path = back.path / "model.pt"
    change = path.unlink if ours == "unlink" else lambda: path.rename(back.path / "moved.pt")
    words = clash(back, after_crash, change, lambda: THEIRS[theirs](back.disk / "model.pt"))
    assert files_in(back.disk) == files_in(back.path) == {"model.pt": b"theirs, all of it"}
    assert "model.pt" in words


@when
def test_a_directory_that_another_node_has_filled_is_not_removed(back, after_crash):
    (back.disk / "run").mkdir()
    words = clash(back, after_crash, (back.path / "run").rmdir, (back.disk / "run/theirs").touch)
    assert files_in(back.disk) == files_in(back.path) == {"run/theirs": b""}
    assert "run" in words


@when
def test_two_nodes_appends_to_one_log_are_both_kept(back, after_crash):
    def append(root, line):
        with (root / "train.log").open("ab") as log:
            log.write(line)

    def ours():
        back.share.set(only="*")
        append(back.path, b"ours\n")

    append(back.disk, b"start\n")
    clash(back, after_crash, ours, lambda: append(back.disk, b"theirs\n"))
    assert (back.disk / "train.log").read_bytes().startswith(b"start\ntheirs\n")
    assert b"".join(files_in(back.disk).values()).count(b"ours\n") == 1


def test_another_nodes_chmod_or_link_loses_nothing(back):
    def theirs():
        (back.disk / "model.pt").chmod(0o600)
        os.link(back.disk / "model.pt", back.disk / "backup.pt")

    (back.disk / "model.pt").write_bytes(b"original")
    clash(back, False, lambda: replace_file(back.path / "model.pt", b"ours"), theirs)
    assert (back.disk / "backup.pt").read_bytes() == b"original"
    assert b"ours" in files_in(back.disk).values()
