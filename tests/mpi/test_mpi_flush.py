"""--writes collective and stoker-mpi flush, with several mounts of one share as the nodes."""

import errno
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mpi_helpers import (
    PATIENCE,
    complaint_of,
    flush,
    holding,
    report_of,
    run_alone,
    save_checkpoint,
    tree_of,
    writing_at_once,
)

from rig import KIB, MIB, make_file, wait_for
from rig.mpi import stoker_mpi

COLLECTIVE = ("--writes", "collective")


def landings(share):
    """When each path got its name or lost it, as a place in the share's trace."""
    return {change.new_path or change.path: at for at, change in enumerate(share.trace())}


@pytest.mark.concurrent
@pytest.mark.parametrize(("ranks", "writers"), [(1, 8), (2, 1), (3, 3), (7, 2)])
def test_a_round_takes_turns_and_publishes_the_marker_last(nodes, share, ranks, writers):
    cluster = nodes(ranks, *COLLECTIVE)
    share.set(trace=True, bandwidth=40e6)
    expected = save_checkpoint(cluster, "step1", [3 * MIB, 2 * MIB, 4 * MIB, 0, 5, MIB, 2 * MIB])
    assert tree_of(share.disk) == {}
    with writing_at_once(share, min(ranks, writers)):
        report = report_of(flush(cluster, "--writers", writers))
    assert tree_of(share.disk) == expected
    assert (report["rounds"], report["bytes"]) == (1, sum(map(len, expected.values())))
    assert max(expected, key=landings(share).get) == "step1/.metadata"
    assert [node.status()["dirty_bytes"] for node in cluster] == [0] * ranks
    assert report_of(flush(cluster))["changes"] == 0


def test_markers_renames_and_deletions_keep_the_clusters_order(nodes, share):
    for name in "old/a", "old/b", "old/c":
        make_file(share.disk / name, 10)
    cluster = nodes(3, *COLLECTIVE)
    share.set(trace=True)
    shards = save_checkpoint(cluster, "new.tmp", [KIB] * 3)
    (cluster[2].path / "new.tmp").rename(cluster[2].path / "new")
    (cluster[1].path / "latest").write_text("new")
    for rank, name in (2, "b"), (0, "c"), (1, "a"):
        (cluster[rank].path / "old" / name).unlink()
    report_of(flush(cluster))

    moved = {name.replace(".tmp", ""): content for name, content in shards.items()}
    assert tree_of(share.disk) == {**moved, "latest": b"new"}
    order = ["new.tmp/.metadata", "new", "latest", "old/b", "old/c", "old/a"]
    assert sorted(order, key=landings(share).__getitem__) == order


@pytest.mark.parametrize("exists", [False, True], ids=["new", "replaced"])
def test_nodes_that_staged_one_path_lose_no_version(nodes, share, exists):
    if exists:
        (share.disk / "same.bin").write_bytes(b"old")
    cluster = nodes(3, *COLLECTIVE)
    share.set(latency_ms=10)
    for rank, node in enumerate(cluster):
        (node.path / "same.bin").write_bytes(b"of %d" % rank)
    result = flush(cluster).finish()
    assert (result.returncode, result.stderr.count("same.bin.stoker-conflict-")) == (1, 2), result.stderr
    assert report_of(flush(cluster))["incident_count"] == 0
    assert sorted(tree_of(share.disk).values()) == [b"of 0", b"of 1", b"of 2"]


def test_a_shard_that_one_node_sets_aside_holds_back_the_others_marker_and_removals(nodes, share, stoker):
    cluster = nodes(2, *COLLECTIVE)
    old = save_checkpoint(cluster, "old", [10, 10])
    report_of(flush(cluster))
    new = save_checkpoint(cluster, "new", [10, 10])
    for name in old:
        (cluster[0].path / name).unlink()
    assert stoker("sync", cluster[1].path, "--set-aside", "new/shard1").returncode == 1
    assert report_of(flush(cluster), 1)["incident_count"] == 4
    assert tree_of(share.disk) == old | {"new/shard0": new["new/shard0"]}

    later = save_checkpoint(cluster, "later", [10, 10])
    report_of(flush(cluster))
    assert later.items() <= tree_of(share.disk).items()


