"""The serving process dies, and the mount goes on."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from servicing import crash, status_at

from helpers import both_modes, drop_pages, running, start_python
from rig import KIB, MIB, is_mounted, make_file, make_samples, stoker_program, wait_for
from stalls import unless_stalled

AT_FDCWD, RENAME_EXCHANGE = -100, 2


def keep_reading(root, contents, seed, stop):
    order = random.Random(seed)
    while not stop.is_set():
        name = order.choice(list(contents))
        assert (root / name).read_bytes() == contents[name]
        assert os.path.basename(name) in os.listdir((root / name).parent)
        drop_pages(root / name)


@pytest.mark.concurrent
@both_modes
def test_readers_get_no_error_and_no_wrong_byte(share, mount, mode):
    names = [*make_samples(share.disk, 200, 20 * KIB), "model.safetensors"]
    make_file(share.disk / "model.safetensors", 8 * MIB)
    contents = {name: (share.disk / name).read_bytes() for name in names}
    daemon = mount(share.path, *mode, "--cache-size", "6M")
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(keep_reading, daemon.path, contents, seed, stop) for seed in range(4)]
        try:
            for round_ in range(12):
                time.sleep(0.005 * round_)
                status = crash(daemon.path)
        finally:
            stop.set()
    for reader in readers:
        reader.result()
    assert (status["restarts"], status["survival"], status["supervisor_pid"]) == (12, "full", daemon.pid)


@both_modes
def test_open_files_maps_and_directories_carry_on(share, mount, mode):
    content = make_file(share.disk / "dir/table.npy", 4 * MIB).read_bytes()
    for index in range(1500):
        (share.disk / f"dir/{index:040}").touch()
    root = mount(share.path, *mode, "--no-prefetch").path
    with (root / "dir/table.npy").open("rb") as file, os.scandir(root / "dir") as listing:
        mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        names = [next(listing).name]
        inode = os.fstat(file.fileno()).st_ino
        crash(root)
        assert mapped[3 * MIB :] == content[3 * MIB :]
        assert file.read() == content
        assert sorted(names + [entry.name for entry in listing]) == sorted(os.listdir(share.disk / "dir"))
        assert (root / "dir/table.npy").stat().st_ino == inode
        mapped.close()


def test_a_listing_that_cannot_be_continued_fails_and_skips_nothing(share, mount):
    for index in range(1500):
        (share.disk / f"{index:040}").touch()
    share.set(cache_seconds=0)
    root = mount(share.path).path
    with os.scandir(root) as listing:
        (share.disk / next(listing).name).unlink()
        crash(root)
        with pytest.raises(OSError, match="Stale"):
            list(listing)


READ = "import sys; print(len(open(sys.argv[1], 'rb').read()))"


def test_a_push_that_is_stuck_behind_a_read_does_not_hold_up_the_successor(share, mount):
    make_file(share.disk / "model.safetensors", 32 * MIB)
    daemon = mount(share.path, "--read-only")
    path = daemon.path / "model.safetensors"
    assert path.exists()
    share.set(hang="reads")
    with running(start_python(READ, path)) as reader:
        wait_for(lambda: share.counters().held_calls, "the read to hang")
        with running(subprocess.Popen([stoker_program(), "evict", path])) as evict:
            time.sleep(0.3)
            crash(daemon.path)
            share.heal()
            assert reader.stdout.read() == f"{32 * MIB}\n"
            assert evict.wait(30) == 0


def test_without_a_probe_calls_in_flight_fail_and_the_mount_goes_on(share, mount):
    share.set(cache_seconds=0)
    root = mount(share.path, env={"STOKER_NO_PROBE": "1"}).path
    (share.disk / "file").write_text("content")
    share.set(hang="all")
    with ThreadPoolExecutor() as pool:
        lookup = pool.submit(os.stat, root / "file")
        wait_for(lambda: share.counters().held_calls, "the lookup to hang")
        assert crash(root)["survival"] == "partial"
        share.heal()
        assert lookup.exception().errno == errno.EIO
    assert (root / "file").read_text() == "content"


@pytest.mark.concurrent
def test_lookups_wait_side_by_side_and_outlive_several_processes(share, mount):
    share.set(cache_seconds=0)
    root = mount(share.path).path
    for size in range(16):
        make_file(share.disk / f"{size}.bin", size)
    share.set(hang="all")
    with ThreadPoolExecutor(16) as pool:
        try:
            sizes = [pool.submit(os.path.getsize, root / f"{size}.bin") for size in range(16)]
            for _ in range(3):
                wait_for(lambda: status_at(root)["waiting_requests"] == 16, "all the lookups to wait")
                crash(root)
        finally:
            share.heal()
        assert [size.result() for size in sizes] == list(range(16))


WRITE_ALL = """
import os, random, sys
from concurrent.futures import ThreadPoolExecutor
files = [os.open(path, os.O_WRONLY | os.O_SYNC) for path in sys.argv[1:]]
contents = [random.Random(size).randbytes(size) for size in map(os.path.getsize, sys.argv[1:])]
print(flush=True)
input()
print(sum(ThreadPoolExecutor(len(files)).map(os.write, files, contents)))
"""


@pytest.mark.concurrent
def test_writes_of_every_size_outlive_two_processes(share, mount):
    sizes = [1, 200, 4 * KIB, 60 * KIB, 200 * KIB, *range(400 * KIB, 400 * KIB + 6)]
    for size in sizes:
        (share.disk / str(size)).write_bytes(bytes(size))
    root = mount(share.path).path
    paths = [root / str(size) for size in sizes]
    with running(start_python(WRITE_ALL, *paths, stdin=subprocess.PIPE)) as writer:
        writer.stdout.readline()
        share.set(hang="changes")
        try:
            print(file=writer.stdin, flush=True)
            for _ in range(2):
                wait_for(lambda: status_at(root)["waiting_requests"] == len(sizes), "all the writes to wait")
                crash(root)
        finally:
            share.heal()
        assert writer.stdout.read() == f"{sum(sizes)}\n"
    for size in sizes:
        assert (share.disk / str(size)).read_bytes() == random.Random(size).randbytes(size)


def test_a_caller_that_is_killed_just_before_a_crash_is_freed(share, mount):
    (share.disk / "file").write_text("content")
    share.set(cache_seconds=0)
    root = mount(share.path).path
    share.set(hang="all")
    try:
        with running(start_python(READ, root / "file")) as reader:
            wait_for(lambda: status_at(root)["waiting_requests"], "the open to hang")
            pid = status_at(root)["pid"]
            reader.kill()
            time.sleep(0.01)  # for its interrupt to be read; the watcher takes longer to answer
            os.kill(pid, signal.SIGKILL)
            assert reader.wait(30) == -signal.SIGKILL
    finally:
        share.heal()


def test_an_open_in_flight_leaves_nothing_open_on_the_share(share, mount):
    make_file(share.disk / "step/model.pt", 100)
    share.set(silly_rename=True)
    root = mount(share.path).path
    with (root / "step/model.pt").open("rb") as first:
        share.set(hang="all")
        try:
            with running(start_python(READ, f"/proc/{os.getpid()}/fd/{first.fileno()}")) as reader:
                wait_for(
                    lambda: (status_at(root)["waiting_for"] or {}).get("operation") == "open", "the open"
                )
                crash(root)
                share.heal()
                assert reader.stdout.read() == "100\n"
        finally:
            share.heal()
    (root / "step/model.pt").unlink()
    wait_for(lambda: not os.listdir(share.disk / "step"), "the share to let the file go")


def test_a_wait_for_a_lock_goes_on_through_a_crash(scratch, mount):
    path = make_file(scratch / "source/state.db", 100)
    root = mount(path.parent).path
    with (root / path.name).open("rb") as waiter, ThreadPoolExecutor() as pool:
        with path.open("rb") as holder:
            fcntl.flock(holder, fcntl.LOCK_EX)
            locking = pool.submit(fcntl.flock, waiter, fcntl.LOCK_EX)
            for _ in range(2):
                wait_for(lambda: status_at(root)["requests"]["setlkw"] == 1, "the wait to begin")
                crash(root)
            assert not locking.done()
        locking.result()
        assert is_locked(path, "flock")


def is_locked(path, lock):
    code = f"import fcntl, sys; fcntl.{lock}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return start_python(code, path, stderr=subprocess.DEVNULL).wait(30) != 0


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_locks_are_kept_on_the_source_until_their_holder_closes(scratch, mount, lock):
    path = make_file(scratch / "source/state.db", 100)
    root = mount(path.parent).path
    with (root / path.name).open("rb") as file:
        getattr(fcntl, lock)(file, fcntl.LOCK_SH)
        crash(root)
        crash(root)
        assert is_locked(path, lock)
    wait_for(lambda: not is_locked(path, lock), "the lock to end")


def test_no_other_daemon_gets_the_cache_and_it_stays_warm(share, mount, stoker):
    make_file(share.disk / "file.tar", 3 * MIB)
    daemon = mount(share.path)
    stoker("warm", daemon.path, check=True)
    stoker("reload", daemon.path, check=True)
    crash(daemon.path)
    assert mount(share.path, cache=daemon.cache).status()["cache_bytes"] == 0
    share.reset()
    assert len((daemon.path / "file.tar").read_bytes()) == 3 * MIB
    assert share.counters().bytes_read == 0


def test_a_cache_disk_that_has_failed_does_not_stop_a_restart(share, mount, scratch):
    (share.disk / "file").write_text("content")
    daemon = mount(share.path, cache=scratch / "ssd/cache")
    (scratch / "ssd").rename(scratch / "gone")
    (scratch / "ssd").touch()
    assert crash(daemon.path)["cache_dir"] is None
    assert (daemon.path / "file").read_text() == "content"


def test_a_run_keeps_its_mount_through_a_crash_and_still_ends_it(share, stoker, scratch):
    (share.disk / "file").write_text("content\n")
    script = f"""
        kill -9 $({stoker_program()} status --json | sed 's/.*"pid": \\([0-9]*\\).*/\\1/')
        cat "$STOKER_MOUNT/file"
    """
    result = stoker("run", share.path, scratch / "mnt", "--", "sh", "-ec", script)
    assert (result.returncode, result.stdout) == (0, "content\n")
    assert not is_mounted(scratch / "mnt")


def test_a_crash_loop_ends_in_a_clear_failure(share, mount):
    daemon = mount(share.path, prefix=["prlimit", "--core=0"], env={"ASAN_OPTIONS": "", "TSAN_OPTIONS": ""})
    for _ in range(4):
        assert "signal 31" in crash(daemon.path, signal.SIGSYS)["last_crash"]
    daemon.killed = True
    os.kill(status_at(daemon.path)["pid"], signal.SIGSYS)
    assert daemon.process.wait(30) == 1
    assert "5 failures in a row" in daemon.stderr
    with pytest.raises(OSError, match=r"not connected|connection abort"):
        os.listdir(daemon.path)


def test_a_process_that_hangs_is_replaced_but_a_share_that_hangs_is_waited_for(share, mount):
    (share.disk / "file").write_text("content")
    root = mount(share.path, env={"WATCHDOG_USEC": "2000000"}).path
    share.set(hang="all")
    with running(start_python(READ, root / "file")) as reader:
        wait_for(lambda: share.counters().held_calls, "the read to hang")
        time.sleep(3)
        with unless_stalled():
            assert status_at(root)["restarts"] == 0
        os.kill(status_at(root)["pid"], signal.SIGSTOP)
        share.heal()
        assert reader.stdout.read() == "7\n"
    assert "hung" in status_at(root)["last_crash"]


# stoker reload


def install(program, content):
    program.with_suffix(".new").write_bytes(content)
    program.with_suffix(".new").chmod(0o755)
    program.with_suffix(".new").replace(program)


def test_an_upgrade_takes_over_and_a_broken_one_changes_nothing(share, mount, stoker, scratch, monkeypatch):
    content = make_file(share.disk / "file.tar", MIB).read_bytes()
    program = scratch / "stoker"
    shutil.copy(stoker_program(), program)
    with monkeypatch.context() as patch:
        patch.setenv("STOKER", str(program))
        root = mount(share.path).path

    def runs():
        return os.stat(f"/proc/{status_at(root)['pid']}/exe").st_ino

    with (root / "file.tar").open("rb") as file:
        install(program, stoker_program().read_bytes())
        assert runs() != program.stat().st_ino
        stoker("reload", root, check=True)
        upgraded = program.stat().st_ino
        assert runs() == upgraded

        install(program, b"half a download")
        for _ in range(6):  # more than a crash loop is allowed
            result = stoker("reload", root)
            assert result.returncode == 1
            assert "nothing was changed" in result.stderr
        crash(root)
        assert runs() == upgraded
        assert file.read() == content


def test_a_release_that_cannot_take_over_tells_the_supervisor(stoker, scratch):
    unfit, text_offset = 4, 88
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs, (scratch / "handoff").open("w+b", 0) as handoff:
        handoff.write(struct.pack("Iiii", 1, theirs.fileno(), -1, -1))
        passed = [handoff.fileno(), theirs.fileno()]
        assert stoker("serve", handoff.fileno(), "/", pass_fds=passed).returncode == 1
        message = ours.recv(4 * KIB)
    assert struct.unpack_from("Q", message) == (unfit,)
    assert message[text_offset:].endswith(b"unmount it, and mount it again")
    assert message[text_offset:].startswith(b"the installed release ")


def test_reload_applies_a_good_config_and_keeps_the_old_for_a_bad(share, mount, stoker, scratch):
    config = scratch / "node.conf"
    config.write_text("cache-size = 8M\n")
    root = mount(share.path, "--config", config).path
    config.write_bytes(b'\xef\xbb\xbf cache-size="16M"\r\n')
    stoker("reload", root, check=True)
    assert status_at(root)["cache_limit_bytes"] == 16 * MIB

    for text, complaint in [
        ("\ncache-sise = 32M\n", "node.conf:2: cache-sise: unknown option; the nearest is 'cache-size'"),
        ("cache-size = 32M\nread-only\n", "read-only: cannot change while it is mounted"),
    ]:
        config.write_text(text)
        result = stoker("reload", root)
        assert result.returncode == 1
        assert complaint in result.stderr
    assert crash(root)["cache_limit_bytes"] == 16 * MIB


def test_reload_keeps_a_config_that_came_through_a_pipe(share, stoker, scratch):
    stoker(
        "mount", share.path, scratch / "mnt", "--config", "/dev/stdin", input="cache-size = 8M", check=True
    )
    stoker("reload", scratch / "mnt", check=True)
    assert status_at(scratch / "mnt")["cache_limit_bytes"] == 8 * MIB
    stoker("unmount", scratch / "mnt", check=True)


def test_reload_fails_no_call_even_without_a_probe(share, mount, stoker):
    contents = {name: (share.disk / name).read_bytes() for name in make_samples(share.disk, 50, 10 * KIB)}
    root = mount(share.path, env={"STOKER_NO_PROBE": "1"}).path
    stop, longest = threading.Event(), 0
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(keep_reading, root, contents, 0, stop)
        try:
            for _ in range(20):  # some come while the requests from the last are being replayed
                began = time.monotonic()
                stoker("reload", root, check=True)
                longest = max(longest, time.monotonic() - began)
        finally:
            stop.set()
    # A reload waits 1.5 s for a quiet moment.
    with unless_stalled(OSError) if longest > 1.5 else contextlib.nullcontext():
        reader.result()


def test_a_reload_that_waits_for_a_commit_holds_up_no_reader(share, mount, stoker, scratch):
    (share.disk / "file").write_text("content")
    np.save(scratch / "emb.npy", np.zeros(4, "u1"))
    stoker("import", scratch / "emb.npy", share.disk / "store", check=True)
    root = mount(share.path).path
    share.set(hang="changes")
    try:
        with (root / "store/emb.npy").open("r+b") as view:
            view.seek(-1, os.SEEK_END)
            view.write(b"x")
        wait_for(lambda: share.counters().held_calls, "the commit to hang")
        with running(subprocess.Popen([stoker_program(), "reload", root])) as reload:
            with pytest.raises(subprocess.TimeoutExpired):
                reload.wait(0.3)
            assert subprocess.check_output(["cat", root / "file"], timeout=20) == b"content"
            share.heal()
            assert reload.wait(30) == 0
    finally:
        share.heal()
    assert np.load(root / "store/emb.npy")[-1] == ord("x")


# Writing through


def test_writers_carry_on_with_files_that_could_not_be_opened_again(share, mount):
    root = mount(share.path).path
    with (root / "log.txt").open("ab", 0) as log, (root / "gone").open("w+b", 0) as gone:
        log.write(b"one\n")
        gone.write(b"only here")
        (root / "gone").unlink()
        crash(root)
        log.write(b"two\n")
        gone.write(b", still")
        drop_pages(f"/proc/self/fd/{gone.fileno()}")
        assert os.pread(gone.fileno(), 100, 0) == b"only here, still"
    assert (share.disk / "log.txt").read_bytes() == (root / "log.txt").read_bytes() == b"one\ntwo\n"


CHANGE = """
import os, sys
os.chdir(sys.argv[1])
fd = os.open("a", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
print(flush=True)
input()
try:
    eval(sys.argv[2])
except OSError as error:
    print(error.errno)
"""


@pytest.mark.parametrize("change", ["os.write(fd, b'x')", "os.rename('a', 'b')"])
def test_a_change_in_flight_fails_and_is_not_made_twice(share, mount, change):
    root = mount(share.path).path
    with running(start_python(CHANGE, root, change, stdin=subprocess.PIPE)) as changer:
        changer.stdout.readline()
        share.set(hang="changes")
        print(file=changer.stdin, flush=True)
        wait_for(lambda: share.counters().held_calls, "the change to hang")
        crash(root)
        share.heal()
        assert changer.stdout.read() == f"{errno.EIO}\n"
    assert [path.read_bytes() for path in share.disk.iterdir()] in ([b""], [b"x"])


def test_a_command_is_asked_again_while_the_share_keeps_the_dead_process_from_exiting(share, mount):
    make_file(share.disk / "data/file.tar", KIB)
    root = mount(share.path).path
    with running(start_python(CHANGE, root, "0", stdin=subprocess.PIPE)) as writer:
        writer.stdout.readline()
        share.set(hang=("close", "query"))
        with running(subprocess.Popen([stoker_program(), "refresh", root / "data"])) as refresh:
            wait_for(lambda: share.counters().held_calls, "the refresh to hang")
            crash(root)
            share.set(hang=("close",))
            try:
                assert refresh.wait(30) == 0
            finally:
                share.heal()


def test_an_exchange_in_flight_is_not_undone_by_a_second(share, mount):
    for name in "ab":
        make_file(share.disk / name / "file", 1)
    root = mount(share.path, "--writes", "back").path
    paths = [bytes(root / name / "file") for name in "ab"]
    libc = ctypes.CDLL(None, use_errno=True)

    def exchange():
        return libc.renameat2(AT_FDCWD, paths[0], AT_FDCWD, paths[1], RENAME_EXCHANGE), ctypes.get_errno()

    share.set(hang="changes")
    with ThreadPoolExecutor() as pool:
        try:
            outcome = pool.submit(exchange)
            wait_for(lambda: share.counters().held_calls, "the exchange to hang")
            crash(root)
        finally:
            share.heal()
        assert outcome.result() == (-1, errno.EIO)


def test_a_directory_whose_rename_landed_unrecorded_stays_in_reach(share, mount):
    content = make_file(share.disk / "new/model.pt", 10 * KIB).read_bytes()
    share.set(cache_seconds=0)
    root = mount(share.path, "--writes", "back").path
    share.set(only="gate", write_errno=errno.EIO)
    try:
        (root / "gate").write_text("holds back what follows")
        (root / "new").rename(root / "done")
        (share.disk / "new").rename(share.disk / "done")
        crash(root)
        assert os.listdir(root / "done") == ["model.pt"]
        assert (root / "done/model.pt").read_bytes() == content
    finally:
        share.heal()
