"""Damage gives errors and never wrong values, and wrong requests change nothing."""

import json
import shutil

import numpy as np
import pytest
from storing import bits, files_of, flip, listed, noise

from stoker import Error, Store

ROW = 64
CHUNK_ROWS = 65536 // ROW


@pytest.fixture
def path(tmp_path):
    """Generation 1 has a small tensor, 2 adds a table, and 3 a delta of that."""
    store, table = Store(tmp_path / "store"), noise((5000, 16))
    store.persist({"small": noise(10)})
    store.persist({"table": table})
    store.persist(updates={"table": ([100, 4000], noise((2, 16), seed=1))})
    return tmp_path / "store"


def block_of(stoker, path):
    return path / listed(stoker, path)["table"]["block"]


def test_any_flipped_cut_or_lost_file_is_noticed(path):
    truth = [bits(Store(path).restore(generation=number)) for number in (1, 2, 3)]
    for name, content in files_of(path).items():
        if name.endswith(("header", "attr-v2", "stoker.json")):
            continue
        offsets = {*np.linspace(0, len(content) - 1, 12, dtype=int)}
        versions = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in offsets]
        for version in [*versions, content[:-1], b"", *[None] * name.startswith("blocks")]:
            (path / name).unlink() if version is None else (path / name).write_bytes(version)
            failures = 0
            for number in (1, 2, 3):
                try:
                    assert bits(Store(path).restore(generation=number)) == truth[number - 1]
                except Error:
                    failures += 1
            assert failures, name
            assert not Store(path).verify()["ok"], name
        (path / name).write_bytes(content)
    assert Store(path).verify()["ok"]


def test_verify_names_the_tensor_the_rows_and_the_newest_whole_generation(path, stoker):
    data = block_of(stoker, path) / "000000"
    for chunk in (1, 2, 4):
        flip(data, chunk * 65536 + 5)
    result = stoker("verify", path, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"], report["newest_whole_generation"]) == (1, False, 1)
    assert [(p["tensor"], p["first_row"], p["end_row"], p["generations"]) for p in report["problems"]] == [
        ("table", CHUNK_ROWS, 3 * CHUNK_ROWS, [2, 3]),
        ("table", 4 * CHUNK_ROWS, 5000, [2, 3]),
    ]
    result = stoker("verify", path)
    assert "generation 2-3, tensor 'table', rows 1024 to 3071" in result.stdout
    assert "the newest whole generation is 1" in result.stderr
    assert len(Store(path).restore(names="table", rows=slice(0, CHUNK_ROWS))["table"]) == CHUNK_ROWS


def test_chunks_that_change_places_fail(path, stoker):
    block = block_of(stoker, path)
    for name, size in (("000000", 65536), ("sums-000000", 8)):
        old = (block / name).read_bytes()
        (block / name).write_bytes(old[size : 2 * size] + old[:size] + old[2 * size :])
    with pytest.raises(Error, match=r"checksum.*'table'"):
        Store(path).restore()


def test_a_damaged_store_is_neither_exported_nor_compacted(path, stoker, tmp_path):
    flip(block_of(stoker, path) / "000000", 0)
    before = files_of(path)
    for words in (["export", path, tmp_path / "out/a.pt"], ["compact", path, "--keep=1", "--grace=0"]):
        result = stoker(*words)
        assert result.returncode == 1
        assert "checksum" in result.stderr
    assert stoker("export", path, tmp_path / "out/set", "--format=bigfile").returncode == 1
    assert not list((tmp_path / "out").iterdir())
    assert files_of(path) == before


def test_the_last_whole_generation_is_not_dropped_for_a_damaged_one(tmp_path, stoker):
    store = Store(tmp_path)
    for seed in (1, 2):
        store.persist({"table": noise((5000, 16), seed=seed)})
    flip(block_of(stoker, tmp_path) / "000000", 0)
    with pytest.raises(Error, match="the newest is damaged"):
        store.compact(keep=1, grace_seconds=0)
    assert store.generations() == [1, 2]


def test_a_commit_puts_a_lost_marker_back(path, stoker):
    (path / "stoker.json").unlink()
    assert Store(path).persist({"a": np.arange(3)}) == 4
    assert set(listed(stoker, path)) == {"small", "table", "a"}


def test_replacing_goes_on_after_a_damaged_manifest(path):
    (path / "manifests/3.json").write_text("{")
    with pytest.raises(Error, match=r"3\.json"):
        Store(path).persist({"a": np.arange(3)})
    assert Store(path).persist({"a": np.arange(3)}, replace=True) == 4
    assert Store(path).verify()["newest_whole_generation"] == 4


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"dirty": {"table": [5000]}, "tensors": {"table": noise((5000, 16))}}, "5000 is out of range"),
        ({"updates": {"table": ([-1], noise((1, 16)))}}, "-1 is out of range"),
        ({"dirty": {"table": [1]}, "tensors": {"table": noise((5000, 16), "i4")}}, "dtype"),
        ({"dirty": {"table": [1]}, "tensors": {"table": noise((5000, 4, 4))}}, "row shape"),
        ({"dirty": {"table": [1]}, "tensors": {"table": noise((4999, 16))}}, "shrink"),
        ({"updates": {"other": ([0], noise((1, 16)))}}, "no such tensor"),
        ({"tensors": {"__metadata__": noise(1)}}, "reserves"),
        ({"tensors": {"x" * 5000: noise(1)}}, "longer than 4096"),
    ],
)
@pytest.mark.parametrize("background", [False, True])
def test_a_wrong_persist_is_refused_by_name_and_changes_nothing(path, arguments, words, background):
    store, before = Store(path), files_of(path)
    store.restore()
    with pytest.raises(Error, match=words):
        store.persist(**arguments, background=background)
    assert files_of(path) == before
    assert store.persist(updates={"table": ([0], noise((1, 16)))}) == 4


