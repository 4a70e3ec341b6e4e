"""torch.distributed.checkpoint across collective mounts."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from mpi_helpers import flush, report_of

from rig import wait_for
from rig.bucket import own_network
from rig.mpi import stoker_mpi_run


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
                wait_for(lambda: len(sightings) >= len(whole), "the watcher")
        finally:
            stop.set()
            watcher.join()
    assert len(whole) == 2 and sightings == whole
    assert sorted(os.listdir(directory)) == [".metadata", *(f"__{rank}_0.distcp" for rank in range(3))]


@pytest.mark.frameworks
@pytest.mark.timeout(240)
def test_torchrun_saves_over_last_and_loads_it_resharded(share, scratch):
    (share.disk / "run").mkdir()
    share.set(bandwidth=2e6)
    script = (
        'exec "$0" -m torch.distributed.run --nnodes 2 --node-rank "$STOKER_NODE_RANK" '
        '--master-addr 127.0.0.1 --master-port 29500 "$1" "$STOKER_MOUNT/run"'
    )
    with own_network():
        result = stoker_mpi_run(
            share.path,
            [scratch / f"cache{node}" for node in range(2)],
            *("--in-place", "--stable", "run", "--writes", "collective"),
            command=["sh", "-c", script, sys.executable, Path(__file__).with_name("ddp_trainer.py")],
            env={"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        ).finish(200)
    assert (result.returncode, result.stdout) == (0, "loaded 1\nloaded 3\nloaded 4\n"), result.stderr
    assert sorted(os.listdir(share.disk / "run/last")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
