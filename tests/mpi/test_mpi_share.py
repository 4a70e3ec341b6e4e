"""stoker-mpi share, with several mounts of one share as the nodes."""

import errno
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from mpi_helpers import PATIENCE, complaint_of, report_of, total

from helpers import as_user, cache_files, errno_of, overwrite
from rig import KIB, MIB, make_file, make_samples, run_stoker, wait_for
from rig.mpi import joined, stoker_mpi


def leave(job):
    job.process.send_signal(signal.SIGUSR1)
    return report_of(job)


def samples(share, count, mean_size=40 * KIB):
    return {name: (share.disk / name).read_bytes() for name in make_samples(share.disk, count, mean_size)}


def size_of(files):
    return sum(map(len, files.values()))


def read_parts(cluster, parts, files):
    """Each node reads its own list of names, all at once."""

    def read(node, names):
        for name in names:
            assert (node.path / name).read_bytes() == files[name], name

    with ThreadPoolExecutor(len(cluster)) as pool:
        list(pool.map(read, cluster, parts))


def read_all(cluster, files):
    read_parts(cluster, [files] * len(cluster), files)


def run_epoch(cluster, files, epoch):
    """As DistributedSampler deals."""
    order = random.Random(epoch).sample(sorted(files), len(files))
    read_parts(cluster, [order[rank :: len(cluster)] for rank in range(len(cluster))], files)


@pytest.mark.concurrent
@pytest.mark.parametrize("flags", [("--read-only",), ()], ids=["stable", "strict"])
@pytest.mark.usefixtures("patient_peers")
def test_all_nodes_read_everything_and_the_share_is_read_once(nodes, share, stoker, flags):
    files = samples(share, 30)
    for name, size in ("model.safetensors", 21 * MIB + 5), ("records.tar", 9 * MIB), ("odd \udcff", 1):
        files[name] = make_file(share.disk / name, size).read_bytes()
    cluster = nodes(3, *flags)
    with joined(cluster) as job:
        read_all(cluster, files)
        assert size_of(files) <= total(cluster) <= 1.05 * size_of(files)
        assert total(cluster, "peer_read_bytes") >= 1.9 * size_of(files)
        assert "2 joined" in stoker("status", cluster[0].path).stdout
        assert "is joined to other nodes already" in complaint_of(stoker_mpi("share", [cluster[1].path]))
        assert leave(job)["ranks"] == 3
    # What a rank that pauses has not taken in time is sent again.
    assert total(cluster, "peer_served_bytes") >= total(cluster, "peer_read_bytes")
    assert total(cluster, "peers") == 0
    assert not any("has gone" in node.stderr for node in cluster)


