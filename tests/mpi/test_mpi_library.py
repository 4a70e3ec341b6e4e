"""libstoker-mpi under a real mpirun. driver.c has the ranks' side."""

import collections
import errno
import json

import bigfile
import numpy as np
import pytest
from mpi_helpers import writing_at_once

from rig import GIB, KIB, stoker_program
from rig.mpi import MpiJob


def drive(scenario, directories, **env):
    driver = stoker_program().parents[1] / "tests/mpi/driver"
    result = MpiJob([[driver, scenario, directory] for directory in directories], env).finish()
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()


def table(rows):
    return np.arange(3 * rows).reshape(rows, 3)


def files_of(block):
    return {path.name: path.read_bytes() for path in block.iterdir()}


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_blocks_equal_a_serial_write_and_upstream_reads_them(in_memory, ranks):
    drive("blocks", [in_memory] * ranks)
    dataset = bigfile.File(str(in_memory))
    assert len(dataset.blocks) == 1 + 2 * 3 * ranks
    for name in dataset.blocks:
        assert files_of(in_memory / name) == files_of(in_memory / "serial"), name
        np.testing.assert_array_equal(dataset[name][:], table(3001))


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_a_store_is_restored_by_another_number_of_ranks(in_memory, stoker, ranks):
    drive("stores", [in_memory] * ranks)
    stores = list(in_memory.iterdir())
    assert len(stores) == 3 * ranks
    for store in stores:
        assert json.loads(stoker("verify", store, "--json").stdout)["ok"]


@pytest.mark.frameworks  # too slow for the sanitizers, like those
def test_a_transfer_above_2_gib(scratch):
    drive("huge", [scratch] * 2)
    block = bigfile.File(str(scratch))["huge"]
    assert block.size == 2 * GIB + 8 * KIB
    assert list(block[2 * GIB + 4 * KIB - 1 :][[0, 1, -1]]) == [100, 1, 101]
    assert f" : {256 + 100 + 1 + 101} : " in (scratch / "huge/header").read_text()


def test_small_pieces_are_gathered(share):
    share.set(trace=True)
    drive("even", [share.path] * 16, ROWS="171", FILES="1")
    assert sum(call[1:3] == ("write", "even/000000") for call in share.trace()) in (1, 2)
    np.testing.assert_array_equal(bigfile.File(str(share.disk))["even"][:], table(16 * 171))


def test_large_pieces_take_turns(share):
    share.set(bandwidth=50e6)
    with writing_at_once(share, 2, only="even/0*"):
        drive("even", [share.path] * 5, ROWS="100000", FILES="5")
    np.testing.assert_array_equal(bigfile.File(str(share.disk))["even"][:], table(500000))


def test_a_share_that_is_full_for_one_rank_fails_all(share):
    (share.disk / "own").mkdir()
    share.set(write_errno=errno.ENOSPC, only="own/even/000001")
    lines = drive(
        "even", [share.disk / "own", share.path / "own", share.disk / "own"], ROWS="100000", FILES="3"
    )
    assert len(lines) == 3 and len(set(lines)) == 1
    assert lines[0].startswith("rank 1: ") and lines[0].endswith("No space left on device")


def test_every_rank_gets_the_same_error(scratch, stoker):
    told = collections.Counter(drive("misuse", [scratch] * 3))
    assert set(told.values()) == {3}
    disagree = "rank 1: the ranks disagree: it has "
    expected = [
        f"{disagree}3 writers, but rank 0 has 2 writers",
        f"rank 0: {scratch}/block",
        f"{disagree}the dtype <f8, but rank 0 has the dtype <i8",
        f"{disagree}4 items in a row, but rank 0 has 3 items in a row",
        f"rank 1: {scratch}/block: 23 bytes are not 1 of its rows as <i8",
        f"{scratch}/block: the ranks' rows end at 12, but it has 10",
        f"{disagree}a read, but rank 0 has a write",
        f"{disagree}11 rows, but rank 0 has 10 rows",
        f"{disagree}the tensor 'table' as F64 [*, 3], but rank 0 has the tensor 'table' as I64 [*, 3]",
        f"{disagree}the tensor 'table' as I64 [*, 1], but",
        f"{disagree}no more tensors, but rank 0 has the tensor 'table'",
        "rank 1: table: dirty row 1 is out of range: this rank has 1 rows",
        f"{disagree}the base generation 0, but rank 0 has the base generation 1",
        f"rank 0: {scratch}/store",
    ]
    assert [line[: len(start)] for line, start in zip(told, expected, strict=True)] == expected
    assert [path.name for path in (scratch / "store/manifests").iterdir()] == ["1.json"]
