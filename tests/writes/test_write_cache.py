"""What a node wrote stays in its cache, and is never served once the share has something else."""

import contextlib
import errno
import os
import random
import stat
import time
from pathlib import Path

import pytest
from writing import SEEDS, each_mode

from helpers import await_cached, disk_usage, drop_pages, errno_of, overwrite, running, start_python
from rig import KIB, MIB, make_file, replace_file, wait_for


def save(path, size):
    content = os.urandom(size)
    with path.with_suffix(".tmp").open("wb") as file:
        file.write(content)
        os.fsync(file.fileno())
    path.with_suffix(".tmp").rename(path)
    return content


def read_uncached(path):
    drop_pages(path)
    return path.read_bytes()


@pytest.mark.parametrize(("mode", "size"), [("back", 10 * KIB), ("back", 9 * MIB + 1)])
def test_resuming_costs_no_traffic(node, size):
    (node.path / "step").mkdir()
    content = save(node.path / "step/model.pt", size)
    await_release(node)
    os.link(node.path / "step/model.pt", node.path / "best.pt")
    (node.path / "best.pt").chmod(0o444)
    node.sync()
    assert read_uncached(node.path / "step/model.pt") == read_uncached(node.path / "best.pt") == content

    assert node.daemon.stop() == 0
    node.start()
    assert (node.path / "step/model.pt").read_bytes() == content
    assert node.share.counters().bytes_read == 0
    assert node.share.counters().bytes_written == size


def cached_file(node, name, size):
    make_file(node.disk / name, size)
    return node.path / name, bytearray(read_until_free(node, node.path / name))


def read_until_free(node, path):
    """A file that has only just changed is not cached. Leaves the share's counters at zero."""

    def costs_nothing():
        node.share.reset()
        read_uncached(path)
        return node.share.counters().bytes_read == 0

    wait_for(costs_nothing, f"{path.name} to be cached")
    await_cached(path)
    return path.read_bytes()


def await_release(node):
    """The kernel tells of a last close after the fact, and until then the file is read from the share."""
    node.sync()

    def is_writing(link):
        with contextlib.suppress(FileNotFoundError):
            return link.lstat().st_mode & stat.S_IWUSR and link.readlink().is_relative_to(node.share.path)

    wait_for(lambda: not any(map(is_writing, Path(f"/proc/{node.pid}/fd").iterdir())), "the last close")


@each_mode
def test_an_edit_sends_little(node):
    path, content = cached_file(node, "table.npy", 8 * MIB)
    overwrite(path, b"row", 5 * MIB + 1)
    content[5 * MIB + 1 : 5 * MIB + 4] = b"row"
    await_release(node)
    assert read_uncached(path) == content

    assert node.daemon.stop() == 0
    node.start()
    assert path.read_bytes() == content
    assert node.share.counters().bytes_written <= 128 * KIB


@each_mode
def test_appends_read_back(node):
    path, content = node.path / "samples.bin", b""
    for size in (100, 3 * MIB + 7, 64 * KIB, 1):
        piece = os.urandom(size)
        with path.open("ab") as file:
            file.write(piece)
        content += piece
        await_release(node)
        assert read_uncached(path) == content


@each_mode
def test_an_append_after_growth_is_cached_in_its_place(node):
    path = node.path / "samples.bin"
    with path.open("ab", 0) as appender, path.open("r+b", 0) as editor:
        appender.truncate(4 * KIB)
        appender.write(os.urandom(3 * MIB))
        os.pwrite(editor.fileno(), b"trailer", 3 * MIB + 4 * KIB)
    await_release(node)
    assert read_uncached(path) == (node.disk / "samples.bin").read_bytes()


def test_writes_that_the_share_may_have_lost_are_not_kept(start_node):
    node = start_node("through")
    path = node.path / "table.npy"
    with path.open("wb", 0) as file:
        file.write(os.urandom(MIB))
        node.share.fail_call(1, errno.EDQUOT, calls="sync")
        assert errno_of(lambda: os.fsync(file.fileno())) == errno.EDQUOT
    await_release(node)
    assert read_uncached(path) == (node.disk / "table.npy").read_bytes()
    assert node.share.counters().bytes_read >= MIB


