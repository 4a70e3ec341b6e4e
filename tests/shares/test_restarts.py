"""Requests in flight outlive the serving process, on this kernel and on the guest's older one."""

import ctypes
import errno
import os
import signal
import struct
import subprocess
from contextlib import contextmanager

import pytest

from helpers import running
from rig import KIB

IN_HEADER, OUT_HEADER = struct.Struct("IIQQIIII"), struct.Struct("IiQ")
LOOKUP, INIT, INTERRUPT = 1, 26, 36
MNT_DETACH = 2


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
    with bare_connection(scratch / "bare") as device:
        with running(subprocess.Popen(["readlink", "-v", scratch / "bare/name"])) as caller:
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
