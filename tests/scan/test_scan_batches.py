"""Store.batches against a NumPy model."""

import itertools
import math
import pickle

import numpy as np
import pytest
import scan_model as model
from scan_model import joined, make_table

import stoker
from helpers import overwrite
from rig import KIB, MIB, wait_for


def make_store(path, table):
    store = stoker.Store(path / "table")
    store.persist(table)
    return store


def largest_file(path):
    return max((file for file in path.rglob("*") if file.is_file()), key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("split", ["contiguous", "interleaved"])
def test_every_chunk_size_and_rank_count_gives_the_same_sample(tmp_path, split):
    rows = 41
    table = make_table(rows)
    store = make_store(tmp_path, table | {"step": np.int64(1)})
    kept = (table["x"] > -1) & model.subsample(9, 0.7, rows)
    weights = table["w"] * model.bootstrap(9, rows)
    options = {"where": "x > -1", "subsample": 0.7, "bootstrap": True, "seed": 9, "weights": "w"}

    for chunk_rows, world in itertools.product([*range(1, 12), 40, 41, 42], [*range(1, 6), 43]):
        for rank in range(world) if world < rows else (0, 20, 42):
            mine = np.arange(rank, rows, world)
            if split == "contiguous":
                mine = np.arange(rows * rank // world, rows * (rank + 1) // world)
            mine = mine[kept[mine]]
            scan = store.batches(
                4, chunk_rows=chunk_rows, rank=rank, world=world, split=split, row_ids=True, **options
            )
            batches = list(scan)
            assert [len(batch["id"]) for batch in batches] == [
                len(mine[i : i + 4]) for i in range(0, len(mine), 4)
            ]
            for name, column in (table | {"_weight": weights, "_row": table["id"]}).items():
                assert joined(batches, name).tobytes() == column[mine].tobytes(), name
            assert scan.totals() == (len(mine), math.fsum(weights[mine]))


@pytest.mark.parametrize("batch_size", [None, 1000, 4096, 10**15])
def test_batches_have_exactly_the_size_asked(tmp_path, batch_size):
    table = make_table(20_000) | {"nothing": np.zeros((20_000, 0))}
    store = make_store(tmp_path, table)
    store.persist(updates={"x": ([19_999, 5], np.float32([7, 8]))})
    table["x"][[19_999, 5]] = 7, 8
    scan = store.batches(batch_size, memory="100K")
    store.persist(updates={"x": ([6], np.float32([9]))})

    for batches in list(scan), list(pickle.loads(pickle.dumps(scan))):
        sizes = [len(batch["id"]) for batch in batches]
        assert set(sizes[:-1]) <= {batch_size or scan.chunk_rows}
        assert len(scan) == len(sizes)
        for name, column in table.items():
            assert np.array_equal(joined(batches, name), column)
            assert batches[0][name].dtype == column.dtype


def test_ranks_take_whole_files_in_turn(tmp_path):
    rows = 1000
    store = make_store(tmp_path, {"id": np.arange(rows), "wide": np.zeros((rows, 10_000), np.uint8)})
    sizes = [file.stat().st_size // 10_000 for file in sorted(largest_file(store.path).parent.glob("0*"))]
    assert len(sizes) > 3
    store.persist(
        updates={"id": ([rows], [rows], rows + 1), "wide": ([], np.zeros((0, 10_000), "u1"), rows + 1)}
    )
    files = np.split(np.arange(rows + 1), np.cumsum(sizes)[:-1])
    for world in 1, 2, 3, len(files) + 1:
        for rank in range(world):
            scan = store.batches(64, columns="id", chunk_rows=100, rank=rank, world=world, split="files")
            assert joined(scan, "id").tolist() == [row for file in files[rank::world] for row in file]


def test_samples_have_the_right_distribution_and_are_independent(tmp_path):
    rows = 200_000
    store = make_store(tmp_path, {"id": np.arange(rows)})
    (batch,) = store.batches(rows, subsample=0.25, bootstrap=True, seed=2**64 - 1)
    assert np.array_equal(batch["id"], np.flatnonzero(model.subsample(2**64 - 1, 0.25, rows)))
    assert np.array_equal(batch["_weight"], model.bootstrap(2**64 - 1, rows)[batch["id"]])
    assert len(batch["id"]) == pytest.approx(rows / 4, rel=0.02)
    assert [batch["_weight"].mean(), batch["_weight"].var()] == pytest.approx([1, 1], rel=0.03)

    first, second = (joined(store.batches(subsample=0.5, seed=seed), "id") for seed in (0, 1))
    assert len(np.intersect1d(first, second ^ 1)) == pytest.approx(rows / 4, rel=0.02)
    assert list(store.batches(subsample=0)) == []


def test_sums_are_compensated(tmp_path):
    weights = np.tile([1e16, 1, 1, -1e16, 0.1], 3001)
    store = make_store(tmp_path, {"w": weights, "odd": np.where(weights == 1, np.nan, 2)})
    for chunk_rows in 7, 512, None:
        total = store.batches(weights="w", chunk_rows=chunk_rows).totals().sum_weights
        assert total == pytest.approx(math.fsum(weights), rel=1e-12)
    assert store.batches(weights="odd", where="w != 1").totals() == (3 * 3001, 6 * 3001)
    assert math.isnan(store.batches(weights="odd").totals().sum_weights)


def test_an_empty_table_has_no_batches(tmp_path):
    scan = make_store(tmp_path, make_table(0)).batches(8, weights="w", split="files")
    assert (list(scan), len(scan), scan.totals()) == ([], 0, (0, 0))


def test_the_budget_sizes_the_chunks(tmp_path):
    store = make_store(tmp_path, {"wide": np.zeros((5000, 100), np.uint8)})
    sizes = [
        store.batches(memory=memory).chunk_rows for memory in (100, "10K", "0.5 MiB", "10%", "auto", None)
    ]
    assert sizes == [1, 16, 1024, 5000, 5000, 5000]
    assert store.batches(memory="10K").budget_bytes == 10 * KIB
    assert 0 < store.batches().budget_bytes < store.batches(memory="100%").budget_bytes
    assert len(list(store.batches(1000, memory=100))) == 5


def test_rows_before_the_damage_come_before_the_error(tmp_path):
    rows, damaged = 100_000, 3 * 8192
    store = make_store(tmp_path, {"id": np.arange(rows)})
    overwrite(largest_file(store.path), b"damage", damaged * 8 + 10)
    for chunk_rows in 1000, 8192, None:
        scan = store.batches(5000, chunk_rows=chunk_rows)
        batches = iter(scan)
        before = [next(batches) for _ in range(5)]
        assert np.array_equal(joined(before, "id"), np.arange(damaged))
        with pytest.raises(stoker.DamagedError, match="id"):
            next(batches)

    scan = store.batches(5000, chunk_rows=8192, where="id >= 0")
    batches = iter(scan)
    with pytest.raises(stoker.DamagedError):
        list(batches)
    assert np.array_equal(joined(batches, "id"), np.arange(damaged + 8192, rows))
    with pytest.raises(stoker.DamagedError):
        scan.totals()


def test_totals_are_kept_only_after_a_whole_pass(tmp_path):
    store = make_store(tmp_path, {"w": np.ones(MIB)})
    begun, ended = (store.batches(1000, weights="w", memory="1M") for _ in range(2))
    next(iter(begun))
    assert sum(len(batch["w"]) for batch in ended) == MIB
    overwrite(largest_file(store.path), b"damage", MIB)
    assert ended.totals() == (MIB, MIB)
    with pytest.raises(stoker.DamagedError):
        begun.totals()


def test_reading_runs_ahead_of_the_consumer_and_only_as_far_as_the_budget(share):
    make_store(share.disk, {"wanted": np.arange(4 * MIB), "other": np.arange(4 * MIB) + 1})
    share.set(bandwidth=0)
    batches = iter(stoker.Store(share.path / "table").batches(10, columns="wanted", memory="8M"))
    next(batches)
    wait_for(lambda: share.counters().bytes_read >= 4 * MIB, "the chunks after the first")
    batches.close()
    assert share.counters().bytes_read < 16 * MIB


REFUSALS = [
    ({"columns": ["lable"]}, "unknown column 'lable'.*'label'"),
    ({"columns": ["x", "x"]}, "'x' is named twice"),
    ({"columns": ["step"]}, "step.*scalar"),
    ({"columns": None}, "short.*3 rows.*10"),
    ({"weights": "ww"}, "unknown column 'ww'"),
    ({"weights": "position"}, "position.*one real number"),
    ({"where": "short > 0"}, "short.*3 rows"),
    ({"columns": ["_row"], "row_ids": True}, "_row"),
    ({"memory": 7}, "7 bytes is below one row.*8 bytes"),
    ({"memory": 0}, "below one row"),
    ({"memory": "lots"}, "'lots' is not a size"),
    ({"memory": -1}, "not a size"),
    ({"memory": 40, "chunk_rows": 6}, "below one chunk"),
    ({"subsample": 1.5}, "subsample.*1.5"),
    ({"subsample": math.nan}, "subsample"),
    ({"batch_size": 0}, "batch_size.*at least 1"),
    ({"rank": 4, "world": 4}, "rank.*4"),
    ({"rank": -1}, "rank"),
    ({"world": 2**32 + 1}, "world"),
    ({"split": "rows"}, "split"),
    ({"framework": "jax"}, "framework"),
]


def test_bad_options_are_refused_at_once(tmp_path):
    others = {"step": np.int64(1), "short": np.arange(3), "_row": np.arange(10)}
    store = make_store(tmp_path, make_table(10) | others)
    for options, message in REFUSALS:
        with pytest.raises(stoker.UsageError, match=message):
            store.batches(**{"columns": ["id"], **options})
