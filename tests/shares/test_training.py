"""A PyTorch job with loader workers, through a default mount of the kernel's NFS."""

import json
import random
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest


@pytest.mark.sources("nfs4")
@pytest.mark.timeout(600)
def test_a_loader_trains_and_saves(source, mount):
    noise, checksums = random.Random(0), []
    for index in range(128):
        label = index % 4
        pixels = bytes(noise.randrange(128) + 127 * (at % 4 == label) for at in range(256))
        (source.disk / f"train/{label}").mkdir(parents=True, exist_ok=True)
        (source.disk / f"train/{label}/{index}.raw").write_bytes(pixels)
        checksums.append(zlib.crc32(pixels))
    root = mount(source.a).path
    calls = source.clients[0].calls

    job = [sys.executable, Path(__file__).with_name("training.py"), root / "train", root]
    epochs = json.loads(subprocess.check_output(job))

    assert [epoch["checksums"] for epoch in epochs] == [sorted(checksums)] * 3
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    assert len(checksums) <= calls()["READ"] < 2 * len(checksums)  # three epochs, fetched once
    with zipfile.ZipFile(source.b / "last.pt") as checkpoint:
        assert checkpoint.testzip() is None
