"""An unflushed file has the owner, mode and ACL that it will have on the share."""

import contextlib
import os
import signal
import subprocess

import pytest

from helpers import as_user
from rig import Share, run_stoker, wait_for

ALICE, BOB, CAROL, TEAM = 4001, 4002, 4003, 4100
WITH_ACLS = ("plain", "nfs3", "nfs4")


def rights_of(path):
    info = path.lstat()
    return oct(info.st_mode), info.st_uid, info.st_gid


@contextlib.contextmanager
def held_back(root):
    """A file that is renamed while open holds back all later changes."""
    with (root / "gate.tmp").open("wb"):
        (root / "gate.tmp").rename(root / "gate")
        yield


def shell(uid, directory, script, *groups):
    command = [*(as_user(uid, *groups) if uid else ()), "sh", "-ec", script]
    return subprocess.run(command, cwd=directory, capture_output=True, check=False).returncode


def make_directories(source, *names):
    for name in names:
        (source.disk / name).mkdir()
        (source.disk / name).chmod(0o777)


@pytest.mark.parametrize("habit", ["plain", "setgid", "squash"])
def test_new_files_are_made_as_on_the_share(source, mount, habit):
    make_directories(source, "bare", "staged")
    if habit == "setgid":
        for name in "bare", "staged":
            os.chown(source.disk / name, 0, TEAM)
            (source.disk / name).chmod(0o2777)
    if habit == "squash":
        for client in source.clients:
            if isinstance(client, Share):
                client.set(root_squash=True)
    root = mount(source.a, "--writes", "back").path
    script = "umask 002; echo a > open; umask 077; echo b > private; cat private; test -w private"
    assert shell(0, source.a / "bare", script) == 0
    expected = {name: rights_of(source.a / "bare" / name) for name in ("open", "private")}
    with held_back(root):
        assert shell(0, root / "staged", script) == 0
        assert {name: rights_of(root / "staged" / name) for name in expected} == expected
        may_give_away = shell(0, source.a / "bare", f"chown {ALICE} open") == 0
        if source.kind != "sshfs":  # whose server alone knows
            assert (shell(0, root / "staged", f"chown {ALICE} open") == 0) == may_give_away
    run_stoker("sync", root, check=True)
    assert rights_of(source.a / "staged/private") == rights_of(root / "staged/private") == expected["private"]
    assert sorted(os.listdir(source.a / "staged")) == ["open", "private"]


@pytest.mark.sources(*WITH_ACLS)
@pytest.mark.parametrize(
    "acl",
    ["g::---,o::---", f"u:{BOB}:---,o::r-x", f"g::---,g:{TEAM}:rwx,o::---", f"u:{CAROL}:rwx,m::r-x,o::---"],
)
def test_a_default_acl_decides_who_may_use_an_unflushed_file(source, mount, acl):
    make_directories(source, "bare", "staged")
    for name in "bare", "staged":
        subprocess.run(["setfacl", "-dm", acl, source.disk / name], check=True)
    daemon = mount(source.a, "--writes", "back", "--allow-other")
    root = daemon.path

    def observe(top):
        names = "file shut dir/file"
        tries = f"for f in {names}; do true < $f && echo r $f; true >> $f && echo w $f; done"
        visits = [
            subprocess.run([*as_user(*who), "sh", "-c", tries], cwd=top, capture_output=True, check=False)
            for who in [(BOB,), (CAROL, TEAM), (CAROL, ALICE)]
        ]
        return [rights_of(top / name) for name in names.split()], [visit.stdout for visit in visits]

    # The directory takes a name that is pending, so it is staged too.
    script = "umask 022; echo a > file; echo b > shut; chmod 600 shut; mv file dir; mv dir file; mkdir dir"
    script += "; echo c > dir/file"
    assert shell(ALICE, source.a / "bare", script) == 0
    expected = observe(source.a / "bare")
    hold = "exec 3> gate.tmp; mv gate.tmp gate; echo; read _"
    with subprocess.Popen(
        [*as_user(ALICE), "sh", "-c", hold], cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        assert shell(ALICE, root / "staged", script) == 0
        assert not (source.disk / "staged/dir").exists()
        assert observe(root / "staged") == expected
        os.kill(pid := daemon.status()["pid"], signal.SIGKILL)
        wait_for(lambda: daemon.status()["pid"] != pid, "a new serving process")
        assert observe(root / "staged") == expected
    run_stoker("sync", root, check=True)
    assert observe(root / "staged") == observe(source.a / "staged") == expected


@pytest.mark.sources("plain", "nfs3")
def test_a_file_keeps_its_rights_when_it_is_moved_or_written_anew(source, mount):
    make_directories(source, "plain", "team")
    (source.disk / "team/old").write_bytes(b"old")
    (source.disk / "team/old").chmod(0o640)
    (source.disk / "plain/theirs").write_bytes(b"old")
    os.chown(source.disk / "plain/theirs", ALICE, TEAM)
    os.chown(source.disk / "team/old", ALICE, ALICE)
    subprocess.run(["setfacl", "-dm", f"u:{BOB}:rwx", source.disk / "team"], check=True)
    root = mount(source.a, "--writes", "back", "--allow-other").path
    script = (
        "umask 027; exec 3> plain/new; mv plain/new team/new; echo new > team/old; echo new > plain/theirs"
    )
    assert shell(ALICE, root, script) == 0
    run_stoker("sync", root, check=True)
    assert [shell(BOB, source.disk, f"cat team/{name}") for name in ("new", "old")] == [1, 1]
    assert rights_of(source.disk / "plain/theirs")[1:] == (ALICE, TEAM)
