"""Ordinary users: mounting through fusermount3, and what --allow-other lets them read."""

import os
import shutil
import subprocess

import pytest

from helpers import as_user
from rig import MIB, make_file, stoker_program

ALICE, BOB, TEAM = 61001, 61002, 61003
NOBODY = 65534  # fusermount3 wants a user with an account


def can(user, *command):
    return subprocess.run([*user, *command], capture_output=True, timeout=30, check=False).returncode == 0


def set_acl(path, rule):
    subprocess.run(["setfacl", "-m", rule, path], check=True)


@pytest.fixture
def tree(share):
    for name in "public.jpg", "alice.jpg", "team.jpg", "not-bob.jpg", "closed/inner.jpg":
        make_file(share.disk / name, 1000)
    os.chown(share.disk / "alice.jpg", ALICE, ALICE)
    (share.disk / "alice.jpg").chmod(0o600)
    os.chown(share.disk / "team.jpg", 0, TEAM)
    (share.disk / "team.jpg").chmod(0o640)
    set_acl(share.disk / "not-bob.jpg", f"u:{BOB}:-")
    set_acl(share.disk / "closed", f"u:{BOB}:-")
    share.set(cache_seconds=0)


def test_mount_is_its_users_alone_by_default(share, mount, tree):
    assert not can(as_user(ALICE), "cat", mount(share.path).path / "public.jpg")


@pytest.mark.parametrize("flags", [(), ("--read-only",), ("--immutable",)], ids=str)
def test_cached_files_are_refused_as_on_the_source(share, mount, tree, flags):
    root = mount(share.path, "--allow-other", *flags).path
    names = [str(path.relative_to(share.disk)) for path in share.disk.rglob("*.jpg")]
    for name in names:
        (root / name).read_bytes()
    outcomes = set()
    for user in as_user(ALICE), as_user(BOB, TEAM), as_user(BOB):
        for command, name in [("ls", "closed"), *(("cat", name) for name in names)]:
            expected = can(user, command, share.path / name)
            assert can(user, command, root / name) == expected, (user, name)
            outcomes.add(expected)
    assert outcomes == {True, False}


def test_answer_is_remembered_until_the_file_or_a_parent_changes(share, mount, stoker, tree):
    path = mount(share.path, "--allow-other", "--read-only", "--ttl", "1h").path / "closed/inner.jpg"
    assert can(as_user(ALICE), "cat", path)
    share.reset()
    assert can(as_user(ALICE), "cat", path)
    assert share.counters().opens == 0
    set_acl(share.disk / "closed", f"u:{ALICE}:-")
    stoker("refresh", path.parent, check=True)
    assert not can(as_user(ALICE), "cat", path)


def test_answer_ends_with_a_chgrp_through_the_mount(share, mount, tree):
    source = make_file(share.disk / "team.pt", 2 * MIB)
    set_acl(source, f"g::-,u:{BOB}:r,o::r")
    path = mount(share.path, "--allow-other").path / source.name
    assert can(as_user(ALICE, TEAM), "cat", path)
    os.chown(path, -1, TEAM)
    assert not can(as_user(ALICE, TEAM), "cat", share.path / source.name)
    assert not can(as_user(ALICE, TEAM), "cat", path)


def test_links_are_judged_as_on_the_source(share, mount, tree):
    (share.disk / "closed/link").symlink_to("inner.jpg")
    os.link(share.disk / "public.jpg", share.disk / "closed/hard.jpg")
    root = mount(share.path, "--allow-other").path
    assert (root / "public.jpg").samefile(root / "closed/hard.jpg")
    assert can(as_user(BOB), "cat", root / "public.jpg")
    assert can(as_user(ALICE), "readlink", root / "closed/link")
    assert not can(as_user(BOB), "readlink", root / "closed/link")


@pytest.fixture
def program(scratch):
    """A copy that other users can reach, wherever the checkout is."""
    return shutil.copy(stoker_program(), scratch / "stoker")


