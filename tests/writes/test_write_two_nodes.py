"""Two mounts of one source, each behind its own client of the share, act as two nodes."""

import errno
import fcntl
import os
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from writing import each_mode_and_bare, files_in

from helpers import errno_of, overwrite, read_or_none, wait_until_reads
from rig import KIB, Share, wait_for

through_and_bare = pytest.mark.parametrize("mode", ["bare", "through"])


@pytest.fixture
def clients(scratch):
    with (
        Share(scratch / "one", server_locks=True) as one,
        Share(scratch / "two", disk=one.disk, server_locks=True) as two,
    ):
        for client in one, two:
            client.set(latency_ms=0.2, cache_seconds=0)
        yield one, two


@pytest.fixture
def nodes(clients, start_node, mode):
    return [start_node(mode, "--ttl", "0.3", share=client) for client in clients]


def race(nodes, rounds, action):
    """Returns, for each round, what `action` gave on each node."""
    barrier = threading.Barrier(len(nodes), timeout=60)

    def run(node):
        try:
            return [(barrier.wait(), action(node, index))[1] for index in range(rounds)]
        except OSError:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(nodes)) as pool:
        runs = [pool.submit(run, node) for node in nodes]
    assert [repr(run.exception()) for run in runs if run.exception()] == []
    return list(zip(*(run.result() for run in runs), strict=True))


def record_lock(file, operation):
    """A lock of the open file, since both nodes' users are this one process."""
    kind = fcntl.F_UNLCK if operation & fcntl.LOCK_UN else fcntl.F_WRLCK
    command = fcntl.F_OFD_SETLK if operation & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW
    fcntl.fcntl(file, command, struct.pack("hhqqi", kind, os.SEEK_SET, 0, 0, 0))


each_lock = pytest.mark.parametrize("lock", [fcntl.flock, record_lock], ids=["flock", "fcntl"])


@through_and_bare
@each_lock
def test_locks_exclude_each_other(nodes, lock):
    with (nodes[0].path / "lock").open("wb") as first, (nodes[1].path / "lock").open("wb") as second:
        lock(first, fcntl.LOCK_EX)
        assert errno_of(lambda: lock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)) == errno.EAGAIN
        first.close()
        lock(second, fcntl.LOCK_EX)


@pytest.mark.concurrent
@through_and_bare
@each_lock
def test_a_lock_refreshes_its_file_and_an_unlock_sends_it(nodes, lock):
    """As torch.distributed.FileStore needs, with descriptors that stay open."""
    with (
        (nodes[0].path / "store").open("w+b", buffering=0) as first,
        (nodes[1].path / "store").open("r+b", buffering=0) as second,
    ):

        def count(node, index):
            file = first if node is nodes[0] else second
            lock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            last = os.pread(file.fileno(), 1, size - 1)[0] if size else 0
            file.write(bytes([last + 1]))
            lock(file, fcntl.LOCK_UN)

        race(nodes, 25, count)
    assert (nodes[0].disk / "store").read_bytes() == bytes(range(1, 51))


@pytest.mark.concurrent
@through_and_bare
def test_exclusive_creation_has_one_winner(nodes):
    def create(node, index):
        try:
            (node.path / f"{index}.lock").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    assert [sum(winners) for winners in race(nodes, 40, create)] == [1] * 40


@through_and_bare
def test_a_name_that_the_other_removed_can_be_made_again(nodes):
    for _ in range(3):
        for maker, remover in nodes, reversed(nodes):
            (maker.path / "lock").touch(exist_ok=False)
            (remover.path / "lock").unlink()
            (maker.path / "directory").mkdir()
            (remover.path / "directory").rmdir()
    assert os.listdir(nodes[0].disk) == []


@through_and_bare
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "train.log"])
def test_what_one_closes_the_other_reads_at_its_next_open(nodes, name):
    for writer, reader in [nodes, nodes[::-1]] * 2:
        content = os.urandom(100 * KIB)
        (writer.path / name).write_bytes(content)
        assert (reader.path / name).read_bytes() == content
        with (reader.path / name).open("ab") as file:
            file.write(b"appended")
        assert (writer.path / name).read_bytes() == content + b"appended"
        (writer.path / "draft").write_bytes(content[::-1])
        (writer.path / "draft").rename(writer.path / name)
        assert (reader.path / name).read_bytes() == content[::-1]


@through_and_bare
def test_appends_of_both_are_kept(nodes):
    with (
        (nodes[0].path / "shared.log").open("ab", buffering=0) as first,
        (nodes[1].path / "shared.log").open("ab", buffering=0) as second,
    ):
        for _ in range(5):
            first.write(b"one\n")
            second.write(b"two\n")
    for root in nodes[0].disk, nodes[0].path, nodes[1].path:
        assert (root / "shared.log").read_bytes() == b"one\ntwo\n" * 5


@each_mode_and_bare
def test_a_dataset_file_shows_within_the_ttl(nodes):
    writer, reader = nodes
    (writer.path / "train").mkdir()
    for content in b"first", b"second":
        (writer.path / "train/0.jpg").write_bytes(content)
        wait_until_reads(reader.path / "train/0.jpg", content)
    overwrite(writer.path / "train/0.jpg", b"S")
    wait_until_reads(reader.path / "train/0.jpg", b"Second")
    (writer.path / "train/0.jpg").unlink()
    wait_for(lambda: read_or_none(reader.path / "train/0.jpg") is None, "the file to go")


@pytest.mark.concurrent
@each_mode_and_bare
def test_racing_makedirs_succeeds_on_both(nodes):
    def save(node, step):
        os.makedirs(node.path / f"run/step-{step}/shards", exist_ok=True)
        (node.path / f"run/step-{step}/shards/{nodes.index(node)}").write_bytes(b"shard")

    race(nodes, 20, save)
    for node in nodes:
        node.sync()
    expected = {f"run/step-{step}/shards/{rank}": b"shard" for step in range(20) for rank in range(2)}
    assert files_in(nodes[0].disk) == expected
