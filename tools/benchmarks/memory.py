"""What a call costs this process."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

from rig import KIB, MIB

from .ways import timed


def _status_bytes(field: str) -> int:
    return KIB * int(
        re.findall(rf"^{field}:\s*(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)[0]
    )


def seconds_and_extra_mib(action: Callable[[], object]) -> tuple[float, float]:
    """The second is how far the resident set rose above where it began."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed earlier would be used unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    return timed(action), (_status_bytes("VmHWM") - before) / MIB
