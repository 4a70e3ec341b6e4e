"""stoker-mpi import."""

import errno
import json
import os
import signal
import subprocess

import numpy as np
import pytest
from mpi_helpers import PATIENCE, complaint_of, report_of, run_alone, writing_at_once
from safetensors.numpy import load_file, save_file

from rig import wait_for
from rig.mpi import MpiJob, stoker_mpi_program


@pytest.fixture
def inputs(scratch):
    """The paths, and the tensors in them."""
    random = np.random.default_rng(0)
    tensors = {
        "wide": random.random((3, 200_000), np.float32),
        "scalar": np.array(5),
        "none": np.zeros((0, 4), np.float16),
        **{f"small{index}": random.integers(0, 9, 1000 * index) for index in range(1, 9)},
    }
    save_file(tensors, scratch / "model.safetensors", {"format": "np"})
    tensors["table"] = random.random((100_001, 7))
    np.save(scratch / "table.npy", np.asfortranarray(tensors["table"]))
    return [scratch / "model.safetensors", scratch / "table.npy"], tensors


def run_import(ranks, *words):
    return MpiJob([[stoker_mpi_program(), "import", *words, "--json"]] * ranks)


def exported(stoker, store):
    stoker("export", store, out := store.with_suffix(".safetensors"), "--format", "safetensors", check=True)
    return out


@pytest.mark.parametrize(
    ("ranks", "writers", "aggregate"), [(1, 8, "1M"), (2, 8, 0), (3, 2, "1G"), (7, 7, 0)]
)
def test_it_equals_a_serial_import(scratch, stoker, inputs, ranks, writers, aggregate):
    paths, tensors = inputs
    report = report_of(
        run_import(ranks, *paths, scratch / "many", "--writers", writers, "--aggregate", aggregate)
    )
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert report == {"ranks": ranks, "generation": 1, "tensors": len(tensors), "bytes": size}
    assert json.loads(stoker("verify", scratch / "many", "--json").stdout)["ok"]
    stoker("import", *paths, scratch / "one", check=True)
    assert exported(stoker, scratch / "many").read_bytes() == exported(stoker, scratch / "one").read_bytes()
    np.testing.assert_equal(load_file(scratch / "many.safetensors"), tensors)


def test_writers_are_limited(share, inputs):
    share.set(bandwidth=30e6)
    with writing_at_once(share, 2, only="store/blocks/*/0*"):
        report_of(run_import(4, *inputs[0], share.path / "store", "--writers", 2))


def test_a_share_that_fills_up_leaves_the_store_as_it_was(share, inputs):
    assert run_alone("import", inputs[0][0], share.path / "store").returncode == 0
    before = sorted(path for path in share.disk.rglob("*") if path.is_file())
    share.fail_call(8, errno.ENOSPC, calls="write", lasting=True)
    assert complaint_of(run_import(3, *inputs[0], share.path / "store")).endswith("No space left on device")
    assert sorted(path for path in share.disk.rglob("*") if path.is_file()) == before


def test_a_stopped_rank_ends_the_job_and_commits_nothing(share, stoker, inputs):
    words = (*inputs[0], share.path / "store", "--writers", 1)
    share.set(hang="write", only="store/blocks/*")
    with run_import(2, *words, "--timeout", PATIENCE) as job:
        wait_for(lambda: share.counters().held_calls, "the first turn")
        os.kill(job.ranks()[1], signal.SIGSTOP)
        assert any(f"rank 1 has been silent for {PATIENCE} s" in line for line in job.process.stderr)
        share.heal()
        assert job.process.wait(30) != 0
    assert report_of(run_import(2, *words))["generation"] == 1
    assert json.loads(stoker("verify", share.disk / "store", "--json").stdout)["ok"]


@pytest.mark.frameworks  # it has to outwait the timeout, which once is enough
def test_a_rank_that_waits_for_the_share_is_not_taken_for_dead(share, inputs):
    share.set(hang="write", only="store/blocks/*")
    with run_import(2, *inputs[0], share.path / "store", "--writers", 1, "--timeout", PATIENCE) as job:
        wait_for(lambda: share.counters().held_calls, "the first turn")
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(1.3 * PATIENCE)
        share.heal()
        assert report_of(job)["generation"] == 1


def test_ranks_that_name_different_stores_commit_nothing(scratch, inputs):
    job = MpiJob([[stoker_mpi_program(), "import", *inputs[0], scratch / name] for name in "ab"])
    assert f"rank 1: {scratch}/b: is not the store" in complaint_of(job, 2)
    assert not list(scratch.glob("*/blocks/*"))
    assert not list(scratch.glob("*/manifests/*.json"))


def test_ranks_that_see_different_inputs_are_refused(scratch):
    for rank in range(2):
        (scratch / str(rank)).mkdir()
        np.save(scratch / f"{rank}/x.npy", np.zeros(5 + rank))
    job = MpiJob(
        [[stoker_mpi_program(), "import", scratch / f"{rank}/x.npy", scratch / "store"] for rank in range(2)]
    )
    assert complaint_of(job, 2).endswith("it has 'x' as F64 [6], but rank 0 has 'x' as F64 [5]")
    assert not (scratch / "store").exists()
