"""Two nodes in network namespaces of their own."""

import signal

import pytest
from mpi_helpers import report_of, save_checkpoint, total, tree_of

from rig import MIB, make_file
from rig.hosts import network_hosts
from rig.mpi import joined


@pytest.fixture
def hosts():
    with network_hosts(2) as made:
        yield made


@pytest.mark.usefixtures("patient_peers")
def test_warm_share_and_flush_over_tcp(hosts, mount, share, scratch):
    content = make_file(share.disk / "data.tar", 10 * MIB).read_bytes()
    cluster = [mount(share.path, "--writes", "collective", prefix=hosts.entering(host)) for host in range(2)]

    def start(command, *flags):
        return hosts.stoker_mpi(command, [node.path for node in cluster], "--json", *flags)

    report_of(start("warm", "--readers", 1))
    assert hosts.bytes_received() > len(content)
    assert (cluster[1].path / "data.tar").read_bytes() == content
    assert total(cluster) == len(content)

    model = make_file(share.disk / "model.safetensors", 24 * MIB).read_bytes()
    with joined(cluster, start("share")) as job:
        for node in cluster:
            assert (node.path / "model.safetensors").read_bytes() == model
        job.process.send_signal(signal.SIGUSR1)
        report_of(job)
    assert hosts.bytes_received() > len(content) + len(model)
    assert total(cluster) == len(content) + len(model)

    expected = save_checkpoint(cluster, "step1", [MIB, 2 * MIB])
    report_of(start("flush", "--writers", 1))
    assert tree_of(share.disk) == {"data.tar": content, "model.safetensors": model, **expected}
