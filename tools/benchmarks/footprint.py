"""What a command costs: time, peak memory and bytes written."""

import json
import subprocess
import sys
from typing import Any

from rig import RigError, stoker_program

# A child's peak starts at its parent's size, so the parent is a small process of its own.
_LAUNCHER = """
import os, sys, time
started = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.monotonic() - started
print(seconds, usage.ru_maxrss * 1024, open("/proc/self/io").read().split("wchar:")[1].split()[0])
sys.exit(status != 0)
"""


def measure_stoker(*words: object) -> dict[str, Any]:
    """The command's JSON report, with seconds, peak_bytes and written_bytes (temporary files included)."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, str(stoker_program()), *map(str, words), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RigError(f"stoker {words[0]} failed: {result.stderr.strip()}")
    report, costs = result.stdout.splitlines()
    keys = "seconds", "peak_bytes", "written_bytes"
    return {**json.loads(report), **dict(zip(keys, map(float, costs.split()), strict=True))}
