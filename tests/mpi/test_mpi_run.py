"""stoker-mpi run, under a real mpirun. A node is a cache directory, and so a mount, of its own."""

import contextlib
import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mpi_helpers import PATIENCE, complaint_of, report_of, run_alone, tree_of

from rig import MIB, make_file, stoker_program, wait_for
from rig.mounts import mount_table
from rig.mpi import MpiJob, stoker_mpi_program, stoker_mpi_run

# Commands and the test meet through files in $NOTES. A command ends with its test, which removes that.
PRELUDE = """
set -e
rank=$STOKER_NODE_RANK
await() { until test -e "$NOTES/$1"; do test -d "$NOTES"; sleep 0.05 || :; done; }
note() { echo "$2" >"$NOTES/.$rank" && mv "$NOTES/.$rank" "$NOTES/$1"; }
"""
COLLECTIVE = ("--in-place", "--writes", "collective")


@pytest.fixture
def notes(scratch):
    (scratch / "notes").mkdir()
    return scratch / "notes"


@pytest.fixture
def job(share, scratch, notes):
    def start(count, script, *flags, **env):
        caches = [scratch / f"cache{node}" for node in range(count)]
        command = ["sh", "-c", PRELUDE + script]
        return stoker_mpi_run(share.path, caches, *flags, command=command, env={"NOTES": str(notes), **env})

    return start


def read_note(notes, name):
    wait_for((notes / name).exists, name)
    return (notes / name).read_text().strip()


def has_processes(notes):
    """Whatever a job starts inherits $NOTES."""
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if os.fsencode(f"NOTES={notes}\0") in environ.read_bytes():
                return True
    return False


def stoker_mounts():
    return {entry.path for entry in mount_table() if entry.filesystem == "fuse.stoker"}


@pytest.mark.usefixtures("patient_peers")
def test_a_job_reads_in_place_saves_and_is_summed_up(job, share, notes):
    data = make_file(share.disk / "data.bin", 3 * MIB).read_bytes()
    script = f"""
        test "$STOKER_MOUNT $STOKER_NODE_COUNT $STOKER_FIRST_NODE" = "{share.path} 3 {socket.gethostname()}"
        test "$(findmnt -no FSTYPE {share.path} | tail -1)" = fuse.stoker
        cd {share.path}
        mkdir -p ckpt
        cat data.bin >ckpt/shard$rank
        note saved$rank
        if test $rank = 0; then await saved1; await saved2; echo whole >ckpt/ready; fi
    """
    share.set(trace=True)
    flags = (*COLLECTIVE, "--writers", 1, "--marker", "ready", "--bandwidth", "1G/s", "--json")
    report = report_of(job(3, script, *flags))
    shards = {f"shard{node}": data for node in range(3)}
    assert tree_of(share.disk / "ckpt") == {**shards, "ready": b"whole\n"}
    assert share.counters().peak_writers == 1
    assert (report["ranks"], report["bytes"], report["source_written_bytes"]) == (3, *[9 * MIB + 6] * 2)
    assert (report["source_read_bytes"], report["peer_read_bytes"]) == (3 * MIB, 6 * MIB)
    assert report["waited_most"]["node"] == socket.gethostname()

    share.reset()
    result = job(3, 'cat "$STOKER_MOUNT/data.bin" >/dev/null', "--read-only").finish()
    summary = r".*: 3 nodes read 0 B from the share, 0 B from peers and 9.0 MiB from disk, .* most.*\n"
    assert result.returncode == 0 and re.fullmatch(summary, result.stderr), result.stderr


def test_the_command_is_no_rank_and_has_all_processors(job, notes):
    script = 'note "env$rank" "$(env)"; note "cpus$rank" "$(nproc)"'
    unasked = {"OMPI_MCA_hwloc_base_binding_policy": None}
    report_of(job(1, script, "--json", **unasked))
    assert int(read_note(notes, "cpus0")) == len(os.sched_getaffinity(0))
    names = {line.partition("=")[0] for line in read_note(notes, "env0").splitlines()}
    assert not [name for name in names if re.match("PMIX?_(?!MCA)|OMPI_COMM|OMPI_MCA_ess", name)]
    assert "OMPI_MCA_btl" in names

    script += f"""; {sys.executable} -c 'from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1'"""
    report_of(job(2, script, "--json", OMPI_MCA_hwloc_base_binding_policy="hwthread:overload-allowed"))
    assert read_note(notes, "cpus0") == "1"


@pytest.mark.parametrize("to", ["mpirun", "ranks"])
def test_a_warning_comes_once_and_its_save_lands(job, share, notes, to):
    """mpirun signals each rank's process group, and Slurm may signal the rank alone."""
    script = """
        trap 'echo saved >>"$NOTES/warned$rank"; echo warned >"$STOKER_MOUNT/early$rank"' USR1
        trap 'echo ended >"$STOKER_MOUNT/late$rank"; exit 0' TERM
        note started$rank
        await never
    """
    with job(2, script, *COLLECTIVE, "--json") as running:
        for node in range(2):
            read_note(notes, f"started{node}")
        ranks = running.ranks().values()
        for pid in ranks if to == "ranks" else [running.process.pid]:
            os.kill(pid, signal.SIGUSR1)
        wait_for(lambda: {"early0", "early1"} <= tree_of(share.disk).keys(), "the save")
        for pid in ranks:
            os.kill(pid, signal.SIGTERM)
        report_of(running)
    assert [read_note(notes, f"warned{node}") for node in range(2)] == ["saved"] * 2
    assert tree_of(share.disk).keys() == {"early0", "early1", "late0", "late1"}


