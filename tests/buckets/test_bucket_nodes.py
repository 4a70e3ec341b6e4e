"""Joined nodes whose source is a bucket."""

import os

from rig import KIB, MIB
from rig.mpi import joined


def test_joined_nodes_get_each_byte_from_the_bucket_once(bucket, patient_peers):
    files = {f"train/{index}.jpg": os.urandom(20 * KIB) for index in range(20)}
    bucket.put(files := files | {"model.safetensors": os.urandom(40 * MIB + 1)})
    size = sum(map(len, files.values()))
    cluster = [bucket.mount("--read-only") for _ in range(3)]
    with joined(cluster):
        for node in cluster:
            for name, content in files.items():
                assert (node.path / name).read_bytes() == content
        assert size <= sum(node.status()["source_read_bytes"] for node in cluster) <= 1.02 * size
