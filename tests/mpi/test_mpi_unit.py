"""stoker-flush@.service and stoker-share@.service, under a real systemd."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from rig import MIB, make_file, wait_for
from rig.mpi import mpi_environment

# The fixtures that install Stoker and start a systemd are those of the service's tests.
sys.path.append(str(Path(__file__).parents[1] / "service"))
prefix = importlib.import_module("service.conftest").prefix
systemd = importlib.import_module("service.test_systemd").systemd


def configure(systemd, scratch, command, mpirun_options, options):
    settings = mpi_environment({"TMPDIR": str(scratch)})
    (scratch / f"etc/data.{command}").write_text(
        f"MOUNTPOINT={scratch}/mnt\nMPIRUN_OPTIONS={mpirun_options}\n{command.upper()}_OPTIONS={options}\n"
        + "".join(
            f"{name}={settings[name]}\n"
            for name in settings
            if name.startswith(("OMPI_MCA", "HWLOC", "TMPDIR")) or "SAN_" in name
        )
    )
    # A system unit has no $HOME.
    (scratch / f"units/stoker-{command}@.service.d").mkdir()
    (scratch / f"units/stoker-{command}@.service.d/test.conf").write_text(
        f"[Service]\nUnsetEnvironment=HOME\nStandardOutput=append:{scratch}/log\n"
    )
    systemd.control("daemon-reload")


@pytest.mark.parametrize("systemd", ["system"], indirect=True)
def test_the_share_unit_joins_mounts_until_its_own_stops(systemd, share, scratch, prefix):
    def peers(name):
        return json.loads(systemd(prefix / "bin/stoker", "status", "--json", scratch / name).stdout)["peers"]

    for unit, name in ("data", "mnt"), ("other", "other"):
        places = f"source = {share.path}\nmountpoint = {scratch}/{name}\ncache-dir = {scratch}/{unit}-cache\n"
        (scratch / f"etc/{unit}.conf").write_text(places)
    second_rank = f"-n 1 {prefix}/bin/stoker-mpi share {scratch}/other --json : -n 1"
    configure(systemd, scratch, "share", second_rank, "--json")
    systemd.control("start", "stoker@other")
    systemd.control("start", "stoker-share@data")
    wait_for(lambda: peers("mnt") == peers("other") == 1, "the join", interval=0.1)
    systemd.control("stop", "stoker@data")
    result = systemd.control("show", "--value", "--property", "Result", "stoker-share@data").stdout.strip()
    assert (result, peers("other")) == ("success", 0)
    assert '"ranks": 2' in (scratch / "log").read_text()
    systemd.control("stop", "stoker@other")


@pytest.mark.parametrize("systemd", ["system"], indirect=True)
def test_stopping_the_mount_runs_a_last_round_first(systemd, share, scratch):
    def flusher(name):
        return systemd.control("show", "--value", "--property", name, "stoker-flush@data").stdout.strip()

    places = f"source = {share.path}\nmountpoint = {scratch}/mnt\ncache-dir = {scratch}/cache\n"
    (scratch / "etc/data.conf").write_text(places + "writes = collective\n")
    configure(systemd, scratch, "flush", "-n 1", "--writers 2 --json")
    systemd.control("start", "stoker-flush@data")

    # The second file misses the cut of a round that the share holds up.
    first, second = (make_file(scratch / name, MIB) for name in ("first", "second"))
    share.set(hang="write")
    systemd("cp", first, scratch / "mnt")
    wait_for(lambda: share.counters().held_calls, "a round")
    systemd("cp", second, scratch / "mnt")
    systemd.control("stop", "--no-block", "stoker@data")
    wait_for(lambda: flusher("ActiveState") == "deactivating", "the signal")
    assert systemd.show("ActiveState") == "active"
    share.heal()

    wait_for(lambda: systemd.show("ActiveState") == "inactive", "the end of the mount")
    assert (flusher("Result"), systemd.show("Result")) == ("success", "success")
    assert f'"bytes": {2 * MIB}' in (scratch / "log").read_text()
    for file in first, second:
        assert (share.disk / file.name).read_bytes() == file.read_bytes()