def test_a_reader_does_not_wait_for_a_writer_that_keeps_closing(start_node):
    path = start_node("through").path / "out.txt"
    closer = "import os, sys\nfd = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)\nos.write(fd, b'line')\n"
    closer += "print(flush=True)\nwhile True: os.close(os.dup(fd))"
    with running(start_python(closer, path)) as writer:
        writer.stdout.readline()
        assert path.read_bytes() == b"line"


def test_a_file_with_unflushed_edits_is_read_from_the_cache(back):
    path, content = cached_file(back, "table.npy", 3 * MIB)
    back.hold_flusher()
    overwrite(path, b"row", MIB - 1)
    content[MIB - 1 : MIB + 2] = b"row"
    assert read_uncached(path) == content
    assert back.share.counters().bytes_read == 0
    back.release_flusher()


@pytest.mark.parametrize("seed", range(SEEDS))
@each_mode
def test_the_cache_follows_random_edits(node, seed):
    draw = random.Random(seed)
    path, _ = cached_file(node, "table.bin", 3 * MIB + 5)

    def near_an_edge():
        return max(
            draw.randrange(5) * MIB + draw.randrange(3) * 64 * KIB + draw.choice([-900, -1, 0, 0, 1]), 0
        )

    for _ in range(40):
        with path.open("r+b", buffering=0) as file:
            for _ in range(draw.randint(1, 5)):
                piece = draw.randbytes(draw.choice([1, 900, 64 * KIB, 70 * KIB, MIB, MIB + 1]))
                action = draw.choice(["write", "write", "go on", "append", "truncate"])
                if action == "truncate":
                    file.truncate(near_an_edge())
                    continue
                if action != "go on":
                    file.seek(*((0, os.SEEK_END) if action == "append" else (near_an_edge(),)))
                file.write(piece)
        await_release(node)
        assert read_uncached(path) == (node.disk / "table.bin").read_bytes()


@each_mode
def test_a_crash_brings_back_no_bytes_from_before_an_edit(node):
    path, content = cached_file(node, "table.npy", 3 * MIB)
    assert node.daemon.stop() == 0
    catalog = next(node.daemon.cache.rglob("catalog.sqlite"))
    stale = {file: file.read_bytes() for file in [catalog, *node.daemon.cache.rglob("*.segment")]}
    node.start()
    overwrite(path, b"row", MIB)
    content[MIB : MIB + 3] = b"row"
    assert node.daemon.stop() == 0
    for file, old in stale.items():
        file.write_bytes(old)
    node.start()
    assert path.read_bytes() == content


@pytest.mark.parametrize("latency_ms", [0, 2])
@pytest.mark.parametrize("flags", [os.O_RDWR, os.O_WRONLY | os.O_APPEND], ids=["edit", "append"])
@pytest.mark.parametrize("writes_before", [0, 1, 2, 30])
def test_another_nodes_edit_among_ours_shows(start_node, latency_ms, flags, writes_before):
    node = start_node("through")
    path, _ = cached_file(node, "table.npy", 2 * MIB)
    node.share.set(latency_ms=latency_ms)
    fd = os.open(path, flags)
    for count in range(max(writes_before, 2) + 1):
        if count == writes_before:
            overwrite(node.disk / "table.npy", b"theirs", MIB)
            os.utime(node.disk / "table.npy", (1, 1))
        os.write(fd, b"ours")
    os.close(fd)
    await_release(node)
    assert path.read_bytes() == (node.disk / "table.npy").read_bytes()


