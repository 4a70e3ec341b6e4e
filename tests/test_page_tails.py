"""Older kernels leave the rest of a pushed last page uninitialised, where mmap shows it."""

import ctypes
import mmap
import os
import platform

from helpers import await_cached
from rig import MIB, make_file, wait_for


def resident_pages(path):
    pages = (ctypes.c_ubyte * -(-path.stat().st_size // mmap.PAGESIZE))()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping:
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), pages) == 0
    return [bool(page & 1) for page in pages]


def test_an_old_kernel_is_pushed_whole_pages_alone(share, mount):
    size = 24 * MIB + 3 * mmap.PAGESIZE + 100
    content = make_file(share.disk / "model.safetensors", size).read_bytes()
    daemon = mount(share.path, "--read-only", prefix=["setarch", platform.machine(), "--uname-2.6"])
    path = daemon.path / "model.safetensors"
    with path.open("rb") as file:
        os.pread(file.fileno(), 2 * MIB, 4 * MIB)
        wait_for(lambda: resident_pages(path)[-2], "the last whole page to be pushed")
        await_cached(path)
        assert not resident_pages(path)[-1]
        assert file.read() == content
