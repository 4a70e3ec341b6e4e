"""A rank's memory does not grow with the data."""

import sys

import numpy as np
import pytest
from mpi_helpers import total

from rig import KIB, MIB, make_file, stoker_program
from rig.mpi import MpiJob, stoker_mpi_program

pytestmark = pytest.mark.frameworks  # a sanitizer keeps what is freed

SMALL, LARGE = 16 * MIB, 80 * MIB  # for each of two ranks
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
sys.stdout.write(f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}\\n")
"""


def peak_of(commands, env=None):
    """The most that any rank has had resident."""
    result = MpiJob([[sys.executable, "-S", "-c", MEASURE, *words] for words in commands], env).finish()
    assert result.returncode == 0, result.stderr
    peaks = [int(line) * KIB for line in result.stdout.split()]
    assert len(peaks) == len(commands)
    return max(peaks)


def assert_flat(peak_at):
    small, large = peak_at(SMALL), peak_at(LARGE)
    assert large - small < (LARGE - SMALL) / 2


@pytest.mark.usefixtures("patient_peers")
def test_flush_and_warm(nodes, share):
    def after_flush(size):
        for rank, node in enumerate(writers):
            make_file(node.path / f"{size}/shard{rank}", size)
        return peak_of([[stoker_mpi_program(), "flush", node.path] for node in writers])

    share.set(bandwidth=0, latency_ms=0)
    writers, readers = nodes(2, "--writes", "collective"), nodes(2, "--read-only")
    assert_flat(after_flush)
    assert_flat(lambda size: peak_of([[stoker_mpi_program(), "warm", n.path / str(size)] for n in readers]))
    assert share.counters().bytes_written == total(readers) == 2 * (SMALL + LARGE)


def test_import(scratch):
    def peak_at(size):
        np.save(scratch / "table.npy", np.ones((2 * size // KIB, KIB), np.uint8))
        return peak_of([[stoker_mpi_program(), "import", scratch / "table.npy", scratch / str(size)]] * 2)

    assert_flat(peak_at)


def test_a_block_write_needs_little_beyond_the_callers_rows(scratch):
    def peak_at(size):
        (scratch / str(size)).mkdir()
        words = [stoker_program().parents[1] / "tests/mpi/driver", "even", scratch / str(size)]
        return peak_of([words] * 2, {"ROWS": str(size // 24), "FILES": "3"}) - size

    assert_flat(peak_at)
