"""stoker-mpi run under a real Slurm. Runs with STOKER_TEST_SLURM=1; CONTRIBUTING.md names the packages."""

import os
import re
import sys
from pathlib import Path

import pytest
from mpi_helpers import tree_of

from rig import MIB, make_file, wait_for
from rig.mpi import stoker_mpi_program
from rig.slurm import slurm_cluster

EXAMPLE = Path(__file__).parents[2] / "docs/examples/collective.sbatch"
NODES = 3

TRAINING = """
import os, signal, sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
dist.init_process_group("gloo")
rank = dist.get_rank()
with open("{share}/data/set.bin", "rb") as file:
    size = len(file.read())
dist.barrier()
open("{notes}/started", "w").close()
signal.sigwait([signal.SIGTERM])
dcp.save({{f"part{{rank}}": torch.full((1000,), size)}}, checkpoint_id="{share}/last")
"""


@pytest.fixture
def slurm(request, share, scratch):
    with slurm_cluster(scratch / "slurm", NODES, getattr(request, "param", "linuxproc")) as cluster:
        yield cluster


def srun(slurm, share, script, mpi="pmix"):
    flags = ["--in-place", "--writes", "collective", "--cache-dir", slurm.local / "stoker"]
    launcher = [
        "timeout",
        "-s",
        "INT",
        "60",
        "srun",
        "--quit-on-interrupt",
        f"--mpi={mpi}",
        f"--nodes={NODES}",
        "--ntasks-per-node=1",
    ]
    return slurm.run(*launcher, stoker_mpi_program(), "run", share.path, *flags, "--", "sh", "-ec", script)


def test_the_example_saves_at_the_warning(slurm, share, scratch):
    make_file(share.disk / "data/set.bin", 16 * MIB)
    (scratch / "train.py").write_text(TRAINING.format(share=share.path, notes=scratch))
    script = EXAMPLE.read_text().replace("/shared", str(share.path)).replace("/local", str(slurm.local))
    (scratch / "job").write_text(script.replace("--nproc-per-node=8", "--nproc-per-node=1"))
    path = f"{stoker_mpi_program().parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    flags = ["--parsable", f"--nodes={NODES}", f"--chdir={scratch}", f"--output={scratch}/log"]
    job = slurm.run("sbatch", *flags, scratch / "job", env={"PATH": path}).stdout.strip()
    wait_for((scratch / "started").exists, "the training", timeout=80)
    slurm.run("scancel", "--signal=TERM", f"{job}.0")
    wait_for(lambda: not slurm.run("squeue", "-h").stdout, "the job's end", timeout=60, interval=0.2)
    log = (scratch / "log").read_text()
    assert tree_of(share.disk / "last").keys() == {".metadata", *(f"__{n}_0.distcp" for n in range(NODES))}, (
        log
    )
    assert f"{NODES} nodes read 16.0 MiB from the share" in log


@pytest.mark.parametrize("slurm", ["linuxproc", "pgid"], indirect=True)
def test_a_signal_comes_once_and_the_first_failure_is_the_jobs(slurm, share):
    script = """
        trap 'echo saved >>"$STOKER_MOUNT/$SLURMD_NODENAME.ckpt"; saved=yes' USR1
        echo >"$STOKER_MOUNT/$SLURMD_NODENAME.up"
        until test "$(ls "$STOKER_MOUNT" | grep -c up)" = $STOKER_NODE_COUNT; do sleep 0.1 || :; done
        test $STOKER_NODE_RANK != 0 || (trap '' USR1; scancel --signal=USR1 $SLURM_JOB_ID.$SLURM_STEPID)
        until test "$saved"; do sleep 0.1 || :; done
        sleep 0.5 || :
        test $STOKER_NODE_RANK != 1 || exit 5
        sleep 1; exit 9
    """
    result = srun(slurm, share, script)
    assert result.returncode == 5 and "rank 1: node1: its command was the first" in result.stderr, (
        result.stderr
    )
    assert [(share.disk / f"node{node}.ckpt").read_text() for node in range(NODES)] == ["saved\n"] * NODES


def test_mpi_in_the_command_is_alone(slurm, share):
    result = srun(slurm, share, f"{sys.executable} -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.size)'")
    assert (result.returncode, result.stdout) == (0, "1\n" * NODES), result.stderr


def test_mistakes_start_no_command(slurm, share, scratch):
    result = srun(slurm, share, "echo ran", mpi="none")
    assert result.returncode != 0 and not result.stdout and "srun --mpi=pmix" in result.stderr, result.stderr

    (scratch / "slurm/node2/local/stoker").touch()
    result = srun(slurm, share, "echo ran")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.findall("^stoker.*?node.", result.stderr, re.MULTILINE) == ["stoker-mpi: rank 2: node2"]
