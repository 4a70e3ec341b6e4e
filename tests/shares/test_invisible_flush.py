"""Inode numbers, times and rights stay as they are when a file lands, is forgotten, or changes hands."""

import contextlib
import os
import signal
import subprocess

import pytest

from rig import forget_inodes, run_stoker, wait_for

FIELDS = ("st_ino", "st_mode", "st_uid", "st_gid", "st_size", "st_mtime_ns", "st_ctime_ns")


@contextlib.contextmanager
def held_back(root):
    """A file that is renamed while open holds back all later changes."""
    with (root / "gate.tmp").open("wb"):
        (root / "gate.tmp").rename(root / "gate")
        yield


def snapshot(root):
    found = {".": root.lstat()} | {str(path.relative_to(root)): path.lstat() for path in root.rglob("*")}
    return {name: {field: getattr(info, field) for field in FIELDS} for name, info in found.items()}


def restart(daemon):
    os.kill(pid := daemon.status()["pid"], signal.SIGKILL)
    wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")


def look_afresh(daemon, top):
    forget_inodes(daemon.path)
    run_stoker("refresh", daemon.path, check=True)
    return snapshot(top)


@pytest.fixture
def daemon(source, mount):
    (source.disk / "work/quiet").mkdir(parents=True)
    for name in "replaced", "edited", "moved", "linked", "quiet/replaced":
        (source.disk / "work" / name).write_bytes(b"old")
    for path in source.disk / "work", *(source.disk / "work").rglob("*"):
        path.chmod(0o777 if path.is_dir() else 0o666)
        if source.kind.endswith("squashed"):
            os.chown(path, 65534, 65534)
    return mount(source.a, "--writes", "back")


def change_one_of_each(source, work):
    (work / "draft").mkdir()
    for name in "new", "draft/shard", "replaced", "quiet/replaced", "gone":
        (work / name).write_bytes(b"new data")
    (work / "gone").unlink()
    (work / "moved").rename(work / "draft/moved")
    (work / "draft").rename(work / "final")
    (work / "draft").mkdir()
    (work / "draft/shard").write_bytes(b"the next")
    if source.kind != "rclone":
        with (work / "edited").open("ab") as file:
            file.write(b"more")
        (work / "link").symlink_to("new")
    if source.kind not in ("rclone", "sshfs", "bucket"):
        os.link(work / "linked", work / "second")
        os.link(work / "linked", work / "third")
        (work / "third").unlink()


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_nothing_changes_when_files_land(source, daemon, restarts):
    work = daemon.path / "work"
    number = (work / "replaced").stat().st_ino
    with held_back(daemon.path):
        change_one_of_each(source, work)
        before = snapshot(work)
        assert before["replaced"]["st_ino"] == number
        if restarts:
            restart(daemon)
        assert look_afresh(daemon, work) == before
    run_stoker("sync", daemon.path, check=True)
    assert snapshot(work) == before
    if restarts:
        restart(daemon)
    assert look_afresh(daemon, work) == before
    forget_inodes(daemon.path)
    assert {entry.name: entry.inode() for entry in os.scandir(work)} == {
        name: facts["st_ino"] for name, facts in before.items() if name != "." and "/" not in name
    }


def test_numbers_follow_their_files_and_are_never_shared(source, daemon):
    work = daemon.path / "work"
    (work / "run").mkdir()
    (work / "run/shard").write_bytes(b"data")
    numbers = [(work / name).stat().st_ino for name in ("replaced", "run/shard")]
    for index in range(4):  # the source gives a freed number to its next file
        (work / "replaced").write_bytes(os.urandom(index + 1))
        run_stoker("sync", daemon.path, check=True)
        (source.a / f"work/theirs-{index}").write_bytes(b"")
    (work / "run").rename(work / "quiet/run")
    run_stoker("sync", daemon.path, check=True)
    found = {name: facts["st_ino"] for name, facts in look_afresh(daemon, work).items()}
    assert [found["replaced"], found["quiet/run/shard"]] == numbers
    assert len(set(found.values())) == len(found)


@pytest.mark.sources("plain", "simulated", "nfs3", "nfs4")
def test_another_nodes_changes_still_show(source, daemon):
    work = daemon.path / "work"
    with held_back(daemon.path):
        (work / "ours").write_bytes(b"data")
        assert "theirs" not in os.listdir(work)
        before = snapshot(work)
        (source.b / "work/theirs").touch()
    run_stoker("sync", daemon.path, check=True)
    os.utime(source.b / "work/ours", (1, 1))
    after = look_afresh(daemon, work)
    assert after["."]["st_mtime_ns"] != before["."]["st_mtime_ns"]
    assert after["ours"]["st_mtime_ns"] == 10**9
    assert after["ours"]["st_ino"] == before["ours"]["st_ino"]


@pytest.mark.sources("coarse")
def test_a_time_that_is_set_later_is_the_one_shown(daemon):
    path = daemon.path / "work/new"
    path.write_bytes(b"data")
    os.utime(path, (10.5, 10.5))
    run_stoker("sync", daemon.path, check=True)
    os.utime(path, (10, 10))
    assert path.stat().st_mtime == 10


@pytest.mark.sources("plain", "simulated")
def test_tar_sees_no_change_while_a_tree_lands(daemon):
    work = daemon.path / "work"
    with held_back(daemon.path):
        for index in range(200):
            (work / f"{index}.bin").write_bytes(bytes(3000))
        tar = subprocess.Popen(["tar", "c", "-C", daemon.path, "work"], stdout=subprocess.PIPE)
        tar.stdout.read(100_000)
    with tar:
        run_stoker("sync", daemon.path, check=True)
        forget_inodes(daemon.path)
        tar.stdout.read()
    assert tar.returncode == 0


@pytest.mark.sources("plain", "simulated", "nfs3", "nfs4")
@pytest.mark.parametrize("is_link", [False, True], ids=["file", "symlink"])
@pytest.mark.parametrize("is_replaced", [False, True], ids=["removed", "replaced"])
def test_a_file_that_loses_one_of_its_names_keeps_its_times(source, daemon, is_link, is_replaced):
    work = daemon.path / "work"
    if is_link:
        (work / "one").symlink_to("linked")
    else:
        (work / "one").write_bytes(b"old")
    os.link(work / "one", work / "quiet/other", follow_symlinks=False)
    run_stoker("sync", daemon.path, check=True)
    forget_inodes(daemon.path)
    with held_back(daemon.path):
        if is_replaced:
            (work / "new").write_bytes(b"new")
            (work / "new").rename(work / "one")
        else:
            (work / "one").unlink()
        before = snapshot(work)
    run_stoker("sync", daemon.path, check=True)
    assert look_afresh(daemon, work) == before


@pytest.mark.sources("plain", "nfs3", "nfs4")
def test_so_does_one_whose_other_name_is_found_only_later(source, daemon):
    work = daemon.path / "work"
    os.link(source.disk / "work/linked", source.disk / "work/quiet/other")
    with held_back(daemon.path):
        fd = os.open(work / "linked", os.O_PATH)
        (work / "linked").unlink()
        shown = os.fstat(fd).st_ctime_ns
        os.close(fd)
    run_stoker("sync", daemon.path, check=True)
    assert look_afresh(daemon, work)["quiet/other"]["st_ctime_ns"] == shown
    os.chmod(source.b / "work/quiet/other", 0o666)
    assert look_afresh(daemon, work)["quiet/other"]["st_ctime_ns"] != shown
