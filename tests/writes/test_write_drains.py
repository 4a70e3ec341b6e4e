"""Every orderly end of a mount sends what is staged, or fails in bounded time and says what is left."""

import contextlib
import errno
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from writing import files_in, has_ended

from helpers import running
from rig import MIB, is_mounted, make_file, stoker_program, wait_for

each_ending = pytest.mark.parametrize("ending", ["unmount", "umount", "SIGTERM"])


def end(node, ending, stoker):
    """Returns the exit status and the words of whoever reports on that kind of end."""
    if ending == "unmount":
        result = stoker("unmount", node.path)
        return result.returncode, result.stdout + result.stderr
    if ending == "umount":
        subprocess.run(["umount", node.path], check=True)
    else:
        node.daemon.process.terminate()
    return node.daemon.process.wait(60), node.daemon.stderr


@each_ending
def test_an_end_drains(back, stoker, ending):
    back.share.set(bandwidth=8 * MIB)
    content = make_file(back.path / "model.pt", 4 * MIB).read_bytes()
    (back.path / "_SUCCESS").touch()
    assert end(back, ending, stoker)[0] == 0
    assert files_in(back.disk) == {"model.pt": content, "_SUCCESS": b""}
    assert not is_mounted(back.path)


def test_a_drain_outlasts_a_passing_fault(back, stoker):
    back.share.set(hang="write")
    (back.path / "model.pt").write_bytes(b"data")
    back.share.fail_call(1, errno.EIO, calls="rename")
    back.daemon.process.terminate()
    back.share.set(hang=False)
    assert back.daemon.process.wait(60) == 0
    assert files_in(back.disk) == {"model.pt": b"data"}


@each_ending
@pytest.mark.parametrize("fault", [{"write_errno": errno.ENOSPC}, {"hang": "write"}], ids=["full", "hung"])
def test_an_end_that_cannot_drain_fails_and_keeps_the_data(start_node, stoker, ending, fault):
    # LeakSanitizer stops every thread at exit, and would wait for the one that the share holds.
    env = {"ASAN_OPTIONS": os.environ["ASAN_OPTIONS"] + ":detect_leaks=0"} if "hang" in fault else {}
    node = start_node("back", "--drain-timeout", "0.5", env=env)
    node.share.set(**fault)
    for name in "model.pt", "_SUCCESS":
        (node.path / name).write_bytes(b"data")
    status, words = end(node, ending, stoker)
    assert status == 1
    assert "model.pt" in words and "_SUCCESS" in words

    node.crash()
    node.share.heal()
    node.start()
    node.sync()
    assert files_in(node.disk) == {"model.pt": b"data", "_SUCCESS": b"data"}


def test_sigterm_keeps_what_an_open_log_was_given(back):
    log = os.open(back.path / "train.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(log, b"last words\n")
    assert back.daemon.stop() == 0
    with contextlib.suppress(OSError):
        os.close(log)
    assert files_in(back.disk) == {"train.log": b"last words\n"}


def run_words(share, scratch, script, *flags):
    flags = ["--writes", "back", "--cache-dir", scratch / "cache", *flags]
    return ["run", share.path, scratch / "mount", *flags, "--", "sh", "-c", f'cd "$STOKER_MOUNT"; {script}']


@pytest.fixture
def scratch(scratch):
    (scratch / "mount").mkdir()
    return scratch


@pytest.mark.parametrize("status", [0, 3])
def test_run_drains_however_its_command_ends(share, scratch, stoker, status):
    share.set(bandwidth=8 * MIB)
    result = stoker(*run_words(share, scratch, f"head -c 4M /dev/zero > model.pt; exit {status}"))
    assert result.returncode == status
    assert files_in(share.disk) == {"model.pt": bytes(4 * MIB)}


def test_run_fails_when_it_cannot_drain_and_the_next_run_finishes(share, scratch, stoker):
    share.set(write_errno=errno.EDQUOT)
    result = stoker(*run_words(share, scratch, "echo data > model.pt", "--drain-timeout", "0.5"))
    assert result.returncode == 1
    assert "model.pt" in result.stderr
    share.heal()
    assert stoker(*run_words(share, scratch, "cat model.pt"), check=True).stdout == "data\n"
    assert files_in(share.disk) == {"model.pt": b"data\n"}


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def family_of(server):
    """The serving process, and whichever of Stoker's own processes stand above it."""
    pids = [server]
    with contextlib.suppress(OSError):
        while os.path.samefile(f"/proc/{parent_of(pids[-1])}/exe", stoker_program()):
            pids.append(parent_of(pids[-1]))
    return pids


def test_run_keeps_the_mount_for_a_last_save_when_every_process_is_signalled(share, scratch, stoker):
    saver = "trap 'sleep 0.5; echo last > model.pt; exit 0' TERM; echo $$; while :; do sleep 0.05; done"
    command = [stoker_program(), *run_words(share, scratch, saver)]
    with running(subprocess.Popen(command, stdout=subprocess.PIPE)) as run:
        shell = int(run.stdout.readline())
        server = json.loads(stoker("status", scratch / "mount", "--json").stdout)["pid"]
        everybody = {run.pid, shell, *family_of(server)}
        for pid in everybody:
            os.kill(pid, signal.SIGTERM)
        assert run.wait(60) == 0
    assert files_in(share.disk) == {"model.pt": b"last\n"}
    wait_for(lambda: all(map(has_ended, everybody)), "every process to end")
