"""What a file on the share says cannot make the daemon take more memory than its views may."""

import ctypes
import ctypes.util
import errno
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from viewing import make_store, noise, same

from helpers import errno_of
from rig import MIB
from stoker import Store

BLOCK = '"1-0123456789abcdef-0"'
MOST_GROWTH = 224 * MIB  # the views' 160, --memory, and some for threads and malloc


def xxh3(data):
    function = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits
    function.restype = ctypes.c_uint64
    return function(data, ctypes.c_size_t(len(data)))


def forge_store(path, tensors="", blocks="", extra="{}", other=""):
    (path / "manifests").mkdir(parents=True)
    (path / "blocks").mkdir()
    (path / "stoker.json").write_text('{"format":"stoker-store","version":1}')
    rest = f'"version":1,"generation":1,"same_since":1,"time":1,{other}"tensors":[{tensors}],'
    rest += f'"blocks":[{blocks}],"extra":{extra}}}'
    (path / "manifests/1.json").write_text(f'{{"checksum":"{xxh3(rest.encode()):016x}",{rest}')


def empty_tensors(count):
    return ",".join(f'["t{index}","U8",[0],null,0]' for index in range(count))


class Watched:
    def __init__(self, daemon):
        self.daemon, self.path = daemon, daemon.path
        self.process = Path(f"/proc/{daemon.status()['pid']}")
        self.before = self.peak()

    def peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", (self.process / "status").read_text())[1]) << 10

    def check(self):
        assert self.daemon.status()["restarts"] == 0
        if not re.search("lib[at]san", (self.process / "maps").read_text()):
            assert self.peak() - self.before < MOST_GROWTH


@pytest.fixture
def watched(share, mount):
    started = Watched(mount(share.path, "--memory", "16M"))
    yield started
    started.check()


def junk(count=2_000_000):
    return "[" + "{}," * count + "0]"


FORGERIES = {
    "metadata": lambda: {"extra": f'{{"metadata":{junk()}}}'},
    "graph": lambda: {"extra": f'{{"graph":{junk()}}}'},
    "tensor": lambda: {"tensors": junk()},
    "block": lambda: {"blocks": junk()},
    "slices": lambda: {"blocks": ",".join([f"[{BLOCK},1{',[64,64]' * 1000}]"] * 300)},
}


@pytest.mark.parametrize("kind", FORGERIES)
def test_a_manifest_that_would_take_too_much_is_refused(share, watched, kind):
    forge_store(share.disk / "store", **FORGERIES[kind]())
    assert sorted(os.listdir(watched.path / "store")) == ["blocks", "manifests", "stoker.json"]
    assert errno_of((watched.path / "store/model.pt").stat) == errno.EIO
    assert re.search("1.json: needs more memory.*--memory", watched.daemon.status()["views"]["last_error"])


@pytest.mark.parametrize("place", ["extra", "other"])
def test_what_no_view_shows_is_not_parsed(share, watched, place):
    members = {"extra": f'{{"a":{junk()}}}'} if place == "extra" else {"other": f'"a":{junk()},'}
    forge_store(share.disk / "store", tensors=empty_tensors(1), **members)
    assert np.load(watched.path / "store/t0.npy").shape == (0,)


@pytest.mark.parametrize("count", [3, 100_000])
def test_a_commit_through_a_view_carries_over_the_extra(share, watched, count):
    table, history = noise(100, 8), [{} for _ in range(count)]
    make_store(share.disk / "store", table=table, history=history)
    view = np.load(watched.path / "store/table.npy", mmap_mode="r+")
    view[3] = table[3] = 7
    view.flush()
    restored = Store(share.disk / "store").restore(generation=2)
    assert same(restored["table"], table)
    assert restored["history"] == history


@pytest.mark.timeout(300)
def test_many_large_stores_take_turns_and_open_views_carry_on(share, watched):
    table = noise(100_000, 8)
    make_store(share.disk / "real", table=table)
    tensors = empty_tensors(100_000)
    for index in range(8):
        forge_store(share.disk / f"store{index}", tensors=tensors)
    with (watched.path / "real/table.npy").open("rb") as held, ThreadPoolExecutor(8) as pool:
        shapes = pool.map(lambda index: np.load(watched.path / f"store{index}/t9999.npy").shape, range(8))
        assert list(shapes) == [(0,)] * 8
        assert same(np.load(held), table)


def test_many_shards_of_one_store_take_turns(share, watched):
    forge_store(share.disk / "store", tensors=empty_tensors(20_000))
    assert len({(watched.path / f"store/shards/{k}-of-40/model.pt").stat().st_size for k in range(40)}) == 1


def test_many_markers_at_once(share, watched):
    for index in range(64):
        forge_store(share.disk / f"store{index}", tensors=empty_tensors(1))
        marker = f'{{"format":"stoker-store","version":1,"a":{junk(21_000)}}}'
        (share.disk / f"store{index}/stoker.json").write_text(marker)
    with ThreadPoolExecutor(64) as pool:
        list(pool.map(lambda index: os.listdir(watched.path / f"store{index}"), range(64)))
    assert np.load(watched.path / "store0/t0.npy").shape == (0,)


def test_the_index_of_a_delta_is_bounded(share, watched):
    frames = 2**30
    delta = f'[0,0,{frames},{frames},1,"0000000000000000"]'
    forge_store(share.disk / "store", tensors=f'["t","U8",[{2**40}],null,0,0,{delta}]', blocks=f"[{BLOCK}]")
    with (share.disk / "store/blocks" / BLOCK.strip('"')).open("wb") as file:
        file.truncate(33 * frames)
    with (watched.path / "store/t.npy").open("rb", buffering=0) as view:
        assert errno_of(lambda: os.pread(view.fileno(), 1, MIB)) == errno.EIO


@pytest.mark.parametrize("name", ["header", "attr-v2"])
def test_many_blocks_with_large_texts_at_once(share, watched, name):
    for index in range(8):
        (share.disk / f"block{index}").mkdir()
        (share.disk / f"block{index}/000000").write_bytes(b"\1")
        (share.disk / f"block{index}/header").write_text("DTYPE: <u1\nNMEMB: 1\nNFILE: 1\n0: 1 : 1 : 1\n")
        with (share.disk / f"block{index}" / name).open("ab") as file:
            file.truncate(40 * MIB)
    with ThreadPoolExecutor(8) as pool:
        names = list(pool.map(lambda index: os.listdir(watched.path / f"block{index}"), range(8)))
    assert all("000000" in each for each in names)
