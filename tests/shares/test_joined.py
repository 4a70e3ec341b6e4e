"""Joined nodes, each with a real NFS client that caches names and attributes."""

import json
import os
import random

import pytest

from mounting import node_mounter
from rig import MIB
from rig.mpi import joined, stoker_mpi
from turns import contents_of, outcome_of, random_action

SEEDS = range(int(os.environ.get("STOKER_TEST_SEEDS", "1")))


@pytest.mark.sources("nfs3", "nfs4")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.usefixtures("patient_peers")
@pytest.mark.timeout(400)
def test_nodes_have_one_cache_and_one_view(source, mount, scratch, seed):
    rng, history = random.Random(seed), []
    weights = rng.randbytes(9 * MIB)
    (source.disk / "model.bin").write_bytes(weights)
    plain = scratch / "plain"
    for top in plain, source.disk / "run":
        top.mkdir()
    mount_as_node = node_mounter(mount, scratch)
    cluster = [mount_as_node(client, "--writes", "collective") for client in (source.a, source.b)]
    with joined(cluster):
        for turn in range(200):
            (words, action), node = random_action(rng), rng.randrange(len(cluster))
            history.append(f"{turn} on {node}: {words}")
            found = outcome_of(action, cluster[node].path / "run")
            assert found == outcome_of(action, plain), "\n".join(history[-100:])
        assert all((node.path / "model.bin").read_bytes() == weights for node in cluster)
        assert sum(node.status()["peer_read_bytes"] for node in cluster) >= len(weights)
    result = stoker_mpi("flush", [node.path for node in cluster], "--json").finish()
    assert (result.returncode, json.loads(result.stdout)["conflicts"]) == (0, 0), result.stderr
    assert contents_of(source.disk / "run") == contents_of(plain)
