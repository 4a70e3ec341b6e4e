"""Training loops save, rotate and resume through a mount, and end where they do on a local disk."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from writing import each_mode, files_in

from helpers import running

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def train():
    command = ["unshare", "--net", sys.executable, Path(__file__).with_name("training.py")]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(subprocess.Popen(command, env=env, text=True, **pipes)) as process:

        def call(*words):
            print(*words, file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


@pytest.mark.parametrize(
    ("loop", "kept"),
    [
        ("trainer", {"checkpoint-6", "checkpoint-7"}),
        ("lightning_fit", {"epoch=5.ckpt", "epoch=6.ckpt", "last.ckpt", "logs"}),
    ],
)
@each_mode
def test_rotation_and_resume(train, node, scratch, loop, kept):
    expected = {steps: train(loop, scratch / "local", steps) for steps in (3, 5, 7, 8)}
    assert len(set(expected.values())) == 4

    assert train(loop, node.path / "run", 3) == expected[3]
    node.sync()
    node.hold_flusher()
    assert train(loop, node.path / "run", 5) == expected[5]
    assert train(loop, node.path / "run", 7) == expected[7]  # with `back`, from what is not flushed
    node.release_flusher()
    assert set(os.listdir(node.disk / "run")) == kept
    assert files_in(node.disk / "run") == files_in(node.path / "run")
    assert node.status()["conflicts"] == 0

    node.daemon.stop()  # or a path recorded in the checkpoint could lead back to the mount
    assert train(loop, node.disk / "run", 8) == expected[8]


@each_mode
def test_two_ranks_save_a_distributed_checkpoint_over_the_last(train, node):
    assert train("distributed_save", node.path / "step", 1) == [0, 0]
    node.sync()
    node.hold_flusher()
    assert train("distributed_save", node.path / "step", 2) == [0, 0]
    assert train("distributed_load", node.path / "step") == [2, True, True]
    node.release_flusher()
    assert sorted(os.listdir(node.disk / "step")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert train("distributed_load", node.disk / "step") == [2, True, True]