def run_with_device(scratch, device_mode, script):
    """Runs a script as an ordinary user, in a mount namespace with a /dev/fuse of its own."""
    (scratch / "dev").mkdir()
    (scratch / "home").mkdir()
    os.chown(scratch / "home", NOBODY, NOBODY)
    if device_mode:
        prepare = f"mount -t tmpfs tmpfs dev; mknod -m {device_mode} dev/fuse c 10 229"
        prepare += "; mount --bind dev/fuse /dev/fuse"
    else:
        prepare = "mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3"
    return subprocess.run(
        ["unshare", "-m", "sh", "-ec", f'{prepare}; exec "$@"', "-", *as_user(NOBODY), "sh", "-ec", script],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch / "home")},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


def test_ordinary_user_mounts_reads_and_unmounts(share, scratch, program):
    (share.disk / "hello").write_text("hello\n")
    make_file(share.disk / "private", 10).chmod(0o600)
    make_file(share.disk / "granted", 10).chmod(0o600)
    set_acl(share.disk / "granted", f"u:{NOBODY}:r")
    script = """
        ./stoker mount share home/mnt --no-restart
        trap './stoker unmount home/mnt' EXIT
        cat home/mnt/hello
        cmp share/granted home/mnt/granted
        if cat home/mnt/private || test -r home/mnt/private; then exit 9; fi
        kill -9 $(./stoker status home/mnt --json | sed 's/.*"pid": \\([0-9]*\\).*/\\1/')
        ./stoker mount share home/mnt --read-only
        cat home/mnt/hello
        if cat home/mnt/private; then exit 9; fi
        ./stoker unmount home/mnt
        trap - EXIT
        ls home/mnt
    """
    result = run_with_device(scratch, "666", script)
    assert (result.returncode, result.stdout) == (0, "hello\nhello\n"), result.stderr
    assert result.stderr.count("Permission denied") == 2


@pytest.mark.parametrize(("device_mode", "fix"), [("600", "chmod 666 /dev/fuse"), (None, "modprobe fuse")])
def test_unusable_device_is_explained(share, scratch, program, device_mode, fix):
    result = run_with_device(scratch, device_mode, "./stoker mount share home/mnt")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "/dev/fuse" in result.stderr
    assert fix in result.stderr


def test_an_ordinary_user_writes_back_and_is_refused_what_the_share_refuses(share, scratch, program):
    make_file(share.disk / "sticky/roots", 10).chmod(0o666)
    (share.disk / "sticky").chmod(0o1777)
    script = """
        echo mine > $STOKER_MOUNT/sticky/mine
        if rm -f $STOKER_MOUNT/sticky/roots; then exit 9; fi
        if mv $STOKER_MOUNT/sticky/mine $STOKER_MOUNT/sticky/roots; then exit 9; fi
        if chmod 600 $STOKER_MOUNT/sticky/roots || touch $STOKER_MOUNT/new; then exit 9; fi
    """
    run = f"./stoker run share home/mnt --writes back --cache-dir home/cache -- sh -ec '{script}'"
    result = run_with_device(scratch, "666", run)
    assert result.returncode == 0, result.stderr
    assert (share.disk / "sticky/mine").read_text() == "mine\n"
    assert (share.disk / "sticky/roots").stat().st_size == 10


def test_an_ordinary_user_is_told_why(share, scratch, mount, program):
    others = mount(share.path, "--allow-other").path
    script = f"""
        ./stoker mount share share || true
        ./stoker unmount {others} || true
        ./stoker run share home/mnt -- sh -c './stoker unmount home/mnt 3<home/mnt' || true
    """
    lines = run_with_device(scratch, "666", script).stderr.splitlines()
    assert "`stoker run --in-place`" in lines[0]
    assert "only the user who mounted it" in lines[1]
    assert "it is busy, with a file open" in lines[2]


def test_a_fusermount_that_is_not_setuid_may_come_first_in_the_path(share, scratch, program):
    script = """
        cp $(command -v fusermount3) home/; PATH=$PWD/home:$PATH
        ./stoker mount share home/mnt
        ./stoker unmount home/mnt || { command -p fusermount3 -u home/mnt; exit 9; }
        ./stoker doctor
    """
    result = run_with_device(scratch, "666", script)
    assert result.returncode == 0, result.stderr
