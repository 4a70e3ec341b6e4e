"""Stoker mounts whose daemons must end well."""

import contextlib
import itertools
import re
import signal
import subprocess
from pathlib import Path

import pytest

from rig import StokerMount

SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")


def complaint_about(daemon):
    status = daemon.stop()
    if SANITIZER_REPORT.search(daemon.stderr):
        return "printed a sanitizer report"
    if daemon.killed or status == 0:
        return None
    if status in (None, -signal.SIGKILL):
        return "did not end on SIGTERM, or was killed by something other than its kill()"
    return f"ended with status {status}"


@contextlib.contextmanager
def checked_mounts(scratch):
    """Yields the function that the `mount` fixture gives to tests."""
    daemons = []

    def start(source, *flags, path=None, **options):
        options.setdefault("cache", scratch / f"cache{len(daemons)}")
        daemon = StokerMount(source, Path(path or scratch / f"mount{len(daemons)}"), *flags, **options)
        daemons.append(daemon.start())
        return daemon

    yield start

    complaints = []
    for daemon in reversed(daemons):
        if complaint := complaint_about(daemon):
            complaints.append(f"the daemon of {daemon.path} {complaint}:\n{daemon.stderr}")
        elif daemon.stderr:
            print(f"the daemon of {daemon.path} said:\n{daemon.stderr}")
    if complaints:
        pytest.fail("\n".join(complaints), pytrace=False)


def node_mounter(mount, scratch):
    """Returns a `mount` for the clients of one share, whose daemons each see their own at the same path."""
    source, mounts, numbers = scratch / "source", scratch / "mounts", itertools.count()
    for path, propagation in (source, "--make-private"), (mounts, "--make-shared"):
        path.mkdir()
        subprocess.run(["mount", "--bind", propagation, path, path], check=True)

    def start(client, *flags, prefix=()):
        script = f'mount --bind {client} {source} && exec "$@"'
        prefix = ["unshare", "--mount", "--propagation", "unchanged", "sh", "-c", script, "-", *prefix]
        return mount(source, *flags, path=mounts / str(next(numbers)), prefix=prefix)

    return start
