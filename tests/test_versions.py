"""A read gives one version's bytes, or an error."""

import errno
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import both_modes, drop_pages, overwrite, read_or_none, wait_until_reads
from rig import KIB, MIB, make_file, make_text, replace_file, wait_for
from stalls import unless_stalled

QUIET = ("--ttl", "1h", "--no-prefetch")
stable_modes = pytest.mark.parametrize(
    "mode", [("--stable", "."), ("--read-only",)], ids=["stable", "read-only"]
)


def read_head(file):
    """Leaves no read-ahead under way, which would race with a write as it does on any filesystem."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    head = file.read(MIB)
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_NORMAL)
    return head


def read_rest(file):
    """What is read before the end or ESTALE, and whether that came."""
    pieces = []
    try:
        while piece := file.read(50_000):
            pieces.append(piece)
    except OSError as error:
        assert error.errno == errno.ESTALE
        return b"".join(pieces), True
    return b"".join(pieces), False


@stable_modes
@pytest.mark.parametrize("new_size", [4 * MIB, 3 * MIB, 5 * MIB])
@pytest.mark.parametrize("keeps_mtime", [False, True])
def test_edit_under_a_reader_mixes_no_cached_versions(share, mount, mode, new_size, keeps_mtime):
    real = make_file(share.disk / "shard.tar", 4 * MIB)
    old, before = real.read_bytes(), real.stat()
    path = mount(share.path, *mode, *QUIET).path / "shard.tar"
    with path.open("rb", buffering=0) as file:
        head = read_head(file)
        real.write_bytes(random.Random(1).randbytes(new_size))
        if keeps_mtime:
            os.utime(real, ns=(before.st_atime_ns, before.st_mtime_ns))
        rest, failed = read_rest(file)
    # A check that comes first, as after a second's pause, lets the reader go on with the new version.
    assert old.startswith(head + rest) if failed else rest == real.read_bytes()[MIB:]
    assert path.read_bytes() == real.read_bytes()


@pytest.mark.parametrize("new_size", [4 * MIB, 3 * MIB, 5 * MIB])
@pytest.mark.parametrize("keeps_mtime", [False, True])
def test_edit_under_a_reader_gives_the_new_bytes_by_default(share, mount, new_size, keeps_mtime):
    real = make_file(share.disk / "shard.tar", 4 * MIB)
    before = real.stat()
    with (mount(share.path, *QUIET).path / "shard.tar").open("rb", buffering=0) as file:
        read_head(file)
        real.write_bytes(random.Random(1).randbytes(new_size))
        if keeps_mtime:
            os.utime(real, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert read_rest(file) == (real.read_bytes()[MIB:], False)
        assert os.pread(file.fileno(), MIB, 0) == real.read_bytes()[:MIB]


@both_modes
@pytest.mark.parametrize("replacements", [1, 2], ids=["once", "twice, reusing the inode number"])
def test_replaced_open_file_gives_old_bytes_or_estale(share, mount, mode, replacements):
    real = make_file(share.disk / "shard.tar", 4 * MIB)
    old = real.read_bytes()
    path = mount(share.path, *mode, "--ttl", "200ms", "--no-prefetch").path / "shard.tar"
    with path.open("rb", buffering=0) as file:
        head = file.read(MIB)
        for seed in range(replacements):
            replace_file(real, random.Random(seed).randbytes(4 * MIB))
        wait_until_reads(path, real.read_bytes())
        rest, failed = read_rest(file)
    assert old.startswith(head + rest) if failed else head + rest == old


@both_modes
@pytest.mark.parametrize(
    "change", [lambda path: path.chmod(0o640), lambda path: os.link(path, f"{path}.bak")]
)
def test_chmod_or_link_does_not_disturb_a_reader(share, mount, mode, change):
    real = make_file(share.disk / "shard.tar", 4 * MIB)
    with (mount(share.path, *mode, *QUIET).path / "shard.tar").open("rb", buffering=0) as file:
        head = file.read(MIB)
        change(real)
        assert head + file.read() == real.read_bytes()


@both_modes
@pytest.mark.parametrize("new_size", [100 * KIB, 10, 70 * KIB, 900 * KIB])
@pytest.mark.parametrize("was_read", [False, True])
def test_sample_edited_before_a_read_is_read_anew(share, mount, stoker, mode, new_size, was_read):
    real = make_file(share.disk / "train/0001.jpg", 100 * KIB)
    daemon = mount(share.path, *mode, *QUIET)
    path = daemon.path / "train/0001.jpg"
    assert os.listdir(path.parent) == [path.name]
    if was_read:
        path.read_bytes()
        stoker("evict", path, check=True)
    real.write_bytes(random.Random(1).randbytes(new_size))
    if was_read and new_size < 100 * KIB:  # the one case in which the first try may be refused
        assert read_or_none(path) in (None, real.read_bytes())
    assert path.read_bytes() == real.read_bytes()


def test_replaced_cold_sample_opens_as_the_new_file(share, mount):
    real = make_file(share.disk / "train/0001.jpg", 1000)
    path = mount(share.path, *QUIET).path / "train/0001.jpg"
    assert path.stat().st_size == 1000
    replace_file(real, b"new")
    assert path.read_bytes() == b"new"


@both_modes
def test_file_that_grows_all_the_time_can_be_read(share, mount, mode):
    real = make_text(share.disk / "output.txt", 600 * KIB)
    path = mount(share.path, *mode).path / "output.txt"
    stop = threading.Event()

    def append():
        with real.open("ab", buffering=0) as file:
            while not stop.wait(0.001):
                file.write(b"%f\n" % time.time())

    with ThreadPoolExecutor() as pool:
        pool.submit(append)
        try:
            reads = []
            for _ in range(3):
                with path.open("rb") as file:
                    reads.append(file.read(600 * KIB + 100))
        finally:
            stop.set()
    for read in reads:
        assert len(read) >= 600 * KIB
        assert real.read_bytes().startswith(read)


def test_binary_file_that_is_edited_and_grows_is_no_append(share, mount):
    real = make_file(share.disk / "table.h5", 4 * MIB)
    path = mount(share.path, "--read-only", *QUIET).path / real.name
    with path.open("rb", buffering=0) as file:
        read_head(file)
        for offset in 0, 3 * MIB, 4 * MIB:
            overwrite(real, b"edited", offset)
        with unless_stalled():
            assert read_rest(file)[1]


@both_modes
def test_edit_while_a_fetch_hangs_is_noticed(share, mount, mode):
    real = make_file(share.disk / "shard.tar", 4 * MIB)
    with (mount(share.path, *mode, *QUIET).path / real.name).open("rb") as file, ThreadPoolExecutor() as pool:
        os.pread(file.fileno(), 10, 2 * MIB)
        share.set(hang="reads")
        read = pool.submit(os.pread, file.fileno(), 10, 3 * MIB)
        wait_for(lambda: share.counters().held_calls, "the fetch to hang")
        time.sleep(0.3)  # until the check that was made beside it has run out
        overwrite(real, bytes(4 * MIB))
        share.heal()
        assert read.exception().errno == errno.ESTALE if mode else read.result() == bytes(10)


@pytest.mark.concurrent
def test_push_never_outlives_its_version(share, mount, stoker):
    real = make_file(share.disk / "model.safetensors", 24 * MIB)
    path = mount(share.path, "--read-only", "--ttl", "1h").path / real.name
    for seed in range(5):
        with path.open("rb", buffering=0) as file:
            os.pread(file.fileno(), 10, 8 * MIB)
        time.sleep(0.01 * seed)
        overwrite(real, random.Random(seed).randbytes(24 * MIB))
        stoker("refresh", path, check=True)
        assert path.read_bytes() == real.read_bytes()
        stoker("evict", path, check=True)


def read_range(file, offset, length):
    """A read that meets an error stops short, and leaves the error for the next."""
    data = b""
    while len(data) < length and (piece := os.pread(file.fileno(), length - len(data), offset + len(data))):
        data += piece
    return data


def content_of(name, version, size):
    return version.to_bytes(4, "little") + random.Random(f"{name}/{version}").randbytes(size)


@pytest.mark.concurrent
@pytest.mark.parametrize(
    ("seed", "flags"),
    [
        (1, ("--cache-size", "2M", "--memory", "1M", "--read-only")),
        (2, ("--cache-size", "1M", "--memory", "0", "--max-open-files", "2")),
        (3, ("--cache-size", "0", "--memory", "2M", "--read-only", "--fetchers", "2")),
    ],
)
def test_random_reads_of_a_random_tree_while_files_are_replaced(share, mount, seed, flags):
    share.set(latency_ms=0.1, cache_seconds=0)
    generator = random.Random(seed)
    kinds = ["jpg", "jpg", "jpg", "bin", "safetensors", "json", "npy", "log", "xyz"]
    sizes = {}
    for index in range(80):
        folder = "/".join(generator.choices(["train", "a", "b"], k=generator.randint(1, 3)))
        sizes[f"{folder}/{index:04}.{generator.choice(kinds)}"] = int(2 ** generator.uniform(0, 21.5))
    versions = dict.fromkeys(sizes, 0)
    for name, size in sizes.items():
        (share.disk / name).parent.mkdir(parents=True, exist_ok=True)
        (share.disk / name).write_bytes(content_of(name, 0, size))
    root = mount(share.path, "--ttl", "200ms", *flags).path
    deadline = time.monotonic() + 3

    def replace():
        while time.monotonic() < deadline:
            name = generator.choice(list(sizes))
            versions[name] += 1
            replace_file(share.disk / name, content_of(name, versions[name], sizes[name]))
            time.sleep(0.01)

    def read(reader):
        choices, checked = random.Random(seed * 100 + reader), 0
        while time.monotonic() < deadline or checked < 10:
            name = choices.choice(list(sizes))
            try:
                with (root / name).open("rb", buffering=0) as file:
                    expected = content_of(name, int.from_bytes(file.read(4), "little"), sizes[name])
                    for _ in range(4):
                        offset, length = choices.randrange(len(expected)), int(2 ** choices.uniform(0, 20))
                        assert read_range(file, offset, length) == expected[offset : offset + length]
                    assert file.read() == expected[4:]
                drop_pages(root / name)
                checked += 1
            except OSError as error:
                assert error.errno == errno.ESTALE and versions[name], (name, error)

    with ThreadPoolExecutor(5) as pool:
        for job in [pool.submit(replace), *(pool.submit(read, reader) for reader in range(4))]:
            job.result()
    time.sleep(0.2)
    for name in sizes:
        assert read_or_none(root / name) == (share.disk / name).read_bytes(), name
