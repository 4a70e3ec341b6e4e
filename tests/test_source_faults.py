"""A source that hangs or fails holds up only those who need it, and never for good."""

import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import await_cached, both_modes, drop_pages, running, start_python
from rig import KIB, MIB, make_file, make_samples, wait_for
from stalls import unless_stalled

STUCK = {
    "read": "open(sys.argv[1], 'rb').read()",
    "direct read": "os.read(os.open(sys.argv[1], os.O_DIRECT), 100)",
    "page fault": "file = open(sys.argv[1], 'rb'); mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[70000]",
    "lookup": "os.stat(sys.argv[1] + '.other')",
    "listing": "os.listdir(os.path.dirname(sys.argv[1]))",
}
PRELUDE = "import mmap, os, signal, sys; signal.signal(signal.SIGUSR1, lambda *_: None)\n"


def start_stuck(share, daemon, how):
    assert (daemon.path / "train/0001.jpg").exists()
    share.set(hang="reads" if "read" in how or "fault" in how else "all")
    process = start_python(f"{PRELUDE}{STUCK[how]}\nprint('done')", daemon.path / "train/0001.jpg")
    wait_for(lambda: share.counters().held_calls and daemon.status()["waiting_requests"], "its call to hang")
    return process


@pytest.fixture
def daemon(share, mount, mode):
    make_file(share.disk / "train/0001.jpg", 100 * KIB)
    make_file(share.disk / "train/0001.jpg.other", 1)
    return mount(share.path, *mode)


@both_modes
@pytest.mark.parametrize("how", STUCK)
def test_sigkill_frees_a_stuck_reader_even_after_a_harmless_signal(share, daemon, how):
    process = start_stuck(share, daemon, how)
    process.send_signal(signal.SIGUSR1)
    time.sleep(0.1)
    process.kill()
    assert process.communicate(timeout=20)[0] == ""
    assert share.counters().held_calls > 0


@both_modes
@pytest.mark.parametrize("how", STUCK)
def test_harmless_signal_fails_nothing(share, daemon, how):
    with running(start_stuck(share, daemon, how)) as process:
        for _ in range(4):
            process.send_signal(signal.SIGUSR1)
            time.sleep(0.05)
        assert daemon.status()["waiting_requests"] > 0
        share.heal()
        assert process.stdout.read() == "done\n"
    wait_for(lambda: daemon.status()["stall_seconds"] >= 0.2, "the wait to be counted")


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", [("--stable", "train"), ("--read-only",)], ids=["stable", "read-only"])
def test_hits_go_on_while_misses_hang(share, mount, mode):
    cached, *others = make_samples(share.disk, 1200, 2 * KIB, classes=1)
    others = others[:200]
    daemon = mount(share.path, *mode, "--ttl", "1h", "--no-prefetch", "--fetchers", "8")
    assert sum(len(files) for _, _, files in os.walk(daemon.path)) == 1200
    content = (daemon.path / cached).read_bytes()
    time.sleep(1)
    assert (daemon.path / cached).exists()  # the kernel now has its directories as those of a large set
    share.set(hang="all")
    with ThreadPoolExecutor(len(others)) as pool:
        misses = [pool.submit((daemon.path / name).read_bytes) for name in others]
        wait_for(lambda: daemon.status()["waiting_requests"] == len(others), "every miss to wait")
        drop_pages(daemon.path / cached)
        assert (daemon.path / cached).read_bytes() == content
        share.heal()
    assert [miss.result() for miss in misses] == [(share.disk / name).read_bytes() for name in others]


@pytest.mark.concurrent
def test_demand_read_does_not_wait_behind_queued_prefetch(share, mount):
    content = make_file(share.disk / "model.safetensors", 64 * MIB).read_bytes()
    daemon = mount(share.path, "--bandwidth", "1K")
    with (daemon.path / "model.safetensors").open("rb") as file:
        for offset in range(60 * MIB, 0, -3 * MIB):
            assert os.pread(file.fileno(), 100, offset) == content[offset : offset + 100]
    with unless_stalled():
        assert daemon.status()["patterns"]["model"] == 1
        assert share.counters().bytes_read < 16 * MIB


