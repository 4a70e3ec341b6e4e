"""Each kind of source is what the tests here take it for."""

import errno
import fcntl
import os

import pytest
from sources import NFS

from helpers import errno_of

NOBODY = 65534


def test_what_one_node_writes_through_a_mount_the_other_reads(source, mount):
    (mount(source.a).path / "file").write_bytes(b"content")
    assert (source.b / "file").read_bytes() == (source.disk / "file").read_bytes() == b"content"


@pytest.mark.sources(*NFS)
def test_nfs_has_two_clients_of_its_version(source):
    (source.a / "file").write_bytes(b"content")
    assert (source.disk / "file").stat().st_uid == (NOBODY if source.kind.endswith("squashed") else 0)
    first, second = (client.calls() for client in source.clients)
    assert (first["WRITE"], second["WRITE"]) == (1, 0)
    assert ("OPEN" in first) == source.kind.startswith("nfs4")

    with open(source.a / "file", "r+b") as held, open(source.b / "file", "r+b") as wanted:
        assert os.fstat(held.fileno()).st_dev != os.fstat(wanted.fileno()).st_dev
        fcntl.flock(held, fcntl.LOCK_EX)
        assert errno_of(lambda: fcntl.flock(wanted, fcntl.LOCK_EX | fcntl.LOCK_NB)) == errno.EAGAIN
