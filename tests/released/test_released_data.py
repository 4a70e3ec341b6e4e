"""A store and an unflushed journal, as release 0.1.0 left them, open whole. Never write these files anew."""

import hashlib
import json
import os
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest

from rig import stoker_program
from stoker import Store

HERE = Path(__file__).parent
EXPORTS = {1: "e24904d3ad3be06a", 2: "960f2f4503c114e1", 3: "65fe9c6c56a30571"}


def unpack(name, place):
    subprocess.run(["tar", "-C", place, "-xzf", HERE / f"{name}-0.1.0.tar.gz"], check=True)


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def test_every_generation_of_the_store_is_restored(scratch, stoker):
    unpack("store", scratch)
    stoker("verify", scratch / "store", check=True)
    store, table = Store(scratch / "store"), np.arange(8000, dtype=np.uint32).reshape(1000, 8)
    first = store.restore(generation=1)
    assert (first["meta"], list(first["bias"])) == ({"epoch": 3, "name": "v1"}, [1.5, -2])
    assert np.array_equal(first["emb"], table)
    table[[3, 500, 999]] = 7
    assert np.array_equal(store.restore(generation=2)["emb"], table)
    last = store.restore()
    assert np.array_equal(last["emb"], np.vstack([table, [0] * 8, [9] * 8]))
    assert "bias" not in last


@pytest.mark.parametrize("generation", EXPORTS)
def test_exports_and_views_of_the_store_keep_their_bytes(share, scratch, stoker, mount, generation):
    unpack("store", share.disk)
    stoker(
        "export", share.disk / "store", scratch / "out.safetensors", "--generation", generation, check=True
    )
    view = mount(share.path).path / f"store/generations/{generation}/model.safetensors"
    assert digest(scratch / "out.safetensors") == digest(view) == EXPORTS[generation]


# The journal knows its source by this path and by inode numbers, so the source is an image. The namespace
# gives the path to this test alone.
REPLAY = """
    source=/var/tmp/stoker-v1-fixture/src
    mount -t tmpfs tmpfs /mnt; mkdir /mnt/work /mnt/run; touch /mnt/stoker
    mount --bind . /mnt/work; mount --bind "$0" /mnt/stoker; cd /mnt/work
    mount -t tmpfs tmpfs /var/tmp; mkdir -p $source; mount -o loop source.img $source
    /mnt/stoker run $source /mnt/run --writes back --cache-dir journal --cache-size 8M -- \
        sh -ec '/mnt/stoker sync /mnt/run --force >&2; /mnt/stoker status /mnt/run --json'
    cp -a $source landed
"""


def test_the_journal_lands_whole(scratch):
    unpack("journal", scratch)
    command = ["unshare", "--mount", "sh", "-ec", REPLAY, stoker_program()]
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=100, check=False)
    assert result.returncode == 0, result.stderr
    status = json.loads(result.stdout)
    assert (status["conflicts"], status["set_aside_bytes"], status["dirty_changes"]) == (0, 0, 0)

    landed = scratch / "landed"
    untouched = {"a.jpg", "t.csv", "train.log", "lost+found"}
    assert set(os.listdir(landed)) == untouched | {"DONE", "new.pt", "best.pt", "latest", "edit.bin"}
    assert digest(landed / "new.pt") == "d1fc34ba7bbc7815"
    assert (landed / "best.pt").samefile(landed / "new.pt")
    assert (os.readlink(landed / "latest"), (landed / "DONE").read_text()) == ("new.pt", "ok\n")
    assert (landed / "edit.bin").read_bytes() == b"A" * 8 + b"EDIT" + b"A" * 20
    assert stat.S_IMODE((landed / "edit.bin").stat().st_mode) == 0o600
    assert os.getxattr(landed / "edit.bin", "user.step") == b"900"
