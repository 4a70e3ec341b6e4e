"""mount, unmount, run and status: starting, sharing, ending, and refusing."""

import contextlib
import json
import mmap
import os
import random
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from helpers import await_cached, running, start_python
from rig import KIB, MIB, is_mounted, make_file, make_samples, stoker_program, wait_for
from stalls import unless_stalled

STATUS_KEYS = """pid source cache_bytes hit_bytes miss_bytes source_read_bytes prefetched_bytes
prefetch_unused_bytes evicted_bytes stall_seconds dirty_bytes oldest_dirty_seconds last_error open_files
requests classes patterns datasets"""


def has_ended(pid):
    try:
        return (
            "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
            and len(os.listdir(f"/proc/{pid}/task")) == 1
        )
    except OSError:
        return True


def status_of(stoker, path):
    return json.loads(stoker("status", path, "--json", check=True).stdout)


def test_version_help_and_wrong_usage(stoker):
    assert stoker("--version", check=True).stdout.startswith("stoker 0.")
    assert "--cache-size" in stoker("--help", check=True).stdout
    assert "--pin" in stoker("warm", "--help", check=True).stdout
    assert "--pin" in stoker("help", "warm", check=True).stdout
    assert stoker("status", "--json", "--prometheus").returncode == 2
    assert "'mount'" in stoker("munt").stderr
    for words in [], ["munt"], ["mount"], ["mount", "a", "b", "--nope"], ["run", "a"], ["status", "--nope"]:
        assert stoker(*words).returncode == 2


def test_background_mount_lets_go_of_the_callers_pipes(share, scratch, stoker):
    (share.disk / "file").write_text("content")
    path = scratch / "a, b\n"
    read_end, write_end = os.pipe()
    stoker("mount", f"{share.path}/", f"{path}/", pass_fds=[write_end], cwd=share.path, check=True)
    os.close(write_end)
    assert os.read(read_end, 1) == b""
    os.close(read_end)
    assert (path / "file").read_text() == "content"

    pid = status_of(stoker, path)["pid"]
    assert os.getsid(pid) != os.getsid(0)
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    stoker("unmount", f"{path}/", check=True)
    assert not is_mounted(path)
    wait_for(lambda: has_ended(pid), "the daemon to end")


def test_two_mounts_of_one_source_get_a_cache_each_and_keep_them(share, scratch, stoker):
    content = make_file(share.disk / "file.jpg", 100 * KIB).read_bytes()
    for expected_traffic in 2 * len(content), 0:
        share.reset()
        for name in "one", "two":
            stoker("mount", share.path, scratch / name, check=True)
            assert (scratch / name / "file.jpg").read_bytes() == content
        caches = {status_of(stoker, scratch / name)["cache_dir"] for name in ("one", "two")}
        assert len(caches) == 2
        for name in "one", "two":
            stoker("unmount", scratch / name, check=True)
        assert share.counters().bytes_read == expected_traffic


def test_default_cache_is_never_on_the_share_or_in_the_source(share, scratch, mount):
    (scratch / "source/tmp").mkdir(parents=True)
    (scratch / "local").mkdir()
    for unfit in share.path, scratch / "source/tmp":
        places = {"SLURM_TMPDIR": str(unfit), "TMPDIR": str(scratch / "local")}
        assert (
            mount(scratch / "source", cache=None, env=places)
            .status()["cache_dir"]
            .startswith(places["TMPDIR"])
        )


def test_unmount_refuses_while_busy_unless_lazy(share, mount, stoker):
    daemon = mount(share.path)
    fd = os.open(daemon.path, os.O_RDONLY)
    result = stoker("unmount", daemon.path)
    assert (result.returncode, "busy" in result.stderr, is_mounted(daemon.path)) == (1, True, True)
    stoker("unmount", "--lazy", daemon.path, check=True)
    assert daemon.process.wait(20) == 0
    os.close(fd)


def test_plain_umount_ends_the_daemon_and_keeps_the_cache(share, mount):
    make_file(share.disk / "file.jpg", 100 * KIB)
    first = mount(share.path)
    (first.path / "file.jpg").read_bytes()
    subprocess.run(["umount", first.path], check=True)
    assert first.process.wait(20) == 0
    assert mount(share.path, cache=first.cache).status()["cache_bytes"] == 100 * KIB


