"""The share's ACLs hold through a mount, as POSIX ACLs on NFSv3 and as its own kind on NFSv4."""

import os
import subprocess

import pytest

from helpers import as_user

ALICE, BOB = 61001, 61002
pytestmark = pytest.mark.sources("plain", "nfs3", "nfs4")


def can(user, *command):
    return subprocess.run([*as_user(user), *command], capture_output=True, check=False).returncode == 0


def test_an_acl_gives_and_takes_rights_as_on_the_share(source, mount):
    for name, rule in ("not-bob", f"u:{BOB}:-"), ("only-bob", f"o::-,u:{BOB}:rX"):
        (source.disk / name).mkdir()
        (source.disk / name / "file").write_text("data")
        subprocess.run(["setfacl", "-Rm", rule, source.disk / name], check=True)
    root = mount(source.a, "--allow-other").path
    for name, allowed in ("not-bob", ALICE), ("only-bob", BOB):
        assert (root / name / "file").read_text() == "data"
        for user in ALICE, BOB:
            for program in "stat", "cat":
                found = [can(user, program, top / name / "file") for top in (source.b, root)]
                assert found == [user == allowed] * 2, (name, user, program)


def test_new_files_get_the_modes_that_they_get_on_the_share(source, mount):
    (source.disk / "team").mkdir()
    subprocess.run(["setfacl", "-dm", f"g::rwx,u:{BOB}:rwx,o::-", source.disk / "team"], check=True)
    before = os.umask(0o027)
    try:
        for way, top in ("bare", source.a), ("mounted", mount(source.a).path):
            (top / "team" / way).mkdir()
            (top / "team" / way / "file").touch()
    finally:
        os.umask(before)
    for name in ".", "file":
        modes = [(source.disk / "team" / way / name).stat().st_mode for way in ("bare", "mounted")]
        assert modes[0] == modes[1]
