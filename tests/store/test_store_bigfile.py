"""Upstream's bigfile reads our blocks, and we read what it wrote."""

import subprocess

import bigfile
import numpy as np
import pytest
from storing import DATA, bits, listed, noise

from stoker import Store


def expected_of(dataset):
    root = DATA / f"bigfile/{dataset}.expected"
    return {str(path.relative_to(root))[:-4]: np.load(path) for path in root.rglob("*.npy")}


def assert_sums_hold(block):
    for line in (block / "header").read_text().splitlines()[3:]:
        name, _, raw, folded = line.replace(":", " ").split()
        assert int(raw) == int(np.fromfile(block / name, "u1").sum(dtype="u8")) % (1 << 32)
        assert int(folded) == int(subprocess.check_output(["sum", "-s", block / name]).split()[0])


@pytest.mark.parametrize("dataset", ["serial", "mpi", "quirks"])
def test_we_read_what_upstream_wrote(stoker, tmp_path, dataset):
    stoker("import", DATA / "bigfile" / dataset, tmp_path, check=True)
    ours = Store(tmp_path).restore()
    theirs = {name: array for name, array in expected_of(dataset).items() if ".attr." not in name}
    assert set(ours) == {name for name, array in theirs.items() if array.shape[1]}
    for name, array in ours.items():
        assert (len(array), array.tobytes()) == (len(theirs[name]), theirs[name].tobytes()), name
        assert array.dtype == theirs[name].dtype or theirs[name].dtype.kind == "S"


def test_an_export_gives_upstream_its_values_and_attributes_back(stoker, tmp_path):
    stoker("import", DATA / "bigfile/serial", tmp_path / "store", check=True)
    stoker("export", tmp_path / "store", tmp_path / "set", "--format=bigfile", check=True)
    dataset, original = bigfile.File(str(tmp_path / "set")), bigfile.File(str(DATA / "bigfile/serial"))
    assert sorted(dataset.blocks) == sorted(original.blocks)
    for name, array in expected_of("serial").items():
        block, _, attribute = name.replace("_root", ".").partition(".attr.")
        if attribute:
            assert np.array_equal(dataset[block].attrs[attribute], original[block].attrs[attribute])
        elif array.size:
            assert dataset[block][:].tobytes() == array.tobytes()
            assert_sums_hold(tmp_path / "set" / block)


def test_upstream_reads_the_blocks_of_a_store(stoker, tmp_path):
    arrays = {"table": noise((70_001, 4, 5)), "ids": noise(20_000, "i8"), "small": noise(3, "u2")}
    Store(tmp_path).persist(arrays)
    dataset = bigfile.File(str(tmp_path))
    for name, tensor in listed(stoker, tmp_path).items():
        block = dataset[tensor["block"]]
        assert block[:].tobytes() == arrays[name].tobytes()
        assert_sums_hold(tmp_path / tensor["block"])
        if name != "small":
            assert "".join(block.attrs["stoker.name"]) == name
            assert list(block.attrs["stoker.shape"]) == tensor["shape"]
            assert len(block[:]) == len(arrays[name])


def test_the_text_attributes_of_upstreams_python_survive(stoker, tmp_path):
    with bigfile.File(str(tmp_path / "set"), create=True).create_from_array("a", noise(3)) as block:
        block.attrs["title"], block.attrs["names"] = "one two", ["short", "long" * 9]
    stoker("import", "set", "store", cwd=tmp_path, check=True)
    stoker("export", "store", "again", "--format=bigfile", cwd=tmp_path, check=True)
    before, after = (
        [line.split("#")[0] for line in (tmp_path / root / "a/attr-v2").open() if "stoker." not in line]
        for root in ("set", "again")
    )
    assert (len(after), after) == (2, before)


def test_a_single_block_and_a_link_that_loops(stoker, tmp_path):
    array = noise((9, 2))
    bigfile.File(str(tmp_path / "set"), create=True).create_from_array("a/Position", array, Nfile=3)
    (tmp_path / "set/a/loop").symlink_to("..")
    stoker("import", tmp_path / "set", f"{tmp_path}/set/a/Position/", tmp_path / "store", check=True)
    assert bits(Store(tmp_path / "store").restore()) == bits({"a/Position": array, "Position": array})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("000001", b"x", "000001: the file is truncated"),
        ("header", b"DTYPE: <f4\nNMEMB: 2\nNFILE: 3\n000000: 3 : 0 : 0\n", "missing or malformed"),
        ("header", b"DTYPE: <f4\nNMEMB: 2\nNFILE: 2000000000\n", "more than 1048576 data files"),
        ("header", b"DTYPE: <i16\nNMEMB: 1\nNFILE: 0\n", "'<i16' cannot be stored"),
        ("attr-v2", b"a <f8 1 00 #HUMANE [ ]\n", "attribute 1 is malformed"),
    ],
)
def test_a_damaged_block_is_refused(stoker, tmp_path, file, content, message):
    bigfile.File(str(tmp_path / "set"), create=True).create_from_array("a", noise((9, 2)), Nfile=3)
    (tmp_path / "set/a" / file).write_bytes(content)
    result = stoker("import", tmp_path / "set", tmp_path / "store")
    assert result.returncode == 1
    assert message in result.stderr
