"""The hosts of a cluster, on this machine."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import RigError
from .mpi import Added, MpiJob, stoker_mpi_program

SUBNET = "192.0.2"  # set aside for documentation


class Hosts:
    """All in this namespace, so that their ranks talk through shared memory."""

    def entering(self, host: int) -> list[str]:
        """A command that execs another on `host`."""
        return []

    def start(self, commands: Sequence[Sequence[object]], env: Added | None = None) -> MpiJob:
        """Starts one rank on each host."""
        return MpiJob(commands, env)

    def stoker_mpi(
        self, command: str, places: Sequence[Path], *flags: object, env: Added | None = None
    ) -> MpiJob:
        return self.start([[stoker_mpi_program(), command, place, *flags] for place in places], env)


class NetworkHosts(Hosts):
    """Each in a network namespace of its own, joined by a bridge and by nothing else. Their ranks use TCP."""

    def __init__(self, holders: Sequence[int], agent: Path) -> None:
        self._holders = holders
        self._agent = agent

    def entering(self, host: int) -> list[str]:
        return _entering(self._holders[host])

    def start(self, commands: Sequence[Sequence[object]], env: Added | None = None) -> MpiJob:
        ranks = [["--host", _address(host), *command] for host, command in enumerate(commands)]
        settings = {"plm": "rsh", "plm_rsh_agent": str(self._agent), "btl": "self,tcp"}
        added = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
        return MpiJob(ranks, {**(env or {}), **added}, self.entering(0))

    def bytes_received(self) -> int:
        """By all of them, from each other."""
        lines = (
            line for pid in self._holders for line in Path(f"/proc/{pid}/net/dev").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if "wire:" in line)


def _address(host: int) -> str:
    return f"{SUBNET}.{host + 1}"


def _entering(pid: int) -> list[str]:
    return ["nsenter", "--net", "--uts", f"--target={pid}"]


def _configure(pid: int, *commands: str) -> None:
    subprocess.run([*_entering(pid), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def _namespace(name: str) -> Iterator[int]:
    """Gives the process that holds it, which ends with its input."""
    words = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name} && echo && exec cat"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            if holder.stdout is None or not holder.stdout.readline():
                raise RigError("cannot make a network namespace")
            yield holder.pid
        finally:
            holder.kill()


@contextlib.contextmanager
def network_hosts(count: int) -> Iterator[NetworkHosts]:
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_namespace("switch"))
        _configure(switch, "link add name switch up type bridge")
        holders = [stack.enter_context(_namespace(f"node{host}")) for host in range(count)]
        for host, pid in enumerate(holders):
            _configure(
                switch, f"link add name port{host} up master switch type veth peer name wire netns {pid}"
            )
            _configure(pid, f"addr add {_address(host)}/24 dev wire", "link set wire up", "link set lo up")

        agent = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "agent"  # in the place of ssh
        cases = "".join(
            f'{_address(host)}) shift; exec {" ".join(_entering(pid))} sh -c "$*";;\n'
            for host, pid in enumerate(holders)
        )
        agent.write_text(f"#!/bin/sh\ncase $1 in\n{cases}esac\nexit 1\n")
        agent.chmod(0o755)
        yield NetworkHosts(holders, agent)
