import os
import tempfile
from pathlib import Path

import pytest
from mpi_helpers import PATIENCE

collect_ignore = [] if os.environ.get("STOKER_TEST_SLURM") else ["test_mpi_slurm.py"]


@pytest.fixture
def nodes(mount, share):
    """Mounts the share once for each node of a cluster."""
    return lambda count, *flags: [mount(share.path, *flags) for _ in range(count)]


@pytest.fixture
def steady_peers(monkeypatch):
    """For a test that has to outwait the nodes' patience: they pass over a stopped one, and no other."""
    monkeypatch.setenv("STOKER_PATIENT_PEERS", str(PATIENCE))


@pytest.fixture
def in_memory():
    """A directory in which thousands of syncs take no time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


@pytest.fixture(autouse=True)
def plain_copies(monkeypatch):
    """Open MPI's faster way between ranks needs a system call that containers often forbid."""
    monkeypatch.setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