def test_a_node_that_has_ended_serves_on_and_the_first_failure_counts(job, share, notes):
    script = f"""
        if test $rank = 1; then
            note status "$({stoker_program()} status --json "$STOKER_MOUNT")"
            note pid $$
            exit 7
        fi
        await go
        echo late >"$STOKER_MOUNT/file$rank"
        await landed
        exit $((3 + rank))
    """
    with job(3, script, *COLLECTIVE, "--timeout", "8s") as running:
        pid = read_note(notes, "pid")
        wait_for(lambda: not os.path.exists(f"/proc/{pid}"), "the first command's end")
        os.kill(json.loads(read_note(notes, "status"))["pid"], signal.SIGKILL)
        (notes / "go").touch()
        wait_for(lambda: {"file0", "file2"} <= tree_of(share.disk).keys(), "a round")
        assert any("its command has failed with status 7" in line for line in running.process.stderr)
        (notes / "landed").touch()
        result = running.finish()
    assert result.returncode == 7
    assert (
        f"rank 1: {socket.gethostname()}: its command was the first to fail, with status 7" in result.stderr
    )


def test_no_command_starts_unless_all_have_mounted(share, scratch, notes):
    (scratch / "cache1").touch()
    ranks = [
        [
            *("env", f"SLURMD_NODENAME=gpu{node}", stoker_mpi_program(), "run", share.path),
            *(scratch / f"mnt{node}", "--cache-dir", scratch / f"cache{node}", "--", "touch", notes / "ran"),
        ]
        for node in range(3)
    ]
    assert re.match(f"stoker-mpi: rank 1: gpu1: {scratch}/cache1", complaint_of(MpiJob(ranks)))
    assert not (notes / "ran").exists()
    assert not [path for path in stoker_mounts() if path.is_relative_to(scratch)]


def test_a_mount_that_hangs_is_named_and_a_signal_ends_the_wait(share, scratch, notes):
    (share.disk / "sub").mkdir()
    share.set(hang="query")
    command = ["touch", notes / "ran"]
    with stoker_mpi_run(
        share.path / "sub", [scratch / "cache"], "--timeout", "1s", command=command
    ) as running:
        assert (
            f"rank 0: {socket.gethostname()}: it has not mounted after 1 s"
            in running.process.stderr.readline()
        )
        os.kill(running.ranks()[0], signal.SIGTERM)
        assert "signal 15 came before the command had started" in complaint_of(running)
    share.heal()
    assert not (notes / "ran").exists()


def test_two_ranks_on_one_node_are_refused(share, scratch, notes):
    job = stoker_mpi_run(share.path, [scratch / "cache"] * 2, command=["touch", notes / "ran"])
    assert "start one rank for each mount" in complaint_of(job, status=2)
    assert not (notes / "ran").exists()


def test_writes_that_cannot_land_fail_the_job_and_land_in_the_next(job, share, notes):
    share.set(write_errno=errno.ENOSPC)
    script = 'echo kept >"$STOKER_MOUNT/file$rank"; await told'
    with job(2, script, *COLLECTIVE, "--drain-timeout", "200ms") as running:
        assert any("No space left" in line for line in running.process.stderr)
        (notes / "told").touch()
        assert running.finish().returncode == 1
    share.heal()
    report_of(job(2, "true", *COLLECTIVE, "--json"))
    assert tree_of(share.disk) == {"file0": b"kept\n", "file1": b"kept\n"}


def test_a_killed_rank_leaves_nothing_behind_and_loses_nothing(share, job, notes):
    script = 'echo kept >"$STOKER_MOUNT/file$rank"; note saved$rank; await never'
    share.set(write_errno=errno.ENOSPC)
    with job(2, script, *COLLECTIVE, "--drain-timeout", "200ms") as running:
        for node in range(2):
            read_note(notes, f"saved{node}")
        assert has_processes(notes)
        os.kill(running.ranks()[1], signal.SIGKILL)
        assert running.process.wait(60) != 0
        wait_for(lambda: not has_processes(notes), "the end of the commands and daemons")
    share.heal()
    report_of(job(2, "true", *COLLECTIVE, "--json"))
    assert tree_of(share.disk) == {"file0": b"kept\n", "file1": b"kept\n"}


@pytest.mark.exhaustive
def test_a_stopped_rank_ends_the_job_only_once_the_commands_have(job, notes):
    script = "note started$rank; if test $rank = 0; then await go; note finished; fi; exit $((2 * rank))"
    with job(3, script, "--read-only", "--timeout", PATIENCE) as running:
        for node in range(3):
            read_note(notes, f"started{node}")
        os.kill(running.ranks()[1], signal.SIGSTOP)
        assert any(f"rank 1 has been silent for {PATIENCE} s" in line for line in running.process.stderr)
        with pytest.raises(subprocess.TimeoutExpired):
            running.process.wait(1.5 * PATIENCE)
        (notes / "go").touch()
        result = running.finish()
    assert (notes / "finished").exists()
    assert result.returncode == 4 and "rank 1 is still silent" in result.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--writers", "2"], 2, "needs a command after --; see `stoker-mpi run --help`"),
        (["--writer", "2", "--", "true"], 2, "--writer: unknown option"),
        (["--writes", "collective", "--marker", "a/b", "--", "true"], 2, "is not the name of a file"),
        (["--", "no-such-program", "--help", "--json"], 127, "no-such-program: cannot run"),
    ],
)
def test_mistakes(share, scratch, words, status, message):
    result = run_alone("run", share.path, scratch / "mnt", "--cache-dir", scratch / "cache", *words)
    assert (result.returncode, result.stdout) == (status, "") and message in result.stderr
    assert scratch / "mnt" not in stoker_mounts()
