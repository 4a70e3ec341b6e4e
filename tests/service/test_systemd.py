"""The units, under a real `systemd --user`."""

import json
import os
import signal
import subprocess

import pytest
from servicing import run

from helpers import running
from rig import MIB, make_file, stoker_program, wait_for
from rig.bucket import S3Server, own_network


class Manager:
    """Runs commands in the mount namespace of a systemd."""

    def __init__(self, pid, environment):
        self.pid, self.environment = pid, environment

    def __call__(self, *words, **options):
        return run("nsenter", "--mount", "--target", self.pid, *words, env=self.environment, **options)

    def control(self, *words, **options):
        return self("systemctl", "--user", *words, **options)

    def show(self, name):
        return self.control("show", "--value", "--property", name, "stoker@data").stdout.strip()


# systemd takes over every process in its cgroup, so it gets a new one.
IN_NAMESPACES = """
mount -t tmpfs none /run; mkdir -p /run/systemd/system /run/user/0
mount -t cgroup2 none /sys/fs/cgroup
group=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/$1
mkdir "$group"
sh -ec 'echo $$ >"$0/cgroup.procs"; exec unshare --cgroup --mount sh -ec "
    umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; echo \\$\\$
    exec /lib/systemd/systemd --user --unit=basic.target --log-target=console"' "$group" || true
until find "$group" -depth -type d -delete 2>/dev/null; do echo 1 >"$group/cgroup.kill"; sleep 0.05; done
"""


@pytest.fixture(params=["system", "user"])
def systemd(request, prefix, scratch, share):
    """With one of the two units. The system's runs here too, hardening and all, since the user is root."""
    units = scratch / "units"
    (units / "stoker@.service.d").mkdir(parents=True)
    (units / "basic.target").write_text("[Unit]\n")
    # LeakSanitizer needs ptrace, which the unit forbids.
    extra = f"StandardError=append:{scratch}/log\nEnvironment=LSAN_OPTIONS=detect_leaks=0\n"
    (units / "stoker@.service.d/log.conf").write_text(f"[Service]\n{extra}")
    (scratch / "log").touch()
    environment = {
        **os.environ,
        "XDG_RUNTIME_DIR": "/run/user/0",
        "XDG_CONFIG_HOME": str(scratch / "config"),
        "SYSTEMD_UNIT_PATH": f"{units}:{prefix}/lib/systemd/{request.param}",
        "SYSTEMD_GENERATOR_PATH": str(scratch / "none"),
    }
    command = ["unshare", "--mount", "sh", "-ec", IN_NAMESPACES, "-", scratch.name]
    with running(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)) as wrapper:
        manager = Manager(int(wrapper.stdout.readline()), environment)
        try:
            wait_for(lambda: manager.control("is-system-running", check=False).returncode == 0, "systemd")
            yield manager
        finally:
            print(manager.control("status", "stoker@data", check=False).stdout, (scratch / "log").read_text())
            os.kill(manager.pid, signal.SIGKILL)
            wrapper.wait(30)


def test_a_unit_starts_reloads_survives_and_drains(systemd, share, scratch):
    def status():
        return json.loads(systemd(stoker_program(), "status", scratch / "mnt", "--json").stdout)

    (share.disk / "file").write_text("content")
    config = scratch / "etc/data.conf"
    places = f"source = {share.path}\nmountpoint = {scratch}/mnt\ncache-dir = {scratch}/cache\n"
    places += "writes = back\nallow-other = yes\n"
    config.write_text(places + "cache-size = 40M\n")
    systemd.control("start", "stoker@data")
    assert systemd("cat", scratch / "mnt/file").stdout == "content"
    wait_for(lambda: "0 B unflushed" in systemd.show("StatusText"), "the status line")

    config.write_text(places + "cache-size = 50M\n")
    systemd.control("reload", "stoker@data")
    config.write_text(places + "cache-size = much\n")
    assert systemd.control("reload", "stoker@data", check=False).returncode != 0
    assert "data.conf:6: cache-size" in (scratch / "log").read_text()
    assert status()["cache_limit_bytes"] == 50 * MIB

    share.set(bandwidth=4 * MIB)
    checkpoint = make_file(scratch / "checkpoint.pt", 6 * MIB)
    share.set(hang="changes")
    systemd("cp", checkpoint, scratch / "mnt")
    supervisor = systemd.show("MainPID")
    os.kill(status()["pid"], signal.SIGKILL)
    assert status()["dirty_bytes"] == 6 * MIB
    assert (systemd.show("ActiveState"), systemd.show("MainPID")) == ("active", supervisor)

    share.set(hang=False)
    systemd.control("stop", "stoker@data")
    assert (share.disk / "checkpoint.pt").read_bytes() == checkpoint.read_bytes()
    assert systemd.show("Result") == "success"
    assert systemd("ls", scratch / "mnt").stdout == ""


@pytest.fixture
def server(scratch):
    """Ask for it before `systemd`, which then starts in its network."""
    with own_network(), S3Server(scratch / "server", tls=True) as started:
        yield started


@pytest.mark.parametrize("systemd", ["system"], indirect=True)
def test_the_hardened_unit_mounts_a_bucket(server, systemd, scratch):
    server.put("file", b"content")
    (scratch / "etc/data.conf").write_text(
        f"source = s3://data\nmountpoint = {scratch}/mnt\ncache-dir = {scratch}/cache\n"
    )
    systemd.control("set-environment", *(f"{name}={value}" for name, value in server.env.items()))
    systemd.control("start", "stoker@data")
    assert systemd("cat", scratch / "mnt/file").stdout == "content"
    systemd.control("stop", "stoker@data")
    assert systemd.show("Result") == "success"