def test_bandwidth_caps_the_sum(nodes, share):
    cluster = nodes(3, *COLLECTIVE)
    save_checkpoint(cluster, "step1", [4 * MIB] * 3)
    began = time.monotonic()
    report_of(flush(cluster, "--bandwidth", "8M"))
    assert time.monotonic() - began > 1  # each node may send its first MiB at once


def cpu_ticks(pid):
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_follow_serves_sync_rests_and_ends_with_a_last_round(nodes, share, stoker, number):
    cluster = nodes(2, *COLLECTIVE)
    with flush(cluster, "--follow") as job:
        expected = save_checkpoint(cluster, "step1", [KIB] * 2)
        wait_for(lambda: tree_of(share.disk) == expected, "a round")
        expected |= save_checkpoint(cluster, "step2", [KIB] * 2)
        stoker("sync", cluster[0].path, check=True)
        assert tree_of(share.disk) == expected

        ranks = job.ranks()
        began, before = time.monotonic(), cpu_ticks(ranks[1])
        time.sleep(0.5)
        assert cpu_ticks(ranks[1]) - before < 20 * (time.monotonic() - began)

        os.kill(ranks[0], signal.SIGSTOP)
        expected |= save_checkpoint(cluster, "step3", [KIB] * 2)
        os.kill(ranks[0] if number == signal.SIGTERM else job.process.pid, number)
        os.kill(ranks[0], signal.SIGCONT)
        report_of(job)
    assert tree_of(share.disk) == expected


