"""A change that does not land as it was made fails one command, and costs no checkpoint."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from writing import files_in

from helpers import as_user
from rig import run_stoker, stoker_program, wait_for

ALICE, BOB = 4001, 4002


def await_conflicts(node, count=1):
    wait_for(lambda: node.status()["conflicts"] == count and not node.status()["dirty_changes"], "conflicts")


def cause_a_conflict(node):
    node.hold_flusher()
    (node.path / "model.pt").write_bytes(b"ours")
    (node.disk / "model.pt").write_bytes(b"theirs")
    node.share.heal()
    await_conflicts(node)


def assert_fails_once(node, *words):
    result = node.try_sync("--json", timeout=40)
    assert (result.returncode, json.loads(result.stdout)["unsent_count"]) == (1, 0), result.stderr
    assert [word for word in words if word not in result.stderr] == [], result.stderr
    assert node.try_sync(timeout=40).returncode == 0


def test_a_conflict_fails_one_sync_and_no_later_mount(back):
    cause_a_conflict(back)
    assert_fails_once(back, "model.pt.stoker-conflict-", "compare")
    back.crash()
    back.start()
    back.sync()
    assert back.daemon.stop() == 0
    assert not back.staging.exists()


@pytest.mark.parametrize("mode", ["back", "through"])
def test_it_outlives_crashes_until_it_is_told(back, mode):
    cause_a_conflict(back)
    for _ in range(2):
        back.crash()
        back.start("--writes", mode)
    assert_fails_once(back, "model.pt")


@pytest.mark.parametrize("ending", ["unmount", "SIGTERM"])
def test_it_fails_the_end_of_the_mount_once(back, stoker, ending):
    cause_a_conflict(back)
    if ending == "unmount":
        result = stoker("unmount", back.path)
        assert (result.returncode, "model.pt" in result.stderr) == (1, True)
        assert back.daemon.process.wait(60) == 0
    else:
        assert back.daemon.stop() == 1
        assert "model.pt" in back.daemon.stderr
    back.crash()
    back.start()
    back.sync()


def test_more_than_can_be_listed_are_counted(back):
    back.hold_flusher()
    for index in range(120):
        (back.path / f"{index}.pt").write_bytes(b"ours")
        (back.disk / f"{index}.pt").write_bytes(b"theirs")
    back.share.heal()
    assert json.loads(back.try_sync("--json", timeout=40).stdout)["incident_count"] == 120
    back.sync()


# The save is still open when the other node's lands.
RACE = 'exec 3> "$STOKER_MOUNT/model.pt"; echo ours >&3; echo theirs > "$0/model.pt"'


def test_run_fails_and_the_next_does_not(share, scratch, stoker):
    run = ["run", share.path, "--writes", "back", "--cache-dir", scratch / "cache", "--"]
    result = stoker(*run, "sh", "-c", RACE, share.disk)
    assert (result.returncode, result.stderr.count("model.pt.stoker-conflict-")) == (1, 1), result.stderr
    stoker(*run, "true", check=True)


def test_run_fails_if_its_daemon_dies(share, scratch, stoker):
    run = ["run", share.path, scratch / "mount", "--writes", "back", "--cache-dir", scratch / "cache"]
    kill = "import json, os, sys; os.kill(json.load(sys.stdin)['pid'], 9)"
    script = f'"$0" status "$STOKER_MOUNT" --json | "$1" -c "{kill}"'
    result = stoker(*run, "--no-restart", "--", "sh", "-c", script, stoker_program(), sys.executable)
    assert (result.returncode, "may be unsent" in result.stderr) == (1, True), result.stderr


def test_a_plain_umount_leaves_it_to_the_next_command(share, scratch, stoker):
    mount = ["mount", share.path, scratch / "mount", "--writes", "back", "--cache-dir", scratch / "cache"]
    stoker(*mount, check=True)
    subprocess.run(["sh", "-c", RACE, share.disk], env={"STOKER_MOUNT": scratch / "mount"}, check=True)
    wait_for(lambda: subprocess.run(["umount", scratch / "mount"], check=False).returncode == 0, "umount")
    stoker(*mount, check=True)
    assert stoker("unmount", scratch / "mount").returncode == 1


def test_each_user_hears_of_their_own(start_node, share):
    share.disk.chmod(0o777)
    node = start_node("back", "--allow-other")
    for uid in ALICE, BOB:
        script = f"exec 3> {node.path}/{uid}.pt; echo ours >&3; echo theirs > {node.disk}/{uid}.pt"
        subprocess.run([*as_user(uid), "sh", "-ec", script], check=True)
    await_conflicts(node, 2)
    program = node.daemon.cache.parent / "stoker"
    program.write_bytes(Path(stoker_program()).read_bytes())
    program.chmod(0o755)

    def sync(uid):
        command = [*as_user(uid), program, "sync", node.path]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, [user for user in (ALICE, BOB) if f"/{user}.pt" in result.stderr]

    assert sync(4003) == (0, [])
    assert [sync(ALICE), sync(ALICE)] == [(1, [ALICE]), (0, [])]
    assert [sync(0), sync(0)] == [(1, [BOB]), (0, [])]
    assert [sync(BOB), sync(BOB)] == [(1, [BOB]), (0, [])]


# The last checkpoint


def rename_onto(path, content):
    path.with_name("draft").write_bytes(content)
    path.with_name("draft").rename(path)


FOLLOWERS = {
    "removal": lambda root: (root / "old/shard").unlink(),
    "marker": lambda root: (root / "new/_SUCCESS").write_bytes(b"yes"),
    "marker by rename": lambda root: rename_onto(root / "new/.metadata", b"shards"),
    "empty file": lambda root: (root / "new/saved").touch(),
    "own name": lambda root: (root / "step.complete").write_bytes(b"2"),
    "pointer": lambda root: (root / "latest").write_bytes(b"new"),
    "pointer's append": lambda root: os.close(
        os.open(root / "latest", os.O_WRONLY | os.O_APPEND | os.O_TRUNC)
    ),
    "link": lambda root: (root / "best").symlink_to("new"),
    "directory": lambda root: (
        (root / "new").rename(root / "final"),
        (root / "final/more").write_bytes(b"x"),
    ),
    "replacement": lambda root: (root / "old/shard").write_bytes(b"other"),
    "rewrite of a linked file": lambda root: (root / "old/linked").write_bytes(b"other"),
}


def save_behind_a_stuck_shard(node, followers):
    """Returns what the share had before."""
    for name in "old", "new":
        (node.disk / name).mkdir()
    for name in "old/shard", "old/linked", "latest":
        (node.disk / name).write_bytes(b"old")
    os.link(node.disk / "old/linked", node.disk / "backup")
    node.share.set(only="new/shard", write_errno=errno.EDQUOT)
    (node.path / "new/shard").write_bytes(b"new shard")
    (node.path / "new/other").write_bytes(b"plain")
    for follow in followers:
        follow(node.path)
    return dict.fromkeys(("old/shard", "old/linked", "latest", "backup"), b"old")


@pytest.mark.parametrize("loss", ["set aside", "lost in a crash"])
def test_nothing_is_announced_or_destroyed_behind_a_lost_file(back, loss):
    before = save_behind_a_stuck_shard(back, FOLLOWERS.values())
    if loss == "set aside":
        result = back.try_sync("--set-aside", back.path / "new/shard", timeout=40)
    else:
        fd = os.open(back.path / "old", os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)
        back.crash()
        next(path for path in back.staging.glob("*.data") if path.read_bytes() == b"new shard").unlink()
        back.start()
        result = back.try_sync(timeout=40)
    assert result.returncode == 1
    assert "_SUCCESS: held back" in result.stderr and "removal was skipped" in result.stderr
    back.sync()

    found = {name: data for name, data in files_in(back.disk).items() if ".stoker-conflict-" not in name}
    found.pop("new/draft", None)
    assert found == before | {"new/other": b"plain"}
    assert not (back.disk / "best").is_symlink() and not (back.disk / "final").exists()
    assert b"yes" in files_in(back.daemon.cache / "stoker-kept").values()
    wait_for(lambda: files_in(back.path) == files_in(back.disk), "the mount to show the share")

    (back.path / "old/shard").unlink()
    (back.path / "new/_SUCCESS").write_bytes(b"again")
    back.sync()
    assert not (back.disk / "old/shard").exists()
    assert (back.disk / "new/_SUCCESS").read_bytes() == b"again"


def test_force_lets_them_land(back):
    save_behind_a_stuck_shard(back, [FOLLOWERS["removal"], FOLLOWERS["marker"]])
    assert back.try_sync("--set-aside", back.path / "new/shard", "--force", timeout=40).returncode == 1
    assert not (back.disk / "old/shard").exists()
    assert (back.disk / "new/_SUCCESS").exists()


# Jobs of several nodes


@pytest.mark.parametrize(
    ("variables", "mode", "sign"),
    [
        ("SLURM_JOB_NUM_NODES=2", "back", "SLURM_JOB_NUM_NODES"),
        ("WORLD_SIZE=16 LOCAL_WORLD_SIZE=8", "back", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=1", "back", "OMPI_COMM_WORLD_SIZE"),
        ("PBS_NODEFILE=two", "back", "PBS_NODEFILE"),
        ('SM_HOSTS=["algo-1","algo-2"]', "back", "SM_HOSTS"),
        ("PET_NNODES=1:4", "back", "PET_NNODES"),
        (
            "SLURM_NNODES=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8 NODE_RANK=0 PBS_NODEFILE=one NNODES=x",
            "back",
            None,
        ),
        ("SLURM_JOB_NUM_NODES=2", "through", None),
        ("SLURM_JOB_NUM_NODES=2", "collective", None),
    ],
)
def test_a_job_of_several_nodes_is_told(share, scratch, variables, mode, sign):
    (scratch / "one").write_text("a\na\n")
    (scratch / "two").write_text("a\na\nb\n")
    run = ["run", share.path, "--writes", mode, "--cache-dir", scratch / "cache", "--", "true"]
    said = run_stoker(*run, prefix=["env", "-C", scratch, *variables.split()], check=True).stderr
    assert ("several nodes" in said) == bool(sign), said
    assert not sign or (sign in said and "--writes through" in said)


def test_so_are_a_launchers_flags_and_a_plain_mount(share, scratch, stoker):
    flags = ["--writes", "back", "--cache-dir", scratch / "cache"]
    assert "several nodes" in stoker("run", share.path, *flags, "--", "true", "--nnodes", "2").stderr
    result = stoker("mount", share.path, scratch / "mount", *flags, prefix=["env", "SLURM_NNODES=4"])
    stoker("unmount", scratch / "mount", check=True)
    assert "several nodes" in result.stderr


@pytest.mark.parametrize("is_flushed", [False, True], ids=["unflushed", "flushed"])
def test_unmounting_a_dead_mount_tells_of_what_it_has_left(start_node, scratch, is_flushed):
    node = start_node("back", cache=scratch / r"a, b\c:/cache")
    node.hold_flusher()
    (node.path / "model.pt").write_bytes(b"new")
    if is_flushed:
        node.release_flusher()
    node.crash()
    result = run_stoker("unmount", node.path)
    assert not node.path.is_mount()
    assert result.returncode == (0 if is_flushed else 1)
    assert (f"{node.daemon.cache}: the daemon has died" in result.stderr) != is_flushed

    node.share.heal()
    node.start()
    node.sync()
    assert files_in(node.disk) == {"model.pt": b"new"}