@pytest.mark.concurrent
@pytest.mark.usefixtures("patient_peers")
def test_uneven_disks_add_up_and_are_found_again_in_another_order(mount, share, scratch):
    files = samples(share, 400, 64 * KIB)
    size = size_of(files)

    def start():
        sizes = (size * 9 // 10, size * 6 // 10, size * 4 // 10)
        return [
            mount(share.path, "--read-only", "--cache-size", room, cache=scratch / f"{room}")
            for room in sizes
        ]

    cluster = start()
    with joined(cluster) as job:
        run_epoch(cluster, files, 0)
        first = total(cluster)
        assert size <= first <= 1.1 * size
        for epoch in 1, 2, 3:
            run_epoch(cluster, files, epoch)
        assert total(cluster) - first <= 0.02 * size
        leave(job)
    assert cluster[0].status()["source_read_bytes"] > cluster[2].status()["source_read_bytes"]

    for node in cluster:
        node.stop()
    cluster = start()[::-1]
    with joined(cluster):
        run_epoch(cluster, files, 4)
        assert total(cluster) <= 0.02 * size


@pytest.mark.usefixtures("patient_peers")
def test_a_node_without_a_disk_takes_part_and_warm_uses_the_join(mount, share):
    files = samples(share, 40)
    cluster = [mount(share.path, "--read-only"), mount(share.path, "--read-only", "--cache-size", 0)]
    with joined(cluster):
        report = report_of(stoker_mpi("warm", [node.path for node in cluster], "--json"))
        assert (report["source_read_bytes"], report["cached_bytes"]) == (size_of(files), 2 * size_of(files))
        assert total(cluster, "peers") == 2
        read_all(cluster, files)
    assert total(cluster) == size_of(files)


@pytest.mark.usefixtures("patient_peers")
def test_a_view_is_read_from_the_share_once(nodes, share, scratch):
    header = b'{"w":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (12 * MIB, 12 * MIB)
    weights = random.randbytes(12 * MIB)
    (scratch / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + weights)
    run_stoker("import", scratch / "in.safetensors", share.disk / "ckpt", check=True)
    cluster = nodes(3, "--read-only")
    with joined(cluster):
        for node in cluster:
            assert (node.path / "ckpt/w.npy").read_bytes().endswith(weights)
        assert total(cluster) <= 1.05 * len(weights)


@pytest.mark.concurrent
@pytest.mark.parametrize("victim", ["rank", "daemon"])
@pytest.mark.usefixtures("steady_peers")
def test_a_stopped_node_is_waited_for_once_and_its_part_is_read_once(nodes, share, victim):
    files = samples(share, 60)
    cluster = nodes(3, "--read-only", "--no-prefetch")
    with joined(cluster) as job:
        pid = job.ranks()[2] if victim == "rank" else cluster[2].status()["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            read_all(cluster[:2], files)
            assert total(cluster[:2]) <= 1.05 * size_of(files)
            assert [node.stderr.count("rank 2 is silent") for node in cluster[:2]] == [1, 1]
            assert total(cluster[:2], "peers") == 2
            if victim == "rank":
                read_all(cluster[2:], files)
        finally:
            os.kill(pid, signal.SIGCONT)
        wait_for(lambda: total(cluster, "peers") == 6, "the node to be trusted again")
        leave(job)


@pytest.mark.concurrent
def test_killing_the_ranks_fails_no_read_and_others_can_join(nodes, share):
    files = samples(share, 40)
    cluster = nodes(2, "--read-only")
    with joined(cluster) as job, ThreadPoolExecutor(1) as pool:
        share.set(hang="reads")
        reading = pool.submit(read_parts, cluster, [sorted(files), sorted(files)], files)
        wait_for(lambda: share.counters().held_calls, "a read")
        for pid in job.ranks().values():
            os.kill(pid, signal.SIGKILL)
        share.heal()
        reading.result()
    wait_for(lambda: all("has gone" in node.stderr for node in cluster), "the loss to be noticed")
    with joined(cluster) as job:
        leave(job)


@pytest.mark.concurrent
@pytest.mark.usefixtures("patient_peers")
def test_a_restarted_daemon_is_still_joined(nodes, share):
    files = {"big.tar": make_file(share.disk / "big.tar", 64 * MIB).read_bytes()}
    later = samples(share, 40)
    cluster = nodes(2, "--read-only")
    with joined(cluster) as job, ThreadPoolExecutor(1) as pool:
        share.set(hang="reads")
        reading = pool.submit(read_all, cluster[:1], files)
        wait_for(lambda: share.counters().held_calls, "a read")
        os.kill(cluster[1].status()["pid"], signal.SIGKILL)
        share.heal()
        reading.result()
        wait_for(lambda: total(cluster, "peers") == 2, "both to be joined")
        read_all(cluster, later)
        assert sum(map(share.paths_read().get, later)) == size_of(later)
        assert cluster[1].status()["restarts"] == 1
        leave(job)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("steady_peers")
def test_an_owner_may_take_as_long_as_the_share(nodes, share):
    files = {"one.bin": make_file(share.disk / "one.bin", 100 * KIB).read_bytes()}
    cluster = nodes(3, "--read-only", "--no-prefetch")
    with joined(cluster), ThreadPoolExecutor(1) as pool:
        share.set(hang="reads")
        reading = pool.submit(read_all, cluster, files)
        with pytest.raises(TimeoutError):
            reading.result(timeout=2 * PATIENCE)
        share.heal()
        reading.result()
        assert total(cluster, "peers") == 6
        assert total(cluster) <= 108 * KIB  # the two who wait each time a block


@pytest.mark.usefixtures("patient_peers")
def test_a_damaged_or_outdated_chunk_is_never_served(nodes, share):
    share.set(cache_seconds=0)
    files = samples(share, 30)
    cluster = nodes(2, "--no-prefetch", "--memory", "8M")
    read_all(cluster[:1], files)
    run_stoker("reload", cluster[0].path, check=True)  # which leaves the bytes on the disk alone
    for segment in cache_files(cluster[0], "*.segment"):
        for offset in range(0, segment.stat().st_size, 64 * KIB):
            overwrite(segment, b"damage", offset)
    for name in sorted(files)[::3]:
        files[name] = os.urandom(len(files[name]))
        before = (share.disk / name).stat()
        overwrite(share.disk / name, files[name])
        os.utime(share.disk / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with joined(cluster):
        read_all(cluster[1:], files)
        assert cluster[0].status()["damaged_bytes"] > 0
        assert cluster[1].status()["peer_read_bytes"] > 0


@pytest.mark.usefixtures("patient_peers")
def test_peers_give_no_rights(nodes, share):
    files = samples(share, 20)
    for name in files:
        (share.disk / name).chmod(0o600)
    cluster = nodes(2, "--read-only")
    read_all(cluster[:1], files)
    share.set(root_squash=True)
    with joined(cluster):
        assert {errno_of((cluster[1].path / name).read_bytes) for name in files} == {errno.EACCES}
        assert cluster[1].status()["peer_read_bytes"] == 0


@pytest.mark.usefixtures("patient_peers")
def test_an_owner_reads_in_the_name_of_the_reader(nodes, share):
    files = samples(share, 20)
    for name in files:
        os.chown(share.disk / name, 4321, 4321)
        (share.disk / name).chmod(0o600)
    share.set(root_squash=True)
    cluster = nodes(2, "--read-only", "--allow-other")

    def cat(uid, node):
        words = [*as_user(uid), "cat", *(node.path / name for name in files)]
        return subprocess.run(words, capture_output=True, check=False).stdout

    with joined(cluster):
        assert cat(4321, cluster[0]) == b"".join(files.values())
        assert cat(1234, cluster[1]) == b""
        assert cat(4321, cluster[1]) == b"".join(files.values())
    assert total(cluster) == size_of(files)


def test_it_ends_with_its_mounts(nodes):
    cluster = nodes(2)
    with joined(cluster) as job:
        for node in cluster:
            node.stop()
        assert report_of(job)["ranks"] == 2


@pytest.mark.usefixtures("patient_peers")
def test_a_file_that_cannot_be_read_is_held_against_no_node(nodes, share):
    files = samples(share, 12)
    cluster = nodes(3, "--read-only", "--no-prefetch", "--source-timeout", "0.1")
    with joined(cluster):
        share.set(read_errno=errno.EIO)
        assert {errno_of((cluster[0].path / name).read_bytes) for name in files} == {errno.EIO}
        assert total(cluster, "peers") == 6


@pytest.mark.usefixtures("patient_peers")
def test_what_one_node_has_written_is_read_once_by_the_others(nodes, share):
    files = {f"shard{index}.bin": os.urandom(100 * KIB) for index in range(24)}
    cluster = nodes(3, "--writes", "back")
    for name, content in files.items():
        (cluster[0].path / name).write_bytes(content)
    run_stoker("sync", cluster[0].path, check=True)
    with joined(cluster):
        read_all(cluster[1:], files)
        assert total(cluster) == size_of(files)


def test_the_mounts_of_different_users_are_not_joined(mount, share):
    files = samples(share, 10)
    powers = [f"--{kind}-caps=+sys_admin,+dac_override" for kind in ("inh", "ambient")]
    other = mount(share.path, "--allow-other", "--cache-size", 0, prefix=[*as_user(65534), *powers])
    places = [mount(share.path).path, other.path]
    complaint = complaint_of(stoker_mpi("share", places), 2)
    assert "it has a mount of user 65534, but rank 0 has a mount of user 0" in complaint
    report = report_of(stoker_mpi("warm", places, "--json"))
    assert report["source_read_bytes"] == report["cached_bytes"] == 2 * size_of(files)