def test_status_table_and_json(share, mount, stoker):
    odd = "tr\033[2Jain\udcff"
    names = [name.replace("train", odd) for name in make_samples(share.disk, 100, 10 * KIB)]
    (share.disk / "train").rename(share.disk / odd)
    daemon = mount(share.path)
    for name in random.Random(0).sample(names, len(names)):
        (daemon.path / name).read_bytes()
    status = daemon.status()
    assert set(STATUS_KEYS.split()) <= set(status)
    assert (status["supervisor_pid"], status["source"]) == (daemon.pid, str(share.path))
    assert status["source_read_bytes"] == share.counters().bytes_read
    assert status["requests"]["open"] == 100
    table = stoker("status", daemon.path / "any/path/inside", check=True).stdout
    assert "Waiting" in table and "shuffle" in table and "tr\\x1b[2Jain\\xff" in table
    assert str(daemon.path) in stoker("status").stdout
    assert str(daemon.path) in stoker("status", prefix=["env", "STOKER_MOUNT="]).stdout
    assert json.loads(stoker("top", daemon.path, "--json", check=True).stdout)["pid"] == status["pid"]


REFUSALS = {
    "missing source": ("{s}/missing {s}/mnt", 1, "{s}/missing", "No such file"),
    "source is a file": ("{s}/source/file {s}/mnt", 1, "{s}/source/file", "Not a directory"),
    "mountpoint is a file": ("{s}/source {s}/plain", 1, "{s}/plain", "Not a directory"),
    "mountpoint has no parent": ("{s}/source {s}/no/mnt", 1, "{s}/no/mnt", "No such file"),
    "mountpoint below the source": ("{s}/source {s}/source/sub", 1, "{s}/source/sub", "inside the source"),
    "the same through a link": ("{s}/source {s}/link/sub", 1, "{s}/source/sub", "inside the source"),
    "mountpoint is Stoker's": ("{s}/source {s}/mount0", 1, "{s}/mount0", "busy"),
    "mountpoint is another mount": ("{s}/source {s}/share", 1, "{s}/share", "busy"),
    "cache in the source": (
        "{s}/source {s}/mnt --cache-dir {s}/link/c",
        1,
        "{s}/source/c",
        "inside the source",
    ),
    "cache in the mount": ("{s}/source {s}/mnt --cache-dir {s}/mnt/c", 1, "{s}/mnt/c", "inside the mount"),
    "cache named twice": ("{s}/source {s}/mnt --cache-dir {s}/c --cache-dir {s}/./c/", 2, "{s}/c", "twice"),
    "second cache is a file": (
        "{s}/source {s}/mnt --cache-dir {s}/cache0 --cache-dir {s}/plain",
        1,
        "{s}/plain",
        "Not a directory",
    ),
    "cache is a file": ("{s}/source {s}/mnt --cache-dir {s}/plain", 1, "{s}/plain", "Not a directory"),
    "size": ("{s}/source {s}/mnt --cache-size 12Q", 2, "--cache-size", "'12Q' is not a size"),
    "duration": ("{s}/source {s}/mnt --ttl=soon", 2, "--ttl", "'soon' is not a duration"),
}


@pytest.mark.parametrize("foreground", [(), ("--foreground",)], ids=["background", "foreground"])
def test_bad_input_gets_one_line_and_leaves_nothing(share, scratch, mount, stoker, foreground):
    make_file(scratch / "source/file", 1)
    (scratch / "source/sub").mkdir()
    (scratch / "plain").touch()
    (scratch / "link").symlink_to("source")
    mount(share.path)
    mounts = Path("/proc/self/mounts").read_text().count(str(scratch))
    for case, (words, status, subject, cause) in REFUSALS.items():
        result = stoker("mount", *words.format(s=scratch).split(), *foreground)
        assert (result.returncode, result.stderr.count("\n")) == (status, 1), (case, result.stderr)
        assert subject.format(s=scratch) in result.stderr and cause in result.stderr, (case, result.stderr)
        assert Path("/proc/self/mounts").read_text().count(str(scratch)) == mounts, case
    assert sorted(os.listdir(scratch / "source")) == ["file", "sub"]
    assert not (scratch / "mnt").exists()


def test_a_relative_mountpoint_needs_a_working_directory(share, scratch, stoker):
    (scratch / "gone").mkdir()
    without_one = ["sh", "-ec", 'cd "$0"; rmdir "$0"; exec "$@"', scratch / "gone"]
    relative = (scratch / "mnt").relative_to("/")
    result = stoker("mount", share.path, relative, prefix=without_one)
    assert (result.returncode, result.stderr) == (1, f"stoker: {relative}: the working directory has gone\n")


def test_an_interrupted_wait_for_the_source_mounts_nothing_later(scratch):
    def waiters():
        count = 0
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                count += os.fsencode(scratch / "late") in (process / "cmdline").read_bytes()
        return count

    words = [stoker_program(), "mount", scratch / "late", scratch / "mnt", "--wait-for-source", "40s"]
    with running(subprocess.Popen(words)):
        wait_for(lambda: waiters() > 1, "the daemon to start")
    wait_for(lambda: not waiters(), "the daemon to give up", 30)