def edit_without_trace(path, offset):
    """As another node's write does that comes at the very moment of ours."""
    before = path.stat()
    overwrite(path, b"theirs", offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("flags", [os.O_RDWR, os.O_WRONLY | os.O_APPEND], ids=["edit", "append"])
def test_an_edit_trusts_no_older_bytes(start_node, flags):
    node = start_node("through")
    path, _ = cached_file(node, "table.npy", 2 * MIB)
    with open(os.open(path, flags), "wb", buffering=0) as file:
        file.write(b"ours")
        edit_without_trace(node.disk / "table.npy", MIB)
    await_release(node)
    assert path.read_bytes() == (node.disk / "table.npy").read_bytes()


def test_an_edit_that_lands_later_trusts_no_older_bytes(back):
    path, _ = cached_file(back, "table.npy", 2 * MIB)
    back.share.set(hang="write")
    overwrite(path, b"ours")
    wait_for(lambda: back.share.counters().held_calls, "the edit to be on its way")
    overwrite(back.disk / "table.npy", b"theirs", MIB)
    back.release_flusher()
    assert path.read_bytes() == (back.disk / "table.npy").read_bytes()


@pytest.mark.parametrize("size", [KIB, 2 * MIB])
@pytest.mark.parametrize("gap", [lambda file: None, os.fsync], ids=["at once", "sync"])
@pytest.mark.parametrize("goes_on", [0, 2 * MIB], ids=["closes", "goes on"])
def test_another_nodes_write_to_a_new_file_shows(start_node, size, gap, goes_on):
    node = start_node("through")
    with (node.path / "table.npy").open("w+b", buffering=0) as file:
        file.write(os.urandom(size))
        gap(file)
        edit_without_trace(node.disk / "table.npy", size - 100)
        file.write(os.urandom(goes_on))
    await_release(node)
    assert (node.path / "table.npy").read_bytes() == (node.disk / "table.npy").read_bytes()


@pytest.mark.parametrize("size", [10 * KIB, 2 * MIB])
@each_mode
def test_a_rewrite_in_the_same_whole_second_shows(node, size):
    node.share.set(whole_seconds=True)
    time.sleep(1 - time.time() % 1)
    (node.path / "model.pt").write_bytes(os.urandom(size))
    await_release(node)
    overwrite(node.disk / "model.pt", b"theirs")
    assert read_uncached(node.path / "model.pt") == (node.disk / "model.pt").read_bytes()


def test_a_writer_that_pauses_often_makes_no_calls_but_its_writes(start_node):
    """On NFS each question about the file would also send what the client has gathered."""
    node = start_node("through")
    with (node.path / "model.pt").open("wb", buffering=0) as file:
        node.share.reset()
        for _ in range(20):
            file.write(bytes(8 * KIB))
            time.sleep(0.025)
        assert node.share.calls()["query"] <= 1


@each_mode
def test_another_nodes_change_to_our_file_shows(node):
    path = node.path / "model.pt"
    content = save(path, 300 * KIB)
    node.sync()
    overwrite(node.disk / "model.pt", b"theirs", 100 * KIB)
    os.utime(node.disk / "model.pt", (1, 1))
    assert path.read_bytes() == content[: 100 * KIB] + b"theirs" + content[100 * KIB + 6 :]
    save(path, 300 * KIB)
    node.sync()
    replace_file(node.disk / "model.pt", content)
    assert path.read_bytes() == content


@each_mode
def test_our_edit_does_not_hide_an_earlier_one_of_another_node(node):
    """A dataset file is not rechecked at an open, but for one that is for writing."""
    content = make_file(node.disk / "train/shard.tar", 300 * KIB).read_bytes()
    path = node.path / "train/shard.tar"
    assert path.read_bytes() == content
    overwrite(node.disk / "train/shard.tar", b"theirs", 200 * KIB)
    overwrite(path, b"ours")
    node.sync()
    expected = b"ours" + content[4 : 200 * KIB] + b"theirs" + content[200 * KIB + 6 :]
    assert path.read_bytes() == (node.disk / "train/shard.tar").read_bytes() == expected


@pytest.mark.parametrize("mode", ["back"])
def test_damage_to_the_cached_copy_costs_only_time(node):
    content = save(node.path / "model.pt", 9 * MIB)
    node.sync()
    assert node.daemon.stop() == 0
    sizes = {path: path.stat().st_size for path in node.daemon.cache.rglob("*.segment")}
    assert sum(sizes.values()) >= len(content)
    for path, size in sizes.items():
        overwrite(path, b"damage", size // 2)
    node.start()
    node.share.reset()
    assert (node.path / "model.pt").read_bytes() == content
    assert node.share.counters().bytes_read > 0


@each_mode
def test_written_data_counts_toward_the_cache_size(start_node, mode):
    node = start_node(mode, "--cache-size", "24M")
    contents = {f"{step}.pt": save(node.path / f"{step}.pt", 7 * MIB) for step in range(7)}
    node.sync()
    assert disk_usage(node.daemon.cache) <= 24 * MIB
    for name, content in contents.items():
        assert read_uncached(node.path / name) == (node.disk / name).read_bytes() == content
