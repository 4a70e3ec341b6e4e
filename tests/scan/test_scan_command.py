"""`stoker scan`."""

import json
import math
import sys

import numpy as np
import pytest
import scan_model as model

from helpers import overwrite
from rig import KIB, MIB
from stoker import Store

ROWS = 50_000


@pytest.fixture
def table():
    return model.make_table(ROWS)


@pytest.fixture
def path(scratch, table):
    Store(scratch / "the table").persist(table)
    return scratch / "the table"


@pytest.fixture
def scan(stoker):
    return lambda *words, **options: json.loads(
        stoker("scan", *words, "--json", check=True, **options).stdout
    )


@pytest.mark.concurrent
def test_totals_match_the_model_for_any_budget_and_ranks(scan, path, table):
    kept = (table["position"][:, 2] > 0) & (table["label"] != 3) & model.subsample(7, 0.5, ROWS)
    total = math.fsum((table["w"] * model.bootstrap(7, ROWS))[kept])
    flags = ["--where", "position[2] > 0 and label ≠ 3", "--weights=w", "--bootstrap", "--seed=7"]
    for more in (
        ["--subsample=0.5"],
        ["--subsample=50%", "--memory=20 kb"],
        ["--subsample=.5", "--chunk-rows=999"],
    ):
        report = scan(path, *flags, *more, env={"LC_ALL": "C"})
        assert (report["rows"], report["sum_weights"]) == (kept.sum(), total)
    assert report["chunk_rows"] == 999

    for split in "contiguous", "files", "interleaved":
        parts = [
            scan(path, *flags, *more, "--split", split, "--world=3", f"--rank={rank}") for rank in range(3)
        ]
        assert sum(part["rows"] for part in parts) == kept.sum()
        assert sum(part["sum_weights"] for part in parts) == pytest.approx(total, rel=1e-14)


@pytest.mark.concurrent
def test_many_columns_are_read_side_by_side(scan, scratch):
    Store(scratch / "t").persist({f"c{index}": np.arange(ROWS) + index for index in range(20)})
    where = " and ".join(f"c{index} - c0 == {index}" for index in range(20))
    assert scan(scratch / "t", "--where", where, "--memory=4M")["rows"] == ROWS


def test_reports(stoker, scan, path):
    Store(path).persist({"w": np.full(ROWS, np.inf)})
    assert scan(path, "--memory=1M", "--generation=1") == {
        "rows": ROWS,
        "sum_weights": ROWS,
        "chunk_rows": 8192,
        "budget_bytes": MIB,
        "table_rows": ROWS,
        "generation": 1,
    }
    assert scan(path, "--weights=w")["sum_weights"] is None
    result = stoker("scan", path, "--where=id < 10", "--weights=w")
    assert result.stdout.splitlines()[:2] == [f"rows            10 of {ROWS}", "sum of weights  inf"]
    assert result.stderr == ""


def test_only_the_columns_and_rows_needed_are_read(scan, share):
    rows = MIB
    Store(share.disk / "t").persist({"x": np.arange(rows), "wide": np.ones((rows, 2))})
    share.set(bandwidth=0)
    assert scan(share.path / "t", "--where=x >= 0", "--world=2", "--rank=1")["rows"] == rows / 2
    assert 4 * MIB <= share.counters().bytes_read < 5 * MIB


def test_memory_stays_inside_the_budget(stoker, scratch):
    store, rows = Store(scratch / "t"), np.arange(0, 64_000, 3)
    store.persist({"x": np.zeros((64_000, 250), np.float32)})
    store.persist(updates={"x": (rows, np.ones((len(rows), 250), np.float32))})

    # A child's peak starts at its parent's size, so the parent is a small process of its own.
    measure = """
import os, sys
print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)[2].ru_maxrss)
"""
    options = {"prefix": [sys.executable, "-Sc", measure], "env": {"ASAN_OPTIONS": "quarantine_size_mb=0"}}

    def peak_bytes(*flags):
        report, peak = stoker("scan", store.path, "--json", *flags, **options).stdout.splitlines()
        assert json.loads(report)["rows"]
        return int(peak) * KIB

    assert peak_bytes("--memory=16M") - peak_bytes("--memory=64K", "--world=1000") < 16 * MIB


def test_the_budget_respects_the_cgroup(scan, path):
    fake_limit = """
        mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory &&
        echo 100000000 | tee memory.max >memory/memory.limit_in_bytes &&
        printf 'anon 40000000\ntotal_rss 40000000\n' | tee memory.stat >memory/memory.stat && exec "$@"
    """
    prefix = ["unshare", "--mount", "sh", "-c", fake_limit, "sh"]
    assert scan(path, prefix=prefix)["budget_bytes"] == 48_000_000
    assert scan(path, "--memory=25%", prefix=prefix)["budget_bytes"] == 25_000_000


def test_damage_fails_the_scan(stoker, path):
    for file in path.rglob("000000"):
        overwrite(file, b"damage", 70_000)
    result = stoker("scan", path, "--json", "--memory=200K")
    assert (result.returncode, result.stdout) == (1, "")
    assert "checksum" in result.stderr


def test_wrong_usage(stoker, path):
    for words, message in {
        ("--where", "x > > 3"): "position 5",
        ("--where", "(" * 5000): "nests too deeply",
        ("--where", "x", ">", "3"): "quotes",
        ("--weights", "weight"): "unknown column 'weight'",
        ("--column", "\x1b[2J"): "unknown column '\\x1b[2J'",
        ("--memory", "10"): "below one row",
        ("--memory", "150%"): "not a size",
        ("--subsample", "half"): "'half' is not a share",
        ("--subsample", "-0.1"): "from 0 to 1",
        ("--seed", "1.5"): "--seed",
        ("--rank", "2", "--world", "2"): "from 0 to 1",
        ("--split", "evenly"): "--split",
    }.items():
        result = stoker("scan", path, *words)
        assert (result.returncode, result.stdout) == (2, ""), words
        assert message in result.stderr
    assert stoker("scan").returncode == 2
    result = stoker("scan", path / "missing")
    assert result.returncode == 1
    assert "missing" in result.stderr
