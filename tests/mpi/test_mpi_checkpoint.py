"""torch.distributed.checkpoint across collective mounts."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mpi_helpers import flush, report_of


def watch(directory, sightings, stop):
    """Notes the shards' sizes at the first sight of each .metadata."""
    while True:
        is_last_look = stop.wait(0.001)
        if (marker := directory / ".metadata").exists() and (content := marker.read_bytes()) not in sightings:
            sightings[content] = {shard.name: shard.stat().st_size for shard in directory.glob("*.distcp")}
        if is_last_look:
            return


@pytest.mark.frameworks
def test_two_saves_into_one_directory(nodes, share, scratch):
    cluster = nodes(3, "--writes", "collective")
    share.set(bandwidth=20e6)
    directory, sightings, whole, stop = share.disk / "ckpt", {}, {}, threading.Event()
    watcher = threading.Thread(target=watch, args=(directory, sightings, stop))
    words = [sys.executable, Path(__file__).with_name("dcp_ranks.py"), scratch / "rendezvous"]
    with subprocess.Popen(
        [*words, *(node.path for node in cluster)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
    ) as ranks:

        def ask(line):
            print(line, file=ranks.stdin, flush=True)
            assert ranks.stdout.readline() == "done\n"

        watcher.start()
        try:
            for step in 1, 2:
                ask(f"save {step}")
                assert report_of(flush(cluster, "--writers", 1))["conflicts"] == 0
                ask(f"load {step} {directory}")
                sizes = {shard.name: shard.stat().st_size for shard in directory.glob("*.distcp")}
                whole[(directory / ".metadata").read_bytes()] = sizes
        finally:
            stop.set()
            watcher.join()
    assert len(whole) == 2 and sightings == whole
    assert sorted(os.listdir(directory)) == [".metadata", *(f"__{rank}_0.distcp" for rank in range(3))]
