"""With --allow-other, changes are made as their user, and refused at once where the share would refuse."""

import errno
import os
import stat
import subprocess

import pytest
from writing import each_mode, files_in

from helpers import as_user
from rig import wait_for

ALICE, BOB, TEAM = 4001, 4002, 4100


def shell(node, uid, script, *groups):
    command = [*as_user(uid, *groups), "sh", "-ec", script]
    return subprocess.run(command, cwd=node.path, capture_output=True, text=True, check=False)


def make_directory(path, mode, uid=0, gid=0):
    path.mkdir()
    os.chown(path, uid, gid)
    path.chmod(mode)


@pytest.fixture
def node(start_node, share, mode):
    make_directory(share.disk / "alice", 0o755, ALICE, ALICE)
    make_directory(share.disk / "bob", 0o755, BOB, BOB)
    return start_node(mode, "--allow-other")


@each_mode
def test_new_names_belong_to_their_maker(node):
    make_directory(node.disk / "team", 0o2770, 0, TEAM)
    script = "umask 027; for d in alice team; do echo data > $d/file; mkdir $d/dir; ln -s file $d/link; done"
    assert shell(node, ALICE, script, TEAM).stderr == ""
    for root in node.path, node.disk:
        for directory, gid in ("alice", ALICE), ("team", TEAM):
            found = [(root / directory / name).lstat() for name in ("file", "dir", "link")]
            assert {(info.st_uid, info.st_gid) for info in found} == {(ALICE, gid)}
            assert stat.S_IMODE(found[0].st_mode) == 0o640
        node.sync()


@each_mode
def test_a_file_made_read_only_is_still_written(node):
    """git does this for each object."""
    script = "umask 0377; exec 3> alice/object; echo data >&3; mv alice/object alice/final; echo more >&3"
    assert shell(node, ALICE, script).stderr == ""
    node.sync()
    assert files_in(node.disk) == {"alice/final": b"data\nmore\n"}
    assert stat.S_IMODE((node.disk / "alice/final").stat().st_mode) == 0o400


@each_mode
def test_rewriting_anothers_file_keeps_its_owner_and_mode(node):
    (node.disk / "bob/notes").write_bytes(b"old")
    os.chown(node.disk / "bob/notes", BOB, TEAM)
    (node.disk / "bob/notes").chmod(0o660)
    assert shell(node, ALICE, "echo new > bob/notes", TEAM).stderr == ""
    node.sync()
    info = (node.disk / "bob/notes").stat()
    assert (info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode)) == (BOB, TEAM, 0o660)
    assert files_in(node.disk) == {"bob/notes": b"new\n"}


REFUSED = [
    "true > bob/new",
    "true > bob/file",
    "true >> bob/file",
    "rm -f bob/file",
    "mv bob/file bob/moved",
    "mv alice/file bob/",
    "mkdir bob/new",
    "ln -s file bob/new",
    "ln alice/file bob/new",
]


@each_mode
@pytest.mark.parametrize("cause", ["mode", "acl", "changed mode"])
def test_what_the_share_would_refuse_is_refused_at_the_call(node, stoker, cause):
    guarded = [node.disk / "bob", node.disk / "bob/file"]
    guarded[1].write_bytes(b"bob's")
    assert shell(node, ALICE, "echo mine > alice/file").stderr == ""
    if cause != "mode":
        for path in guarded:
            path.chmod(0o777)
    if cause == "acl":
        subprocess.run(["setfacl", "-m", f"u:{ALICE}:rx", *guarded], check=True)
    if cause == "changed mode":
        assert shell(node, ALICE, "cat bob/file").stdout == "bob's"
        for path in guarded:
            path.chmod(0o755)
        if node.mode == "back":  # which does not ask the share at each call
            stoker("refresh", node.path, check=True)

    allowed = [script for script in REFUSED if "Permission denied" not in shell(node, ALICE, script).stderr]
    assert allowed == []
    node.sync()
    assert files_in(node.disk) == {"alice/file": b"mine\n", "bob/file": b"bob's"}


@each_mode
def test_an_unflushed_file_is_as_private_as_its_mode(node):
    node.hold_flusher()
    assert shell(node, ALICE, "umask 077; echo secret > alice/key").stderr == ""
    assert "Permission denied" in shell(node, BOB, "cat alice/key").stderr
    assert shell(node, BOB, f"grep -rl secret {node.daemon.cache}").stdout == ""


@pytest.mark.parametrize("mode", ["back"])
def test_a_stuck_entry_holds_back_only_its_user(node):
    node.share.set(only="alice/*", write_errno=errno.EDQUOT)
    assert shell(node, ALICE, "echo data > alice/file").stderr == ""
    assert shell(node, BOB, "echo data > bob/file").stderr == ""
    wait_for((node.disk / "bob/file").exists, "the other user's file to land")
    assert not (node.disk / "alice/file").exists()


@pytest.mark.parametrize("mode", ["back"])
def test_recovery_writes_as_the_same_user(node):
    make_directory(node.disk / "team", 0o770, 0, TEAM)
    node.share.set(only="team/*", write_errno=errno.EIO)
    assert shell(node, ALICE, "echo data > team/file", TEAM).stderr == ""
    node.crash()
    node.share.heal()
    node.start()
    node.sync()
    assert (node.disk / "team/file").stat().st_uid == ALICE


@each_mode
@pytest.mark.parametrize("redirection", [">>", "1<>"], ids=["write-only", "read-write"])
def test_anothers_write_takes_away_setuid_and_setgid(node, redirection):
    (node.path / "program").write_bytes(b"old")
    (node.path / "program").chmod(0o6777)
    assert shell(node, ALICE, f"echo new {redirection} program").stderr == ""
    for root in node.path, node.disk:
        assert stat.S_IMODE((root / "program").stat().st_mode) == 0o777
        node.sync()


@each_mode
def test_a_directory_that_was_just_given_away_takes_its_new_owners_mkdir(node):
    node.hold_flusher()
    make_directory(node.path / "home", 0o755, ALICE, ALICE)
    assert shell(node, ALICE, "mkdir home/run; echo data > home/run/file").stderr == ""
    node.release_flusher()
    assert files_in(node.disk) == {"home/run/file": b"data\n"}
