"""The formula in tools/mpi/round.h, against Open MPI's own count of what it sends."""

import pytest
from mpi_helpers import flush, report_of, save_checkpoint

WRITERS = 2


def counting(prefix):
    settings = {
        "pml": "ob1,monitoring",
        "coll": "basic,libnbc,self,monitoring",
        "pml_monitoring_enable": "1",
        "pml_monitoring_enable_output": "3",
    }
    return {
        f"OMPI_MCA_{name}": str(value)
        for name, value in {**settings, "pml_monitoring_filename": prefix}.items()
    }


def traffic(directory):
    """Lines are: E, sender, receiver, "N bytes", "N msgs sent"."""
    lines = [line.split("\t") for path in directory.glob("*.prof") for line in path.read_text().splitlines()]
    counts = [(int(line[4].split()[0]), int(line[3].split()[0])) for line in lines if line[0] == "E"]
    return tuple(map(sum, zip(*counts, strict=True)))


@pytest.mark.parametrize("ranks", [2, 3, 7, pytest.param(32, marks=pytest.mark.frameworks)])
def test_messages_and_bytes_of_a_flush(nodes, tmp_path, ranks):
    cluster = nodes(ranks, "--writes", "collective", "--memory", "16M")
    save_checkpoint(cluster, "step1", [10] * ranks)
    (cluster[1].path / "latest").write_text("step1")
    report_of(flush(cluster, "--writers", WRITERS, "--timeout", "1h", env=counting(tmp_path / "rank")))

    others, paths, handovers = ranks - 1, ranks - 1, 1
    turns = 2 * (2 * ranks - WRITERS - 2) if ranks > WRITERS else 0
    round_messages = 20 * others + turns + 2 * handovers
    round_bytes = (176 + 33 * ranks) * others + turns + 8 * paths + 16 * handovers
    # The start and the end, of which Open MPI 4.1's MPI_Comm_idup is 6 messages and 24 bytes a rank.
    start_messages, start_bytes = 15 * others + 1, (145 + 8 * ranks) * others + 1
    assert traffic(tmp_path) == (start_messages + round_messages, start_bytes + round_bytes)
