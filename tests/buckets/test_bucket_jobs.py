"""A bucket under stoker-mpi run."""

import json
import random

from rig import MIB
from rig.mpi import stoker_mpi_run


def test_the_nodes_of_a_job_fetch_an_object_once(bucket, scratch):
    content = bucket.put({"shard.tar": random.Random(0).randbytes(12 * MIB)})["shard.tar"]
    (scratch / "expected").write_bytes(content)
    command = ["sh", "-c", 'cmp "$STOKER_MOUNT/shard.tar" "$0"', scratch / "expected"]
    caches = [scratch / f"cache{node}" for node in range(3)]
    result = stoker_mpi_run(bucket.url, caches, "--json", command=command).finish()
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["source_read_bytes"], report["peer_read_bytes"]) == (12 * MIB, 24 * MIB)
