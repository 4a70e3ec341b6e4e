"""Two nodes in network namespaces of their own, joined by one link and by nothing else."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from mpi_helpers import report_of, save_checkpoint, total, tree_of

from helpers import running
from rig import MIB, make_file
from rig.mpi import MpiJob, joined, stoker_mpi_program

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # set aside for documentation


def entering(pid):
    return ["nsenter", "--net", "--uts", f"--target={pid}"]


@pytest.fixture
def hosts():
    """The processes that hold the namespaces."""
    with contextlib.ExitStack() as stack:
        pids = []
        for index in range(2):
            words = [
                "unshare",
                "--net",
                "--uts",
                "sh",
                "-c",
                f"hostname node{index} && echo && exec sleep 600",
            ]
            holder = stack.enter_context(running(subprocess.Popen(words, stdout=subprocess.PIPE)))
            assert holder.stdout.readline()
            pids.append(holder.pid)
        link = f"ip link add wire type veth peer name wire netns {pids[1]}"
        subprocess.run([*entering(pids[0]), *link.split()], check=True)
        for pid, address in zip(pids, ADDRESSES, strict=True):
            script = f"addr add {address}/24 dev wire\nlink set wire up\nlink set lo up\n"
            subprocess.run([*entering(pid), "ip", "-batch", "-"], input=script, text=True, check=True)
        yield pids


def bytes_received(pid):
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if "wire:" in line)


@pytest.mark.usefixtures("patient_peers")
def test_warm_share_and_flush_over_tcp(hosts, mount, share, scratch):
    content = make_file(share.disk / "data.tar", 10 * MIB).read_bytes()
    cluster = [mount(share.path, "--writes", "collective", prefix=entering(pid)) for pid in hosts]
    agent = scratch / "agent"  # in the place of ssh
    agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(entering(hosts[1]))} sh -c "$*"\n')
    agent.chmod(0o755)
    env = {"OMPI_MCA_plm": "rsh", "OMPI_MCA_plm_rsh_agent": os.fspath(agent), "OMPI_MCA_btl": "self,tcp"}

    def start(command, *flags):
        ranks = [
            ["--host", address, stoker_mpi_program(), command, node.path, "--json", *flags]
            for address, node in zip(ADDRESSES, cluster, strict=True)
        ]
        return MpiJob(ranks, env, entering(hosts[0]))

    report_of(start("warm", "--readers", 1))
    assert sum(map(bytes_received, hosts)) > len(content)
    assert (cluster[1].path / "data.tar").read_bytes() == content
    assert total(cluster) == len(content)

    model = make_file(share.disk / "model.safetensors", 24 * MIB).read_bytes()
    with joined(cluster, start("share")) as job:
        for node in cluster:
            assert (node.path / "model.safetensors").read_bytes() == model
        job.process.send_signal(signal.SIGUSR1)
        report_of(job)
    assert sum(map(bytes_received, hosts)) > len(content) + len(model)
    assert total(cluster) == len(content) + len(model)

    expected = save_checkpoint(cluster, "step1", [MIB, 2 * MIB])
    report_of(start("flush", "--writers", 1))
    assert tree_of(share.disk) == {"data.tar": content, "model.safetensors": model, **expected}
