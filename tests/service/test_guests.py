"""Other users and containers on one mount."""

import errno
import json
import os
import random
import shutil
import struct
import subprocess

import pytest
from servicing import control_socket, crash, status_at

from helpers import as_user, drop_pages, running
from rig import KIB, is_mounted, make_file, make_samples, stoker_program, wait_for

ALICE, BOB, TEAM = 61001, 61002, 61003
NOBODY = 65534
OWN_NETWORK = ["unshare", "--net"]


@pytest.fixture
def program(scratch, monkeypatch):
    """A copy that other users can reach, wherever the checkout is."""
    copy = shutil.copy(stoker_program(), scratch / "stoker")
    monkeypatch.setenv("STOKER", str(copy))
    return copy


@pytest.fixture
def root(share, mount, program):
    for name in "public.jpg", "team.jpg", "alice/secret.jpg", "unlisted/known.jpg":
        make_file(share.disk / name, 1000)
    os.chown(share.disk / "team.jpg", 0, TEAM)
    (share.disk / "team.jpg").chmod(0o640)
    os.chown(share.disk / "alice", ALICE, ALICE)
    (share.disk / "alice").chmod(0o700)
    (share.disk / "unlisted").chmod(0o711)
    (share.disk / "shortcut").symlink_to("alice")
    share.set(cache_seconds=0)
    return mount(share.path, "--allow-other", "--no-prefetch").path


def cached(stoker, path):
    return json.loads(stoker("inspect", path, "--json", check=True).stdout)["cached_bytes"]


@pytest.mark.parametrize("namespace", [[], OWN_NETWORK], ids=["socket", "tunnel"])
def test_commands_reach_only_what_their_user_could_read(root, stoker, namespace):
    def by(user, *words, **options):
        return stoker(*words, prefix=[*namespace, *user], **options)

    bob = as_user(BOB)
    stoker("warm", root, check=True)
    for command in "inspect", "warm", "evict", "refresh":
        for name in "alice", "alice/secret.jpg", "alice/missing.jpg", "shortcut/missing.jpg", "team.jpg":
            result = by(bob, command, root / name)
            assert (result.returncode, "Permission denied" in result.stderr) == (1, True), (command, name)
    assert "Permission denied" in by(bob, "plan", root, input="alice/secret.jpg\n").stderr

    def files(user, name=""):
        return json.loads(by(user, "inspect", root / name, "--json", check=True).stdout)["files"]

    assert [files(bob), files(as_user(BOB, TEAM)), files(as_user(ALICE))] == [1, 2, 2]
    assert files(bob, "unlisted/known.jpg") == 1
    by(bob, "evict", root, check=True)
    assert [cached(stoker, root / name) for name in ("public.jpg", "team.jpg", "alice")] == [0, 1000, 1000]


def test_a_list_of_countless_tiny_paths_is_refused(root):
    """Each path costs the daemon far more than its bytes."""
    own = os.geteuid()
    os.seteuid(BOB)
    try:
        client = control_socket(root)
    finally:
        os.seteuid(own)
    with client:
        for frame in b'{"command": "plan"}', b"/\0" * ((8 << 20) + 1):
            client.sendall(struct.pack("I", len(frame)) + frame)
        assert b"too long" in client.makefile("rb").read()


def test_only_the_owner_pins_unpins_and_reloads(root, stoker):
    stoker("warm", root / "public.jpg", "--pin", check=True)
    for words in ["warm", "--pin"], ["reload"]:
        assert "only the user who mounted it" in stoker(*words, root, prefix=as_user(BOB)).stderr
    stoker("evict", root, prefix=as_user(BOB), check=True)
    assert cached(stoker, root / "public.jpg") == 1000


def test_status_names_only_the_datasets_that_its_user_could_list(root, share):
    names = make_samples(share.disk / "alice", 120, KIB)
    random.Random(0).shuffle(names)
    for name in names:
        (root / "alice" / name).read_bytes()
    wait_for(lambda: status_at(root, prefix=as_user(ALICE))["datasets"], "a dataset to be seen")
    assert "alice" not in json.dumps(status_at(root, prefix=as_user(BOB)))


def test_rights_hold_after_a_crash_cached_or_not(root, stoker):
    def reads(user, name):
        return subprocess.run([*user, "cat", root / name], capture_output=True, check=False).returncode == 0

    for _ in range(2):
        assert reads(as_user(ALICE), "alice/secret.jpg")
        assert reads(as_user(BOB, TEAM), "team.jpg")
        crash(root)
        assert not reads(as_user(BOB, TEAM), "alice/secret.jpg")
        assert not reads(as_user(ALICE), "team.jpg")
        stoker("evict", root, check=True)


