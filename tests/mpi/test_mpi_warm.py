"""stoker-mpi warm, with several mounts of one share as the nodes."""

import errno
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from mpi_helpers import PATIENCE, complaint_of, report_of, run_alone, total

from helpers import as_user
from rig import KIB, MIB, make_file, make_samples, replace_file, wait_for
from rig.mpi import MpiJob, mpi_environment, stoker_mpi, stoker_mpi_program


@pytest.fixture
def dataset(share):
    """The bytes of each file under data/."""
    top = share.disk / "data"
    make_samples(top, 40, 30 * KIB, classes=3)
    make_file(top / "big.tar", 19 * MIB + 123)
    make_file(top / "empty", 0)
    make_file(top / os.fsdecode(b"odd \xff name"), 5)
    return {str(path.relative_to(share.disk)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def warm(cluster, *flags, path="data"):
    return stoker_mpi("warm", [node.path / path for node in cluster], "--json", *flags)


def cached_bytes(stoker, path):
    return json.loads(stoker("inspect", path, "--json", check=True).stdout)["cached_bytes"]


@pytest.mark.concurrent
@pytest.mark.parametrize(("ranks", "readers"), [(1, 8), (2, 1), (3, 8), (7, 2)])
@pytest.mark.usefixtures("patient_peers")
def test_each_byte_crosses_the_link_once(nodes, share, dataset, ranks, readers):
    cluster = nodes(ranks, "--read-only")
    size = sum(map(len, dataset.values()))
    report = report_of(warm(cluster, "--readers", readers))
    assert report == {
        "ranks": ranks,
        "files": len(dataset),
        "bytes": size,
        "cached_bytes": ranks * size,
        "source_read_bytes": size,
    }
    for node in cluster:
        for name, content in dataset.items():
            assert (node.path / name).read_bytes() == content
    assert total(cluster) == size


@pytest.mark.usefixtures("patient_peers")
def test_only_so_many_nodes_read_at_once(nodes, share):
    make_samples(share.disk / "data", 200, KIB)
    cluster = nodes(4, "--read-only")
    daemons = [node.status()["pid"] for node in cluster]

    def is_reading(pid):
        return any(os.path.realpath(fd).endswith(".jpg") for fd in Path(f"/proc/{pid}/fd").iterdir())

    share.set(hang="reads")
    with warm(cluster, "--readers", 2) as job:
        wait_for(lambda: sum(map(is_reading, daemons)) >= 2, "two readers")
        time.sleep(0.3)
        assert sum(map(is_reading, daemons)) == 2
        share.heal()
        report = report_of(job)
    assert report["source_read_bytes"] == report["bytes"]


@pytest.mark.usefixtures("patient_peers")
def test_a_partly_cached_chunk_is_completed_and_pinned(nodes, share, stoker):
    content = make_file(share.disk / "data/one.bin", 3 * MIB).read_bytes()
    cluster = nodes(2, "--read-only", "--no-prefetch")
    with (cluster[1].path / "data/one.bin").open("rb", buffering=0) as file:
        os.pread(file.fileno(), 128 * KIB, MIB + 256 * KIB)
    report_of(warm(cluster, "--readers", 1, "--pin"))
    assert (cluster[1].path / "data/one.bin").read_bytes() == content
    # The cached part spares a read where its own node is the owner.
    assert total(cluster) in (len(content) + 128 * KIB, len(content))
    assert json.loads(stoker("inspect", cluster[1].path / "data", "--json").stdout)["pinned_bytes"] >= 3 * MIB


@pytest.mark.usefixtures("patient_peers")
def test_nodes_that_saw_different_versions_never_mix_them(nodes, share):
    share.set(cache_seconds=0)
    path = make_file(share.disk / "data/one.tar", 2 * MIB)
    cluster = nodes(2, "--immutable")
    (cluster[0].path / "data/one.tar").read_bytes()
    replace_file(path, new := os.urandom(2 * MIB))
    report_of(warm(cluster, "--readers", 1))
    share.reset()
    assert (cluster[1].path / "data/one.tar").read_bytes() == new
    assert share.counters().bytes_read == 0


@pytest.mark.usefixtures("patient_peers")
def test_shard_deals_out_files_and_cuts_a_lone_one(nodes, share, stoker):
    for index in range(5):
        make_file(share.disk / f"data/shard{index}.tar", 100 * KIB)
    make_file(share.disk / "tokens.bin", 9 * MIB)
    cluster = nodes(3, "--read-only")
    report_of(warm(cluster, "--shard", "--readers", 1))
    for rank, node in enumerate(cluster):
        held = [index for index in range(5) if cached_bytes(stoker, node.path / f"data/shard{index}.tar")]
        assert held == list(range(5))[rank::3]
    report_of(warm(cluster, "--shard", path="tokens.bin"))
    assert [cached_bytes(stoker, node.path / "tokens.bin") for node in cluster] == [3 * MIB] * 3
    assert total(cluster) == 500 * KIB + 9 * MIB


def test_without_mpirun_it_is_one_rank(nodes, dataset):
    result = run_alone("warm", nodes(1)[0].path / "data", "--json")
    assert json.loads(result.stdout)["cached_bytes"] == sum(map(len, dataset.values()))


def test_bad_input_fails_with_one_message(nodes, mount, share, dataset, scratch):
    first, second = nodes(2, "--read-only")
    small = mount(share.path, "--cache-size", "8M")
    other = mount(share.path / "data")
    program = stoker_mpi_program()

    assert "rank 0 is on this mount too" in complaint_of(warm([first, first]), 2)
    assert f"it has a mount of {other.source}, but" in complaint_of(warm([first, other]), 2)
    assert "rank 0: " in (complaint := complaint_of(warm([first, second], path="absent")))
    assert complaint.endswith("absent: No such file or directory")
    assert f"rank 1: {small.path}: " in (complaint := complaint_of(warm([first, small])))
    assert "does not fit" in complaint
    assert "rank 1: " in complaint_of(stoker_mpi("warm", [first.path, scratch]))
    job = MpiJob([[program, "warm", first.path], [program, "warm", second.path, "--readers", 3]])
    assert "it has --readers 3, but rank 0 has --readers 8" in complaint_of(job, 2)
    job = stoker_mpi("warm", [first.path / "data", second.path / "data/train"])
    assert "it has the path 'data/train', but rank 0 has the path 'data'" in complaint_of(job, 2)
    assert share.counters().bytes_read == 0


@pytest.mark.parametrize(
    "words", [("warm",), ("wram", "."), ("warm", ".", "--readers", "0"), ("warm", "--follow")]
)
def test_wrong_usage(words):
    result = run_alone(*words)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr


def test_a_source_that_fails_stops_every_rank(nodes, share, dataset):
    cluster = nodes(2, "--source-timeout", "0.2")
    share.set(read_errno=errno.EIO)
    assert complaint_of(warm(cluster)).endswith("Input/output error")


def test_a_rank_that_hangs_ends_the_job(nodes, share, dataset):
    cluster = nodes(3)
    share.set(hang="reads")
    with warm(cluster, "--timeout", PATIENCE) as job:
        wait_for(lambda: share.counters().held_calls, "a read")
        os.kill(job.ranks()[1], signal.SIGSTOP)
        assert f"rank 1 has been silent for {PATIENCE} s" in complaint_of(job)
    share.heal()
    assert (cluster[1].path / "data/big.tar").read_bytes() == dataset["data/big.tar"]


def test_another_user_cannot_pass_data_into_a_shared_cache(nodes, share, dataset, scratch):
    (node,) = nodes(1, "--allow-other")
    program = shutil.copy(stoker_mpi_program(), scratch)
    words = [*as_user(4321), program, "warm", node.path / "data"]
    result = subprocess.run(
        words, env=mpi_environment(), capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode == 1
    assert "or root, may" in result.stderr
    assert share.counters().bytes_read == 0
