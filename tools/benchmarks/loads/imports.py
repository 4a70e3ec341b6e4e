"""Python starts PyTorch from an environment on the share: the one that runs this benchmark."""

import subprocess
import sys
from pathlib import Path

from rig import MIB, RigError, Share

from ..load import Figures, Load, Workload
from ..ways import Way, timed


def start_python(root: Path) -> None:
    check = f"assert torch.__file__.startswith({str(root)!r}), torch.__file__"
    command = [str(root / "env/bin/python"), "-I", "-B", "-c", f"import torch, torchvision; {check}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RigError(f"{command[0]} failed: {result.stderr.strip()}")


def prepare(share: Share) -> Workload:
    can_link = Path(sys.prefix).stat().st_dev == share.disk.stat().st_dev
    subprocess.run(["cp", "-al" if can_link else "-a", sys.prefix, share.disk / "env"], check=True)

    def run(way: Way) -> Figures:
        # Environments need no flag, so the mount is a default one.
        with way.job(writes="through") as job:
            start_python(job.root)
            figures = {"first_s": job.seconds(), "first_mib": job.bytes_fetched() / MIB}
            figures["first_trips"] = share.counters().round_trips
            if way.name == "share":
                return figures  # the rest is held against the local disk, and would take another minute
            figures["again_s"] = min(timed(lambda: start_python(job.root)) for _ in range(2))
        with way.job(writes="through") as job:
            start_python(job.root)
            return {**figures, "next_job_s": job.seconds()}

    return Workload(0, run)


LOADS = [
    Load(
        "imports",
        "import torch and torchvision from an environment on the share",
        prepare,
        {"first_s": "share", "first_mib": "share", "again_s": "local", "next_job_s": "local"},
        ("local", "share", "stoker"),
    )
]
