import contextlib
from pathlib import Path

import pytest
from bucketing import Bucket
from driving import PATIENT

from mounting import checked_mounts
from rig import scratch_directory
from rig.bucket import S3Server, own_network
from rig.proxy import FaultProxy


@pytest.fixture(scope="module")
def servers():
    """Their files are in memory, where a sync for each object takes no time."""
    with own_network(), scratch_directory(Path("/dev/shm")) as top, contextlib.ExitStack() as stack:
        started = {}

        def get(kind):
            if kind not in started:
                started[kind] = stack.enter_context(S3Server(top / kind, kind))
            return started[kind]

        yield get


@pytest.fixture
def bucket(request, servers, scratch, monkeypatch):
    server = servers(getattr(request, "param", "minio"))
    with FaultProxy(server) as proxy, checked_mounts(scratch) as start:
        for name, value in (proxy.env | PATIENT).items():
            monkeypatch.setenv(name, value)
        yield Bucket(server, proxy, start)
        proxy.heal()