def test_doctor_names_the_disk_that_a_mount_would_take(scratch, stoker):
    (scratch / "ram").mkdir()
    subprocess.run(["mount", "-t", "ramfs", "none", scratch / "ram"], check=True)
    result = stoker("doctor", "--json", prefix=["env", f"SLURM_TMPDIR={scratch / 'ram'}"])
    findings = {check["name"]: check["finding"] for check in json.loads(result.stdout)["checks"]}
    assert findings["cache-disk"].startswith((os.environ["TMPDIR"], "/var/tmp"))


# Crashes

READ_FOR_EVER = """
import os, random, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
while True:
    os.pread(fd, 300000, random.randrange(30 << 20))
    if random.random() < 0.02:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
"""


@pytest.mark.parametrize("covers_source", [False, True])
def test_kill_9_frees_readers_and_the_next_mount_clears_up(scratch, stoker, covers_source):
    content = make_file(scratch / "source/model.safetensors", 32 * MIB).read_bytes()
    path = scratch / ("source" if covers_source else "mnt")
    for round_ in range(6):
        flags = ["--read-only", "--no-restart", "--cache-dir", scratch / "cache"]
        stoker("mount", scratch / "source", path, *flags, check=True)
        assert (path / "model.safetensors").read_bytes() == content
        readers = [
            start_python(READ_FOR_EVER, path / "model.safetensors", stderr=subprocess.DEVNULL)
            for _ in range(3)
        ]
        time.sleep(0.1 + 0.05 * round_)
        os.kill(status_of(stoker, path)["pid"], signal.SIGKILL)
        for reader in readers:
            reader.communicate(timeout=30)
    assert "died" in stoker("status", path).stderr
    stoker("unmount", path, check=True)
    assert not is_mounted(path)


def test_a_mount_may_follow_a_kill_of_the_supervisor_at_once(scratch, stoker):
    content = make_file(scratch / "source/file", KIB).read_bytes()
    path = scratch / "mnt"
    for round_ in range(10):
        if round_:
            os.kill(status_of(stoker, path)["supervisor_pid"], signal.SIGKILL)
        stoker("mount", scratch / "source", path, "--cache-dir", scratch / "cache", check=True)
        assert (path / "file").read_bytes() == content
    stoker("unmount", path, check=True)
    assert not is_mounted(path)


def test_a_killed_supervisors_mount_is_dead_though_the_share_holds_its_server(share, mount, stoker):
    make_file(share.disk / "file", KIB)
    daemon = mount(share.path)
    server = daemon.status()["pid"]
    make_file(share.disk / "first", KIB)
    (daemon.path / "first").read_bytes()  # a mount's first read is buffered, and a kill would end that
    share.set(hang="reads")
    with running(subprocess.Popen(["cat", daemon.path / "file"], stderr=subprocess.DEVNULL)):
        wait_for(lambda: share.counters().held_calls, "the read to hang")
        os.kill(share.pid, signal.SIGSTOP)  # or it would answer the kernel's interrupt
        try:
            os.waitid(os.P_PID, share.pid, os.WSTOPPED)
            daemon.kill()
            assert "died" in stoker("status", daemon.path).stderr
            stoker("unmount", daemon.path, check=True)
            assert not is_mounted(daemon.path) and not has_ended(server)
        finally:
            os.kill(share.pid, signal.SIGCONT)


def test_kill_9_while_a_push_waits_for_a_read_that_hangs(share, mount):
    make_file(share.disk / "model.safetensors", 32 * MIB)
    daemon = mount(share.path, "--read-only")
    path = daemon.path / "model.safetensors"
    assert path.exists()
    share.set(hang="reads")
    with running(
        start_python("import sys; open(sys.argv[1], 'rb').read()", path, stderr=subprocess.DEVNULL)
    ) as reader:
        wait_for(lambda: share.counters().held_calls, "the read to hang")
        with running(subprocess.Popen([stoker_program(), "evict", path], stderr=subprocess.DEVNULL)):
            time.sleep(0.3)
            daemon.kill()
            assert reader.wait(30) == 1
    assert has_ended(daemon.pid)


def test_cache_survives_kill_9(share, mount):
    content = make_file(share.disk / "file.tar", 3 * MIB).read_bytes()
    first = mount(share.path)
    (first.path / "file.tar").read_bytes()
    await_cached(first.path / "file.tar")
    time.sleep(2.5)  # the catalog is saved each second
    first.kill()
    share.reset()
    assert (mount(share.path, path=first.path, cache=first.cache).path / "file.tar").read_bytes() == content
    with unless_stalled():
        assert share.counters().bytes_read == 0


# stoker run


