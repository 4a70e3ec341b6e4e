"""A real Slurm cluster in namespaces of its own, where it can reach no other host. Needs root.

The nodes share one network, and each has its own mounts, /tmp and `local` directory.
"""

import contextlib
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from .errors import RigError
from .mpi import mpi_environment
from .programs import find_program
from .waiting import wait_for

CONFIG = """\
ClusterName=rig
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={top}/munge
StateSaveLocation={top}/state
SlurmctldPidFile={top}/slurmctld.pid
SlurmdSpoolDir={top}/%n/spool
SlurmdPidFile={top}/%n/pid
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
NodeName=node[0-{last}] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17000-{last_port}] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""

# Its shell is the first process of a PID namespace, so all else ends with it. It hides the cgroups.
START = """\
set -e
cd "$0"
hostname localhost
ip link set lo up
# Without an address beside the loopback's, Slurm resolves none, and Open MPI finds no way between nodes.
ip link add wire type veth peer name end
ip address add 192.0.2.1/32 dev wire
ip link set wire up
ip link set end up
mount -t tmpfs none /sys/fs/cgroup
(umask 077 && head -c 128 /dev/urandom >key)
munged --force --key-file=key --socket="$0/munge" --pid-file=munge.pid --log-file=munge.log --seed-file=seed
slurmctld -D >>log 2>&1 &
for node in node*; do
  mkdir $node/spool $node/tmp $node/local
  unshare --mount sh -ec 'mount --bind $0/tmp /tmp; mount --bind $0/local local; exec slurmd -D -N $0' \\
    $node >>log 2>&1 &
done
echo ready
wait
"""

COUNT_IDLE = ("sinfo", "--noheader", "--states=idle", "--format=%D")


class Slurm:
    def __init__(self, top: Path, holder: int) -> None:
        self.local = top / "local"
        self._top, self._holder = top, holder

    def run(self, *words: object, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        """Runs one of Slurm's commands inside the cluster."""
        spaces = f"/proc/{self._holder}/ns"
        entering = [f"--net={spaces}/net", f"--uts={spaces}/uts", f"--mount={spaces}/mnt"]
        return subprocess.run(
            ["nsenter", *entering, f"--pid={spaces}/pid_for_children", f"--wd={self._top}", *map(str, words)],
            env=mpi_environment(
                {"OMPI_MCA_btl": "self,tcp", "SLURM_CONF": f"{self._top}/slurm.conf", **(env or {})}
            ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=100,
            check=False,
        )


@contextlib.contextmanager
def slurm_cluster(top: Path, nodes: int, tracking: str = "linuxproc") -> Iterator[Slurm]:
    """It sees the mounts that exist now. `tracking` decides which processes of a task get its signals."""
    find_program("SLURMD", "slurmd")
    for name in "state", "local", *(f"node{node}" for node in range(nodes)):
        (top / name).mkdir(parents=True)
    config = top / "slurm.conf"
    config.write_text(CONFIG.format(top=top, tracking=tracking, last=nodes - 1, last_port=17000 + nodes - 1))
    (top / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unlike v2, needs nothing until used
    unsharing = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with subprocess.Popen(
        [*unsharing, "sh", "-c", START, top],
        env=mpi_environment({"SLURM_CONF": str(config)}),
        stdout=subprocess.PIPE,
    ) as holder:
        try:
            if not holder.stdout or not holder.stdout.readline():
                raise RigError("the Slurm cluster did not start")
            cluster = Slurm(top, holder.pid)
            try:
                wait_for(
                    lambda: cluster.run(*COUNT_IDLE).stdout.strip() == str(nodes), interval=0.2, timeout=15
                )
            except RigError:
                raise RigError(
                    "Slurm's nodes did not come up: " + (top / "log").read_text()[-4000:]
                ) from None
            yield cluster
        finally:
            holder.kill()
