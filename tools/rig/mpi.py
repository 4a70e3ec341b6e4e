"""Starting MPI jobs on this machine, whose mounts stand in for the nodes of a cluster."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from .errors import RigError
from .programs import find_program
from .stoker import StokerMount, stoker_program
from .waiting import wait_for

# Without the slow search for fast networks and devices.
TUNING = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_osc": "sm",
    "OMPI_MCA_coll": "basic,libnbc,self,tuned",
    "HWLOC_COMPONENTS": "-opencl,-gl,-pci,-linuxio",
    "HWLOC_PLUGINS_PATH": "/nonexistent",
}
# More ranks than cores, and as root.
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_orte_execute_quiet": "1",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    **TUNING,
}

# Variables to set, or with None to leave out.
Added = Mapping[str, str | None]


def stoker_mpi_program() -> Path:
    return find_program("STOKER_MPI", stoker_program().parent / "mpi/stoker-mpi")


def mpi_environment(added: Added | None = None) -> dict[str, str]:
    # Open MPI frees little at its end, and ThreadSanitizer cannot follow its threads.
    quiet = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "report_bugs=0"}
    sanitizers = {name: f"{os.environ.get(name, '')}:{option}" for name, option in quiet.items()}
    merged = {**SETTINGS, **os.environ, **sanitizers, **(added or {})}
    return {name: value for name, value in merged.items() if value is not None}


class MpiJob:
    """`mpirun` with one rank for each command. Leaving its `with` block ends what is left of it.

    A command may begin with flags of mpirun. `prefix` is a command that execs mpirun.
    """

    def __init__(
        self,
        commands: Sequence[Sequence[object]],
        env: Added | None = None,
        prefix: Sequence[str] = (),
    ) -> None:
        words = [*prefix, str(find_program("MPIRUN", "mpirun"))]
        for command in commands:
            words += ["-n", "1", *map(str, command), ":"]
        # A job that is killed leaves its files.
        self._litter = tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True)
        places = ("OMPI_MCA_orte_tmpdir_base", "OMPI_MCA_btl_vader_backing_directory")
        self.process = subprocess.Popen(
            words[:-1],
            env=mpi_environment({**dict.fromkeys(places, self._litter.name), **(env or {})}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="surrogateescape",
        )

    def __enter__(self) -> "MpiJob":
        return self

    def __exit__(self, *exception: object) -> None:
        for pid, _ in self._running_ranks():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with self.process:
            self.process.kill()
        self._litter.cleanup()

    def _running_ranks(self) -> Iterator[tuple[int, int]]:
        """By what they inherit, because ranks outlive a killed mpirun."""
        mark = os.fsencode(f"OMPI_MCA_orte_tmpdir_base={self._litter.name}")
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                variables = environ.read_bytes().split(b"\0")
                for variable in variables if mark in variables else ():
                    if variable.startswith(b"OMPI_COMM_WORLD_RANK="):
                        yield int(environ.parent.name), int(variable.partition(b"=")[2])

    def ranks(self) -> dict[int, int]:
        """The process of each rank that runs."""
        return {rank: pid for pid, rank in self._running_ranks()}

    def finish(self, timeout: float = 90) -> subprocess.CompletedProcess[str]:
        with self:
            output, errors = self.process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, output, errors)


def stoker_mpi(command: str, places: Sequence[Path], *flags: object, env: Added | None = None) -> MpiJob:
    """Starts `stoker-mpi`, with one rank for each of `places`."""
    return MpiJob([[stoker_mpi_program(), command, place, *flags] for place in places], env)


def stoker_mpi_run(
    source: object,
    caches: Sequence[Path],
    *flags: object,
    command: Sequence[object],
    env: Added | None = None,
) -> MpiJob:
    """Starts `stoker-mpi run`. Each of the `caches` makes a node of its own."""
    return MpiJob(
        [
            [stoker_mpi_program(), "run", source, "--cache-dir", cache, *flags, "--", *command]
            for cache in caches
        ],
        env,
    )


@contextlib.contextmanager
def joined(nodes: Sequence[StokerMount], job: MpiJob | None = None) -> Iterator[MpiJob]:
    """Runs `stoker-mpi share`, or else `job`, from when all `nodes` are joined to the end of the block."""
    with job or stoker_mpi("share", [node.path for node in nodes], "--json") as running:

        def is_joined(node: StokerMount) -> bool:
            if running.process.poll() is not None:
                raise RigError(f"stoker-mpi has ended: {running.finish().stderr}")
            return bool(node.status()["peers"] == len(nodes) - 1)

        for node in nodes:
            wait_for(partial(is_joined, node), f"{node.path} to be joined", timeout=60)
        yield running
