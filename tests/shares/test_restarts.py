"""Requests in flight outlive the serving process, on this kernel and on the guest's older one."""

import ctypes
import errno
import json
import os
import random
import re
import signal
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from helpers import drop_pages, running, start_python
from rig import KIB, MIB, make_file, make_samples, run_stoker, wait_for

IN_HEADER, OUT_HEADER = struct.Struct("IIQQIIII"), struct.Struct("IiQ")
LOOKUP, INIT, INTERRUPT = 1, 26, 36
MNT_DETACH = 2
KILLS = int(os.environ.get("STOKER_TEST_KILLS", "4"))


def receive(device, opcode):
    """The kernel's number of its next request, and what follows the header."""
    message = os.read(device, 256 * KIB)
    _, found, number, *_ = IN_HEADER.unpack_from(message)
    assert found == opcode
    return number, message[IN_HEADER.size :]


def answer(device, number, error=0, body=b""):
    try:
        os.write(device, OUT_HEADER.pack(OUT_HEADER.size + len(body), -error, number) + body)
    except OSError as refusal:
        return refusal.errno
    return 0


@contextmanager
def bare_connection(path):
    libc = ctypes.CDLL(None, use_errno=True)
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    assert libc.mount(b"probe", bytes(path), b"fuse", 0, options.encode()) == 0, ctypes.get_errno()
    try:
        number, _ = receive(device, INIT)
        assert number % 2 == 0
        assert answer(device, number, body=struct.pack("IIIIHHI40x", 7, 27, 0, 0, 0, 0, 4 * KIB)) == 0
        yield device
    finally:
        os.close(device)
        libc.umount2(bytes(path), MNT_DETACH)


@pytest.mark.parametrize("kernel", ["host", pytest.param("guest", marks=pytest.mark.guest)])
def test_a_probe_tells_whether_a_request_waits_and_changes_nothing(scratch, kernel):
    (scratch / "bare").mkdir()
    look_up = ["readlink", scratch / "bare/name"]
    with bare_connection(scratch / "bare") as device, running(subprocess.Popen(look_up)) as caller:
        number, _ = receive(device, LOOKUP)
        assert [answer(device, number | 1) for _ in range(3)] == [0, 0, 0]
        assert answer(device, number + 2 | 1) == errno.ENOENT

        # An interrupt that a dead process has taken can be had again, and none is made up.
        assert answer(device, number | 1, errno.EAGAIN) == errno.EINVAL
        caller.send_signal(signal.SIGKILL)
        assert receive(device, INTERRUPT)[1] == struct.pack("Q", number)
        assert answer(device, number | 1, errno.EAGAIN) == 0
        assert receive(device, INTERRUPT)[1] == struct.pack("Q", number)

        assert caller.poll() is None
        assert answer(device, number, errno.ENOENT) == 0
        assert answer(device, number | 1) == errno.ENOENT


READ_MAPPED = """
import mmap, os, select, sys
with open(sys.argv[2], "rb") as file:
    expected = file.read()
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    with open(sys.argv[1], "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert mapped[:] == expected
"""


def serving_pid(daemon):
    """Or None, if it dies meanwhile. In the guest `stoker status` would take seconds."""
    mounts = Path("/proc/self/mountinfo").read_text()
    with socket.socket(socket.AF_UNIX) as control:
        control.connect("\0" + re.search(f" {re.escape(str(daemon.path))} .* (stoker:\\w+)", mounts)[1])
        request = json.dumps({"command": "status"}).encode()
        try:
            control.sendall(struct.pack("I", len(request)) + request)
            head = control.recv(4, socket.MSG_WAITALL)
            return json.loads(control.recv(*struct.unpack("I", head), socket.MSG_WAITALL))["pid"]
        except (ConnectionError, struct.error, json.JSONDecodeError):
            return None


def checkpoint(step):
    return random.Random(step).randbytes(1001) * 600


def save(root, step):
    (root / f"{step}.tmp").mkdir()
    with (root / f"{step}.tmp/model.pt").open("xb") as file:
        file.write(checkpoint(step))
        file.flush()
        os.fsync(file.fileno())
    (root / f"{step}.tmp").rename(root / str(step))
    assert (root / f"{step}/model.pt").read_bytes() == checkpoint(step)
    with (root / "train.log").open("a") as log:
        print(step, file=log)
    if step:
        (root / f"{step - 1}/model.pt").unlink()
        (root / str(step - 1)).rmdir()


@pytest.mark.sources("plain", "nfs4")
@pytest.mark.timeout(120 + 10 * KILLS)
def test_no_error_reaches_readers_or_a_writer_through_kills(source, mount):
    data, out = source.disk / "data", source.disk / "out"
    contents = {name: (data / name).read_bytes() for name in make_samples(data, 20, 150 * KIB)}
    make_file(data / "table.npy", MIB)
    out.mkdir()
    reading = mount(source.a / "data", "--cache-size", "3M")
    writing = mount(source.b / "out", "--writes", "back")
    stop, steps = threading.Event(), [0, 0, 0]

    def read(_):
        name = random.choice(list(contents))
        assert (reading.path / name).read_bytes() == contents[name]
        assert os.path.basename(name) in os.listdir((reading.path / name).parent)
        drop_pages(reading.path / name)

    def repeat(index, step):
        while not stop.is_set():
            step(steps[index])
            steps[index] += 1

    def kill_both():
        pids = [serving_pid(daemon) for daemon in (reading, writing)]
        time.sleep(random.uniform(0.05, 0.25))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for daemon, pid in zip((reading, writing), pids, strict=True):
            wait_for(lambda daemon=daemon, pid=pid: serving_pid(daemon) not in (pid, None), "a successor", 60)

    mapper = start_python(READ_MAPPED, reading.path / "table.npy", data / "table.npy", stdin=subprocess.PIPE)
    with running(mapper), ThreadPoolExecutor() as pool:
        mapper.stdout.readline()
        jobs = [
            pool.submit(repeat, *job)
            for job in enumerate([read, read, lambda step: save(writing.path, step)])
        ]
        try:
            for _ in range(KILLS):
                kill_both()
            done = list(steps)
            wait_for(
                lambda: all(map(int.__gt__, steps, done)) or any(job.done() for job in jobs), "a step", 60
            )
        finally:
            stop.set()
        for job in jobs:
            job.result()
        print(file=mapper.stdin, flush=True)
        assert mapper.wait(60) == 0

    for status in reading.status(), writing.status():
        assert (status["restarts"], status["survival"]) == (KILLS, "full")
    run_stoker("sync", writing.path, check=True)
    print("steps of the readers and the writer:", steps)
    last = steps[2] - 1
    assert sorted(os.listdir(out)) == [str(last), "train.log"]
    assert (out / f"{last}/model.pt").read_bytes() == checkpoint(last)
    assert (out / "train.log").read_text().split() == [str(step) for step in range(last + 1)]