@both_modes
@pytest.mark.parametrize("fault", ["read_errno", "call_errno"])
def test_errors_are_retried(share, daemon, fault):
    share.set(**{fault: errno.EIO})
    with ThreadPoolExecutor() as pool:
        read = pool.submit((daemon.path / "train/0001.jpg").read_bytes)
        assert str(share.path) in wait_for(lambda: daemon.status()["last_error"], "the first failure")
        share.heal()
        assert read.result() == (share.disk / "train/0001.jpg").read_bytes()


@both_modes
@pytest.mark.parametrize(
    "fault", [{"read_errno": errno.ETIMEDOUT}, {"hang": "reads"}, {"hang": "all"}], ids=str
)
@unless_stalled(OSError)
def test_eio_after_the_timeout_and_recovery_after_that(share, mount, mode, fault):
    real = make_file(share.disk / "train/0001.jpg", 100 * KIB)
    path = mount(share.path, *mode, "--source-timeout", "500ms").path / "train/0001.jpg"
    assert path.exists()
    share.set(**fault)
    with pytest.raises(OSError) as raised:
        path.read_bytes()
    assert raised.value.errno == errno.EIO
    share.heal()
    assert path.read_bytes() == real.read_bytes()


@pytest.mark.parametrize(("hang", "operation"), [("reads", "read"), ("all", "lookup")])
def test_status_names_the_call_that_hangs(share, mount, stoker, hang, operation):
    make_file(share.disk / "weights.pt", 10)
    daemon = mount(share.path)
    share.set(hang=hang)
    with running(start_python(f"{PRELUDE}{STUCK['read']}", daemon.path / "weights.pt")):
        call = wait_for(lambda: daemon.status()["waiting_for"], "the call to be named")
        assert (call["operation"], call["path"]) == (operation, str(share.path / "weights.pt"))
        assert f"has not answered {operation} of {call['path']}" in stoker("status", daemon.path).stdout


@pytest.mark.exhaustive
def test_an_error_that_lasts_is_passed_on(share, mount):
    make_file(share.disk / "weights.pt", 10)
    path = mount(share.path).path / "weights.pt"
    share.set(read_errno=errno.EREMOTEIO)
    with pytest.raises(OSError) as raised:
        path.read_bytes()
    assert raised.value.errno == errno.EREMOTEIO


def test_an_open_does_not_wait_behind_misses(share, mount):
    cached, *others = make_samples(share.disk, 100, 2 * KIB)
    daemon = mount(share.path, "--no-prefetch", "--fetchers", "8")
    content = (daemon.path / cached).read_bytes()
    await_cached(daemon.path / cached)
    share.set(hang="reads")
    with ThreadPoolExecutor(len(others)) as pool:
        for name in others:
            pool.submit((daemon.path / name).read_bytes)
        wait_for(lambda: daemon.status()["requests"]["read"] > len(others), "every miss to wait")
        drop_pages(daemon.path / cached)
        assert (daemon.path / cached).read_bytes() == content
        share.heal()


def test_failed_prefetch_is_no_error_for_the_reader(share, mount):
    content = make_file(share.disk / "model.safetensors", 32 * MIB).read_bytes()
    share.fail_call(8, calls="read", lasting=True)
    daemon = mount(share.path, "--read-only")
    with ThreadPoolExecutor() as pool:
        read = pool.submit((daemon.path / "model.safetensors").read_bytes)
        wait_for(lambda: daemon.status()["last_error"], "a failure")
        share.heal()
        assert read.result() == content


def test_unmount_does_not_wait_for_a_hung_source(share, mount, stoker):
    make_file(share.disk / "train/0001.jpg", 100 * KIB)
    daemon = mount(share.path, "--read-only")
    with running(start_stuck(share, daemon, "read")):
        pass
    stoker("unmount", daemon.path, check=True, timeout=20)
    mount(share.disk, cache=daemon.cache)
