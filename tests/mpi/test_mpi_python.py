"""Store.persist and Store.restore with comm=, under a real mpirun."""

import sys
from pathlib import Path

import pytest

import stoker
from rig.mpi import MpiJob


def start_ranks(ranks, action, path, **env):
    words = [sys.executable, "-m", "mpi4py", Path(__file__).with_name("python_ranks.py"), action, path]
    return MpiJob([words] * ranks, {"PYTHONPATH": str(Path(stoker.__file__).parents[1]), **env})


def run_ranks(ranks, action, path):
    result = start_ranks(ranks, action, path).finish()
    assert result.returncode == 0, result.stderr


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@pytest.mark.frameworks
def test_three_ranks_write_and_two_restore(scratch):
    run_ranks(3, "write", scratch / "store")
    assert size_of(scratch / "store") < 1.05 * 200_000 * 16  # the deltas hold their rows alone
    run_ranks(2, "read", scratch / "store")
    store = stoker.Store(scratch / "store")
    assert store.generations() == [1, 2, 3, 4]
    assert store.verify()["ok"]


@pytest.mark.frameworks
@pytest.mark.parametrize("action", ["resize", "forget"])
def test_a_delta_writes_the_rows_that_have_moved(scratch, action):
    run_ranks(3, action, scratch / "store")


@pytest.mark.frameworks
def test_a_wait_for_a_hung_rank_is_told_of_and_can_be_limited(scratch):
    result = start_ranks(2, "hang", scratch / "store", STOKER_MPI_TIMEOUT="8s").finish()
    told = [line.rpartition("; ")[2] for line in result.stderr.splitlines() if "rank 0 has waited" in line]
    assert result.returncode != 0 and told[-2:] == ["it waits on", "the job is ended"], result.stderr


def test_what_is_no_communicator_is_refused(scratch):
    with pytest.raises(stoker.UsageError, match="comm: must be"):
        stoker.Store(scratch / "store").persist({"step": 1}, comm="world")
