"""What the serving process has used, and a source that costs next to nothing."""

import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from rig import KIB, RigError, Share

QUIET_S = 0.3
# What glibc passes to futex() for a contended mutex: FUTEX_WAIT_PRIVATE, and the value 2.
MUTEX_WAIT = ["0x80", "0x2"]


def source_in_memory(share: Share) -> Path:
    """A tmpfs beside the share, which goes with the scratch directory."""
    path = share.disk.with_name("memory")
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=0", "tmpfs", path], check=True)
    return path


def cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def cpu_seconds_once_quiet(pid: int) -> float:
    """Includes the work that the daemon does behind its readers."""
    before = -1.0
    while (now := cpu_seconds(pid)) - before > QUIET_S / 10:
        before = now
        time.sleep(QUIET_S)
    return now


def peak_resident_bytes(pid: int) -> int:
    found = re.search(r"^VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    if found is None:
        raise RigError(f"the daemon (process {pid}) has died")
    return int(found[1]) * KIB


def threads_waiting_for_a_mutex(pid: int) -> int:
    count = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            count += (thread / "syscall").read_text().split()[2:4] == MUTEX_WAIT
    return count
