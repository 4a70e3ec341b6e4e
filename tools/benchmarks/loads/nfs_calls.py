"""What epochs of small files ask of a real NFS server. Under emulation, only counts mean anything."""

import json
import sys
import tempfile
from pathlib import Path

from rig import RigError, Share, guest

from .. import nfs_epochs
from ..load import Figures, Load, Workload
from ..ways import Way

TOOLS = Path(__file__).parents[2]


def run(way: Way) -> Figures:
    flags = [flag for flag in way.stoker_flags if flag != "--read-only"]  # the way decides that
    command = [sys.executable, "-m", nfs_epochs.__name__, way.name, *flags]
    with tempfile.TemporaryFile() as output:
        status = guest.run(command, env={"PYTHONPATH": str(TOOLS)}, output=output)
        output.seek(0)
        printed = output.read().decode(errors="replace")
    if status != 0:
        raise RigError(printed)

    figures: Figures = {}
    for phase, calls in json.loads(printed.splitlines()[-1]).items():
        if phase.endswith("_idle"):
            figures[f"{phase}_calls"] = sum(calls.values())
        else:
            figures[f"{phase}_calls_per_file"] = sum(calls.values()) / nfs_epochs.FILES
    return figures


def prepare(share: Share) -> Workload:
    return Workload(nfs_epochs.FILES * nfs_epochs.MEAN_SIZE, run)


LOADS = [
    Load(
        "nfs-calls",
        "calls to the kernel's NFS server for 640 small files, shuffled",
        prepare,
        {f"{version}_cold_calls_per_file": "share" for version in nfs_epochs.VERSIONS},
        nfs_epochs.WAYS,
    )
]
