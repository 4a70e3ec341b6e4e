"""Root squash as sites have it: labs' directories that are closed to others, and homes of mode 700."""

import os
import shutil
import stat
import subprocess

import pytest

from helpers import as_user
from rig import is_mounted, stoker_program

ALICE, BOB, STRANGER, LAB = 4001, 4002, 4003, 4100


def shell(user, script, cwd):
    command = [*user, "env", f"PATH={cwd}:/usr/bin", "sh", "-ec", script]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.mark.sources("simulated", "nfs4-squashed")
def test_a_root_service_serves_the_members_of_a_lab(source, mount, stoker, scratch):
    lab = source.disk / "lab"
    (lab / "data").mkdir(parents=True)
    (lab / "data/1.jpg").write_text("pixels\n")
    for path in lab, lab / "data", lab / "data/1.jpg":
        os.chown(path, BOB, LAB)
    lab.chmod(0o2770)
    if source.kind == "simulated":
        source.clients[0].set(root_squash=True)

    assert "with --allow-other" in stoker("mount", source.a / "lab", scratch / "mnt").stderr
    below = stoker("mount", source.a / "lab/data", scratch / "mnt", "--allow-other")
    assert (below.returncode, "root is squashed" in below.stderr) == (1, True)

    for mode in "through", "back":
        root = mount(source.a / "lab", "--allow-other", "--writes", mode).path
        script = f"cd {root}; ls data; cat data/1.jpg; echo saved >{mode}.pt; cat {mode}.pt"
        member = shell(as_user(ALICE, LAB), script, scratch)
        assert member.stdout.split() == ["1.jpg", "pixels", "saved"], member.stderr
        assert "Permission denied" in shell(as_user(STRANGER), f"cat {root}/data/1.jpg", scratch).stderr
        stoker("sync", root, check=True)
        saved = lab / f"{mode}.pt"
        assert (saved.read_text(), saved.stat().st_uid, saved.stat().st_gid) == ("saved\n", ALICE, LAB)


@pytest.mark.sources("nfs4", "nfs4-squashed")
def test_a_mount_in_a_closed_home_can_be_unmounted(source, scratch):
    shutil.copy(stoker_program(), scratch)
    home, seen = source.disk / "home", source.a / "home"
    for name in "data", "old":
        (home / name).mkdir(parents=True)
    (home / "data/1.jpg").write_text("pixels\n")
    for path in home, home / "data", home / "old":
        os.chown(path, ALICE, ALICE)
    home.chmod(0o700)
    with open("/etc/passwd", "a") as accounts:  # the guest's own; fusermount3 needs a name
        accounts.write(f"alice:x:{ALICE}:{ALICE}::/:/bin/sh\n")

    script = f"""
        cd {seen}; flags="--read-only --cache-size 0"
        stoker mount data imagenet $flags; cat imagenet/1.jpg; stoker unmount imagenet
        stoker run data imagenet $flags -- cat imagenet/1.jpg
        stoker run data old $flags -- cat old/1.jpg
    """
    result = shell(as_user(ALICE), script, scratch)
    if source.kind.endswith("squashed"):
        assert result.stdout.split() == ["pixels"] * 2, result.stderr
        assert "could never be unmounted" in result.stderr
        assert sorted(os.listdir(home)) == [".stoker-mounts", "data", "imagenet", "old"]
    else:
        assert result.stdout.split() == ["pixels"] * 3, result.stderr
        assert sorted(os.listdir(home)) == ["data", "imagenet", "old"]
    assert not any(is_mounted(seen / name) for name in ("imagenet", ".stoker-mounts/imagenet", "old"))
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