def test_a_bind_in_a_container_works_across_a_restart(share, mount, scratch, program):
    content = make_file(share.disk / "set/file.jpg", 1000).read_bytes()
    root = mount(share.path, "--allow-other").path
    (scratch / "data").mkdir()
    script = f"""
        mount --bind {root}/set data
        exec 3<data/file.jpg
        ./stoker warm data/file.jpg >/dev/null
        echo started; read line
        cmp - {share.disk}/set/file.jpg <&3
        ./stoker inspect data/file.jpg --json
        ./stoker status data --json
    """
    container = ["unshare", "--user", "--map-root-user", "--mount", "--net", "--pid", "--kill-child"]
    command = [*as_user(ALICE), *container, "sh", "-ec", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(subprocess.Popen(command, cwd=scratch, text=True, **pipes)) as inside:
        assert inside.stdout.readline() == "started\n"
        crash(root)
        drop_pages(root / "set/file.jpg")
        print(file=inside.stdin, flush=True)
        inspected, status = map(json.loads, inside.stdout)
    assert inspected["bytes"] == len(content)
    assert status["restarts"] == 1


def test_a_long_plan_passes_through_the_mount(share, mount, stoker):
    names = make_samples(share.disk, 20, KIB) * 500
    root = mount(share.path).path
    result = stoker("plan", root, "--json", input="\n".join(names), prefix=OWN_NETWORK, check=True)
    assert json.loads(result.stdout)["files"] == len(names)
    assert "another namespace" in stoker("reload", root, prefix=OWN_NETWORK).stderr


@pytest.mark.parametrize("user", [0, NOBODY])
def test_in_place_covers_the_source_for_its_command_alone(share, scratch, program, user):
    (share.disk / "file").write_text("content\n")
    for name in "dev", "home":
        (scratch / name).mkdir()
    os.chown(scratch / "home", user, user)
    device = "mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse"
    inside = f"""
        findmnt -no FSTYPE -T {share.path} | tail -1; cat file; id -u; echo $STOKER_MOUNT
        grep -c "{share.path} .*fuse.stoker" /proc/$PPID/mountinfo
        {program} status >/dev/null
    """
    result = subprocess.run(
        [
            *["unshare", "-m", "sh", "-ec", f'{device}; cd share; exec "$@"', "-", *as_user(user)],
            *[program, "run", share.path, "--in-place", "--", "sh", "-c", inside],
        ],
        cwd=scratch,
        env={**os.environ, "TMPDIR": str(scratch / "home")},
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )
    assert result.stdout.split() == ["fuse.stoker", "content", str(user), str(share.path), "0"], result.stderr
    assert result.returncode == 0
    assert is_mounted(share.path)


def test_a_source_that_refuses_root_still_serves_its_users(share, mount, stoker, program):
    """Without these capabilities root is an ordinary user to the source, as under root squash."""
    content = make_file(share.disk / "alice/secret.jpg", 1000).read_bytes()
    for path, mode in (share.disk / "alice", 0o700), (share.disk / "alice/secret.jpg", 0o600):
        os.chown(path, ALICE, ALICE)
        path.chmod(mode)
    squashed = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner,-chown"]
    root = mount(share.disk, "--allow-other", "--ttl", "0.1", prefix=squashed).path
    script = f"""
        cd {root}/alice; exec 3<secret.jpg 4>new.pt
        echo opened; read line
        echo saved >&4; exec 4>&-; mv new.pt model.pt
        ls; cat - model.pt <&3
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(subprocess.Popen([*as_user(ALICE), "sh", "-ec", script], **pipes)) as alice:
        assert alice.stdout.readline() == b"opened\n"
        crash(root)
        assert alice.communicate(b"\n")[0] == b"model.pt\nsecret.jpg\n" + content + b"saved\n"
    assert (share.disk / "alice/model.pt").stat().st_uid == ALICE
    assert "Permission denied" in stoker("warm", root / "alice", prefix=as_user(BOB)).stderr
    stoker("warm", root / "alice", prefix=as_user(ALICE), check=True)


def test_a_user_waits_for_the_flush_and_learns_no_other_name(share, mount, stoker, program):
    share.disk.chmod(0o1777)
    root = mount(share.path, "--allow-other", "--writes", "back").path
    share.set(write_errno=errno.EDQUOT)
    subprocess.run([*as_user(ALICE), "sh", "-c", f"echo saved >{root}/secret.pt"], check=True)
    result = stoker("sync", root, "--timeout", "0.2", "--json", prefix=as_user(BOB))
    assert (result.returncode, '"unsent_count": 1' in result.stdout) == (1, True), result.stderr
    assert "secret" not in result.stdout + result.stderr + json.dumps(status_at(root, prefix=as_user(BOB)))
    assert "only the user" in stoker("sync", root, "--set-aside", "secret.pt", prefix=as_user(BOB)).stderr

    share.heal()
    stoker("sync", root, prefix=as_user(ALICE), check=True)
    assert (share.disk / "secret.pt").stat().st_uid == ALICE
