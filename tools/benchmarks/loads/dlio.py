"""dlio_benchmark, the engine of MLPerf Storage, scaled down so that a job needs most of what the share gives.

The figure is its accelerator utilisation in percent, for one epoch. $DLIO names the program.
"""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

from rig import RigError, Share
from rig.programs import find_program

from ..load import Figures, Load, Workload
from ..ways import Way

# Its frameworks and MPI get a network of their own, with nothing but loopback.
OFFLINE = ("unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh")

UNET3D = {
    "dataset.num_files_train": 210,
    "dataset.record_length": 4_000_000,
    "dataset.record_length_stdev": 0,
    "dataset.record_length_resize": 65_536,
    "train.computation_time": 0.14,
}
RESNET50 = {
    "dataset.num_files_train": 16,
    "dataset.num_samples_per_file": 400,
    "reader.batch_size": 100,
    "train.computation_time": 0.08,
}
JPEGS = {
    "dataset.format": "jpeg",
    "dataset.num_files_train": 2400,
    "dataset.num_subfolders_train": 20,
    "dataset.record_length": 40_000,
    "dataset.record_length_stdev": 0,
    "dataset.record_length_resize": 4096,
    "reader.batch_size": 32,
    "reader.read_threads": 2,
    "train.computation_time": 0.08,
}


def run_dlio(workload: str, settings: dict[str, object], root: Path, output: Path) -> None:
    settings = settings | {
        "dataset.data_folder": root / "data",
        "output.folder": output,
        "checkpoint.checkpoint_folder": output,
        "workflow.checkpoint": False,
        "train.epochs": 1,
    }
    program = find_program("DLIO", "dlio_benchmark")
    overrides = [f"++workload.{key}={value}" for key, value in settings.items()]
    result = subprocess.run(
        [*OFFLINE, str(program), f"workload={workload}", f"hydra.run.dir={output}", *overrides],
        env=os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        raise RigError(f"{program} failed: {result.stderr.strip()[-2000:]}")


def prepare(share: Share, *, workload: str, settings: dict[str, object]) -> Workload:
    output = share.disk.with_name("dlio")
    run_dlio(
        workload, settings | {"workflow.generate_data": True, "workflow.train": False}, share.disk, output
    )

    def utilisation(way: Way) -> float:
        (output / "summary.json").unlink(missing_ok=True)
        with way.job() as job:
            run_dlio(workload, settings, job.root, output)
        return float(json.loads((output / "summary.json").read_text())["metric"]["train_au_mean_percentage"])

    def run(way: Way) -> Figures:
        cold = utilisation(way)
        # Without a cache, one job is like the next.
        return {"cold_au": cold, "next_job_au": utilisation(way) if way.name == "stoker" else cold}

    return Workload(sum(path.stat().st_size for path in share.disk.rglob("*") if path.is_file()), run)


LOADS = [
    Load(
        name,
        f"dlio_benchmark's accelerator utilisation: {summary}",
        partial(prepare, workload=workload, settings=dict(settings)),
        {"cold_au": "share", "next_job_au": "local"},
        ("local", "share", "stoker"),
    )
    for name, summary, workload, settings in (
        ("dlio-unet3d", "210 shuffled .npz of 4 MB", "unet3d_a100", UNET3D),
        ("dlio-resnet50", "16 TFRecord files of 46 MB", "resnet50_a100", RESNET50),
        ("dlio-jpeg", "2,400 small shuffled JPEGs", "unet3d_a100", JPEGS),
    )
]
