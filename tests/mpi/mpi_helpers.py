import contextlib
import json
import random
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rig import wait_for
from rig.mpi import mpi_environment, stoker_mpi, stoker_mpi_program

# The shortest timeout, in seconds, that a process which stalls on a loaded machine does not trip.
PATIENCE = 5


def total(cluster, key="source_read_bytes"):
    """The share's own count of bytes also has what the nodes' one page cache has lost and read again."""
    return sum(node.status()[key] for node in cluster)


@contextlib.contextmanager
def writing_at_once(share, count, only="*"):
    """Holds the share's writes until `count` processes are at it, and checks that there are never more."""

    def release():
        try:
            wait_for(lambda: share.counters().peak_writers >= count, f"{count} writers", timeout=60)
        finally:
            share.heal()

    share.set(hang="write", only=only)
    with ThreadPoolExecutor(1) as pool:
        released = pool.submit(release)
        yield
        released.result()
    assert share.counters().peak_writers == count


def report_of(job, status=0):
    result = job.finish()
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def complaint_of(job, status=1):
    """The one message with which the job fails."""
    result = job.finish()
    lines = [line for line in result.stderr.splitlines() if line.startswith("stoker")]
    assert (result.returncode, len(lines)) == (status, 1), result.stderr
    return lines[0]


def run_alone(*words):
    return subprocess.run(
        [stoker_mpi_program(), *map(str, words)],
        env=mpi_environment(),
        capture_output=True,
        text=True,
        timeout=90,
        check=False,
    )


def flush(cluster, *flags, env=None):
    return stoker_mpi("flush", [node.path for node in cluster], "--json", *flags, env=env)


def save_checkpoint(cluster, directory, sizes):
    """Each node writes a shard, and then the first a marker. Returns what the share should get."""
    files = {}
    for rank, (node, size) in enumerate(zip(cluster, sizes, strict=False)):
        name = f"{directory}/shard{rank}"
        files[name] = random.Random(name).randbytes(size)
        (node.path / directory).mkdir(exist_ok=True)
        (node.path / name).write_bytes(files[name])
    files[f"{directory}/.metadata"] = b"%d shards" % len(cluster)
    (cluster[0].path / directory / ".metadata").write_bytes(files[f"{directory}/.metadata"])
    return files


def tree_of(top):
    files = {}
    for path in top.rglob("*"):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):  # a round may be under way
            files[str(path.relative_to(top))] = path.read_bytes()
    return files


@contextlib.contextmanager
def holding(node):
    """Acts as a rank that has begun a round on `node`, and goes no further."""
    line = next(
        line for line in Path("/proc/self/mountinfo").read_text().splitlines() if f" {node.path} " in line
    )
    with socket.socket(socket.AF_UNIX) as control, control.makefile("rb") as answers:
        control.connect("\0" + line.partition(" - ")[2].split()[1].partition(":/")[0])
        greeting = json.dumps({"command": "cluster", "job": "flush", "protocol": 1})
        for frame in greeting, "", json.dumps({"step": "hold", "limit": 10**7}):
            control.sendall(struct.pack("I", len(frame)) + frame.encode())
        while json.loads(answers.read(struct.unpack("I", answers.read(4))[0])) != {}:
            pass
        yield
