"""A POSIX ACL on the source gives and takes rights through the mount."""

import subprocess

import pytest
from servicing import crash, run

from helpers import as_user
from rig import make_file, wait_for

ALICE, BOB, CAROL, TEAM = 61001, 61002, 61003, 61004

each_mode = pytest.mark.parametrize(
    "mode", [["--read-only"], [], ["--writes", "back"]], ids=["read-only", "through", "back"]
)


def can(user, script, root, *groups):
    command = [*as_user(user, *groups), "sh", "-ec", script]
    result = subprocess.run(command, cwd=root, capture_output=True, timeout=60, check=False)
    assert result.returncode == 0 or b"Permission denied" in result.stderr
    return result.returncode == 0


@pytest.fixture
def project(share):
    """The team's. Alice may write and Bob may read, and Carol is kept out though she is in the team."""
    make_file(share.disk / "project/data.jpg", 1000)
    run("chgrp", "-R", TEAM, share.disk / "project")
    run("setfacl", "-Rm", f"o::-,u:{ALICE}:rwX,u:{BOB}:rX,u:{CAROL}:-", share.disk / "project")
    share.set(cache_seconds=0)
    return share.disk / "project"


@each_mode
def test_an_acl_gives_and_takes_away(project, share, mount, mode):
    root = mount(share.path, "--allow-other", *mode).path
    for _ in range(2):
        for script in "cat project/data.jpg", "ls project", "stat project/data.jpg":
            assert can(BOB, script, root)
            assert can(61009, script, root, TEAM)
            assert not can(61009, script, root)
            assert not can(CAROL, script, root, TEAM)
        crash(root)


@each_mode
def test_a_right_that_is_withdrawn_on_the_source_ends(project, share, mount, stoker, mode):
    root = mount(share.path, "--allow-other", *mode).path
    assert can(BOB, "cat project/data.jpg", root)
    run("setfacl", "-x", f"u:{BOB}", project / "data.jpg")
    stoker("refresh", root, check=True)
    assert not can(BOB, "cat project/data.jpg", root)
    assert can(ALICE, "cat project/data.jpg", root)


@pytest.mark.parametrize("writes", ["through", "back"])
def test_an_acl_lets_its_writers_write_and_no_others(project, share, mount, stoker, writes):
    root = mount(share.path, "--allow-other", "--writes", writes).path
    for script in "echo new >project/tmp; mv project/tmp project/model.pt", "echo more >>project/data.jpg":
        assert not can(BOB, script, root)
        assert can(ALICE, script, root)
        assert not can(BOB, script, root)
    assert can(BOB, "tail -c5 project/data.jpg | grep more", root)
    stoker("sync", root, check=True)
    assert (project / "model.pt").stat().st_uid == ALICE
    assert (project / "data.jpg").stat().st_size == 1005


@each_mode
def test_a_copy_out_of_the_mount_keeps_its_acls(project, share, mount, scratch, mode):
    root = mount(share.path, "--allow-other", *mode).path
    run("cp", "-a", root / "project", scratch / "copy")
    for name in ".", "data.jpg":
        assert run("getfacl", name, cwd=scratch / "copy").stdout == run("getfacl", name, cwd=project).stdout


def test_a_chmod_limits_the_acl_before_it_is_flushed(project, share, mount):
    (share.disk / "other").mkdir()  # a create that hangs keeps its directory locked
    root = mount(share.path, "--allow-other", "--writes", "back").path
    share.set(hang="changes")
    try:
        (root / "other/model.pt").write_text("holds up the flush")
        (root / "project").chmod(0o740)
        assert not can(BOB, "stat project/data.jpg", root)
        (root / "project").chmod(0o750)
        assert can(BOB, "stat project/data.jpg", root)
    finally:
        share.heal()


def test_acls_are_remembered_when_the_kernel_forgets_them(project, share, mount):
    """It does at each refusal."""
    root = mount(share.path, "--allow-other", "--immutable", "--no-prefetch").path

    def calls_for_a_round():
        share.reset()
        assert can(BOB, "cat project/data.jpg", root)
        assert not can(CAROL, "cat project/data.jpg", root)
        return share.counters().round_trips

    wait_for(lambda: calls_for_a_round() == 0, "a round without a call to the source")


@pytest.mark.parametrize("flags", [[], ["--allow-other"]], ids=["one user", "several"])
def test_acls_are_set_and_copied_through_the_mount(project, share, mount, flags):
    root = mount(share.path, *flags).path
    run("setfacl", "-dm", f"u:{BOB}:rX", root / "project")
    run("cp", "-a", root / "project", root / "copy")
    for name in ".", "data.jpg":
        wanted = run("getfacl", name, cwd=project).stdout
        assert run("getfacl", name, cwd=share.disk / "copy").stdout == wanted
        assert run("getfacl", name, cwd=root / "copy").stdout == wanted
    assert f"default:user:{BOB}" in run("getfacl", project).stdout
    run("setfacl", "-m", "o::rw", root / "copy/data.jpg")
    assert (root / "copy/data.jpg").stat().st_mode == (share.disk / "copy/data.jpg").stat().st_mode
    assert (root / "copy/data.jpg").stat().st_mode & 0o7 == 0o6