def test_follow_outlasts_a_full_share(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    expected = save_checkpoint(cluster, "step1", [KIB] * 2)
    share.set(write_errno=errno.ENOSPC)
    with flush(cluster, "--follow") as job:
        assert "No space left on device" in job.process.stderr.readline()
        share.heal()
        wait_for(lambda: tree_of(share.disk) == expected, "a round")


def test_without_a_flusher_sync_and_unmount_say_so_and_keep_the_data(nodes, mount, share, stoker):
    (node,) = nodes(1, *COLLECTIVE, "--drain-timeout", "1s")
    expected = save_checkpoint([node], "step1", [KIB])
    for command in "sync", "unmount":
        result = stoker(command, node.path)
        assert result.returncode == 1
        assert "stoker-mpi flush" in result.stderr and "--alone" in result.stderr
    assert tree_of(share.disk) == {}
    assert node.process.wait(20) == 1
    node.killed = True  # or its status would fail the test

    node = mount(share.path, *COLLECTIVE, cache=node.cache)
    assert stoker("sync", node.path, "--alone").returncode == 1
    assert expected.keys() & tree_of(share.disk).keys() == {"step1/shard0"}
    assert run_alone("flush", node.path).returncode == 0
    assert tree_of(share.disk) == expected


def test_closes_wait_while_a_round_cuts_and_a_second_flush_waits_for_the_first(nodes):
    (node,) = nodes(1, *COLLECTIVE)
    with ThreadPoolExecutor() as pool, holding(node):
        closing = pool.submit((node.path / "shard").write_bytes, b"data")
        with pytest.raises(TimeoutError):
            closing.result(0.5)
        assert "another flush is under way" in run_alone("flush", node.path, "--timeout", PATIENCE).stderr
    assert closing.result() == 4
    assert run_alone("flush", node.path).returncode == 0


def test_a_file_that_holds_back_a_shard_holds_back_every_marker(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    with (cluster[1].path / "open.tmp").open("wb", buffering=0) as file:
        file.write(b"more to come")
        (cluster[1].path / "open.tmp").rename(cluster[1].path / "open.bin")
        expected = save_checkpoint(cluster, "step1", [KIB] * 2)
        assert f"rank 1: {cluster[1].path}/open.bin: it was renamed" in complaint_of(flush(cluster))
        assert expected.keys() & tree_of(share.disk).keys() == {"step1/shard0"}
    report_of(flush(cluster))
    assert tree_of(share.disk) == {**expected, "open.bin": b"more to come"}


def test_markers_can_be_named(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    share.set(trace=True)
    for node, name in (cluster[1], "shard"), (cluster[0], "ready"), (cluster[0], "latest"):
        (node.path / name).write_text(name)
    report_of(flush(cluster, "--marker", "ready", "--writers", 1))
    assert max(["shard", "ready", "latest"], key=landings(share).get) == "ready"
    assert "--marker: 'a/b' is not" in complaint_of(flush(cluster, "--marker", "a/b"), 2)


def test_a_share_that_is_full_for_one_rank_publishes_nothing(nodes, share):
    cluster = nodes(3, *COLLECTIVE)
    expected = save_checkpoint(cluster, "step1", [KIB] * 3)
    expected["own/file"] = make_file(cluster[1].path / "own/file", KIB).read_bytes()
    share.set(write_errno=errno.ENOSPC, only="own/*")
    complaint = complaint_of(flush(cluster))
    assert "rank 1: " in complaint and "No space left on device" in complaint
    assert not expected.keys() & tree_of(share.disk).keys()
    share.heal()
    report_of(flush(cluster))
    assert tree_of(share.disk) == expected


def test_a_share_that_hangs_fails_the_round(nodes, share):
    cluster = nodes(2, *COLLECTIVE, "--source-timeout", PATIENCE)
    expected = save_checkpoint(cluster, "step1", [KIB] * 2)
    share.set(hang="write")
    assert "the share has taken nothing" in complaint_of(flush(cluster))
    share.heal()
    report_of(flush(cluster))
    assert tree_of(share.disk) == expected


def test_bad_input_fails_with_one_message(nodes, mount, share):
    (share.disk / "sub").mkdir()
    first, second = nodes(2, *COLLECTIVE)
    (back,) = nodes(1, "--writes", "back")
    other = mount(share.path / "sub", *COLLECTIVE)
    assert f"rank 1: {back.path}: it was not mounted with --writes collective" in complaint_of(
        flush([first, back])
    )
    assert "rank 0 is on this mount too" in complaint_of(flush([first, second, first]), 2)
    assert "the ranks disagree: it has a mount of" in complaint_of(flush([first, other]), 2)
    assert "not a Stoker mountpoint" in complaint_of(stoker_mpi("flush", [first.path, second.path / "sub"]))


def test_nodes_whose_clients_number_the_source_differently_are_one_cluster(mount, share, scratch):
    (share.disk / "sub").mkdir()
    (share.disk / "other").mkdir()
    with share.second_client(scratch / "client") as client:
        for each in share, client:
            each.set(own_inodes=True)
        (client.path / "other").stat()
        assert (client.path / "sub").stat().st_ino != (share.path / "sub").stat().st_ino
        subprocess.run(["mount", "--bind", client.path, share.path], check=True)
        first = mount(share.path / "sub", *COLLECTIVE)
        subprocess.run(["umount", "--lazy", share.path], check=True)
        second = mount(share.path / "sub", *COLLECTIVE)
        assert report_of(flush([first, second]))["ranks"] == 2
        first.stop()


def test_a_deleted_shard_still_precedes_another_nodes_marker(nodes, share):
    cluster = nodes(2, *COLLECTIVE)
    share.set(trace=True)
    save_checkpoint(cluster, "step1", [KIB] * 2)
    (cluster[1].path / "step1/shard1").unlink()
    report_of(flush(cluster))
    changes = [change.new_path or change.path for change in share.trace()]
    assert "step1/shard1" in changes[: changes.index("step1/.metadata")]
    assert not (share.disk / "step1/shard1").exists()