def test_run_passes_on_output_and_status_and_cleans_up(share, stoker):
    (share.disk / "file").write_text("content\n")
    result = stoker(
        "run", share.path, "--", "sh", "-c", 'cat "$STOKER_MOUNT/file"; echo "$STOKER_MOUNT"; exit 7'
    )
    content, mountpoint = result.stdout.splitlines()
    assert (result.returncode, content) == (7, "content")
    assert result.stderr.startswith("stoker: read 8 B from the source")
    assert not os.path.exists(mountpoint)
    assert stoker("run", share.path, "--", "no-such-program").returncode == 127
    assert stoker("run", share.path, "--", "sh", "-c", "kill -9 $$").returncode == 128 + 9


def test_run_over_the_source_takes_the_working_directory_along(scratch, stoker):
    make_file(scratch / "data/file.jpg", KIB)
    result = stoker("run", ".", ".", "--", "cksum", "file.jpg", cwd=scratch / "data", check=True)
    assert not is_mounted(scratch / "data")
    assert "read 1.0 KiB" in result.stderr


RANK = """
import json, os, pathlib, random, subprocess, sys, time
meeting, stoker = pathlib.Path(sys.argv[1]), sys.argv[2]
(meeting / str(os.getpid())).touch()
while len(os.listdir(meeting)) < 8:
    time.sleep(0.01)
paths = list(pathlib.Path(os.environ["STOKER_MOUNT"]).rglob("*.jpg"))
random.shuffle(paths)
print(sum(len(path.read_bytes()) for path in paths))
print(json.loads(subprocess.check_output([stoker, "status", "--json"]))["pid"])
"""


@pytest.mark.concurrent
def test_eight_ranks_share_one_daemon_and_read_the_data_once(share, scratch, stoker):
    size = sum((share.disk / name).stat().st_size for name in make_samples(share.disk, 200, 30 * KIB))
    (scratch / "meeting").mkdir()
    command = "--", sys.executable, "-c", RANK, scratch / "meeting", stoker_program()
    with ThreadPoolExecutor(8) as pool:
        spellings = [(share.path, "--ttl", "5m"), (f"{share.path}/", "--ttl=300")] * 4
        outputs = set(pool.map(lambda words: stoker("run", *words, *command, check=True).stdout, spellings))
    assert len(outputs) == 1
    total, pid = map(int, outputs.pop().split())
    assert total == size == share.counters().bytes_read
    wait_for(lambda: has_ended(pid), "the daemon to end with its last user")


@pytest.mark.concurrent
def test_runs_that_come_and_go_never_lose_the_mount(share, stoker):
    (share.disk / "file").write_text("content")

    def run(_):
        return stoker("run", share.path, "--", "sh", "-c", 'cat "$STOKER_MOUNT/file"', check=True).stdout

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(run, range(24))) == {"content"}


SAVER = "trap 'sleep 0.3; cat \"$STOKER_MOUNT/file\"; exit 3' TERM; echo $$; while :; do sleep 0.05; done"


@pytest.mark.parametrize("ending", ["scheduler signals everything", "run is killed"])
def test_mount_lasts_as_long_as_the_command(share, scratch, stoker, ending):
    (share.disk / "file").write_text("saved")
    words = [stoker_program(), "run", share.path, scratch / "mnt", "--", "sh", "-c", SAVER]
    with running(subprocess.Popen(words, stdout=subprocess.PIPE, text=True)) as run:
        command = int(run.stdout.readline())
        assert "busy" in stoker("run", share.path, scratch / "mnt", "--read-only", "--", "true").stderr
        if ending == "run is killed":
            run.kill()
            os.kill(command, signal.SIGTERM)
        else:
            os.kill(status_of(stoker, scratch / "mnt")["pid"], signal.SIGTERM)
            run.terminate()
            assert run.wait(30) == 3
        assert run.stdout.read() == "saved"
    wait_for(lambda: not is_mounted(scratch / "mnt"), "the mount to end")


def test_the_debug_log_has_each_request_and_its_reply(share, mount):
    (share.disk / "file").write_text("content")
    daemon = mount(share.path, "--log-level", "debug", "--no-prefetch")
    assert (daemon.path / "file").read_text() == "content"
    assert not (daemon.path / "absent").exists()
    daemon.stop()
    replies = dict(re.findall(r"reply: (\d+) (.*)", daemon.stderr))
    asked = {
        what: replies.get(number) for number, what in re.findall(r"request: (\d+) (.*), by ", daemon.stderr)
    }
    assert asked["lookup of node 1, absent"] == "No such file or directory"
    node = asked["lookup of node 1, file"]
    assert asked[f"read of {node}, {mmap.PAGESIZE} bytes at 0"] == "7 bytes"
