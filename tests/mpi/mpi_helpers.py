import json
import subprocess

from rig.mpi import mpi_environment, stoker_mpi_program


def report_of(job):
    result = job.finish()
    assert result.returncode == 0, result.stderr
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