def test_a_delta_needs_the_newest_base(path):
    update = {"table": ([0], noise((1, 16)))}
    store, before = Store(path), files_of(path)
    with pytest.raises(Error, match="no base"):
        store.persist(updates=update)
    store.restore(generation=2)
    with pytest.raises(Error, match="generation 2, is stale"):
        store.persist(updates=update)
    assert files_of(path) == before

    store.restore()
    assert Store(path).compact()["generation"] == 4
    assert store.persist(updates=update) == 5


def test_a_store_made_anew_is_no_base(tmp_path):
    store = Store(tmp_path / "store")
    store.persist({"a": noise((9, 2))})
    shutil.rmtree(tmp_path / "store")
    Store(tmp_path / "store").persist({"a": noise((9, 2), seed=1)})
    with pytest.raises(Error, match="base"):
        store.persist(updates={"a": ([0], noise((1, 2)))})


@pytest.mark.parametrize("file", ["stoker.json", "manifests/3.json"])
def test_a_newer_format_is_refused(path, stoker, tmp_path, file):
    (path / file).write_text((path / file).read_text().replace('"version":1', '"version":2'))
    np.save(tmp_path / "a.npy", np.arange(3))
    before = files_of(path)
    for words in (["ls"], ["verify"], ["compact", "--keep=1"], ["import", tmp_path / "a.npy"]):
        result = stoker(*words, path)
        assert result.returncode == 1
        assert "format version 2 is newer" in result.stderr
    assert files_of(path) == before


def test_strangers_files_are_reported_or_left_alone(path, stoker):
    strays = ["table.npy", "blocks/notes.txt", "manifests/03.json", "manifests/3.json.bak"]
    for name in strays:
        (path / name).write_text("mine")
    (path / "stoker.json").write_bytes(b'\xef\xbb\xbf{\r\n "version": 1, "format": "stoker-store"}\r\n')
    assert stoker("compact", path, "--keep=1", "--grace=0").returncode == 0
    assert all((path / name).read_text() == "mine" for name in strays)
    result = stoker("verify", path)
    assert result.returncode == 0
    assert "table.npy: a real file that a view hides" in result.stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["ls"], 2, "too few"),
        (["ls", "store", "store"], 2, "too many"),
        (["ls", "store", "--generation=0"], 2, "no whole number"),
        (["ls", "store", "--generation=9"], 1, "no generation 9"),
        (["ls", "nowhere"], 1, "nowhere: not a tensor store"),
        (["verify", "store", "--generation=9"], 1, "no generation 9"),
        (["compact", "store", "--keep=0"], 2, "--keep"),
        (["compact", "store", "--grace=soon"], 2, "--grace"),
        (["export", "store", "out"], 2, "--format is missing"),
        (["export", "store", "out", "--format=hdf5"], 2, "unknown format"),
        (["export", "store", "out", "--format=pyg"], 1, "no partitioned graph"),
        (["export", "store", "store", "--format=bigfile"], 1, "no empty directory"),
        (["import", "store"], 2, "too few"),
        (["import", "store", "."], 1, "is not empty"),
    ],
)
def test_wrong_commands(path, stoker, words, status, message):
    before = files_of(path.parent)
    result = stoker(*words, cwd=path.parent)
    assert (result.returncode, files_of(path.parent)) == (status, before)
    assert message in result.stderr
