"""What the tests of a running service share."""

import json
import os
import signal
import socket
import subprocess
from pathlib import Path

from rig import run_stoker, wait_for
from rig.mounts import mounts_at

_reserved = []


def status_at(path, **options):
    return json.loads(run_stoker("status", path, "--json", check=True, **options).stdout)


def crash(path, number=signal.SIGKILL):
    """Ends the serving process, and returns the status of its successor."""
    pid = status_at(path)["pid"]
    os.kill(pid, number)
    return wait_for(lambda: (status := status_at(path))["pid"] != pid and status, "a new serving process")


def free_port():
    """It stays bound, so that the kernel gives it to nobody else; a server may still listen on it."""
    _reserved.append(holder := socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def control_socket(path):
    """A connection to the daemon of our own mount at `path`."""
    minor = mounts_at(path)[-1].device_minor
    line = next(
        line for line in Path("/proc/self/mountinfo").read_text().splitlines() if f" 0:{minor} " in line
    )
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(20)
    client.connect("\0" + line.split(" - ")[1].split()[1].partition(":/")[0])
    return client


def is_dropped(client):
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


def run(*words, check=True, **options):
    result = subprocess.run(
        list(map(str, words)), capture_output=True, text=True, timeout=60, check=False, **options
    )
    assert not check or result.returncode == 0, result.stderr
    return result
