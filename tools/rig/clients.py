"""Real clients of remote storage, showing a local directory. Neither uses the network.

Two mounts of one directory are two nodes. After stop(), start() mounts afresh at the same path.
"""

import os
import sys
from pathlib import Path

from .daemon import Daemon
from .programs import find_program

SFTP_SERVER = "/usr/lib/openssh/sftp-server"


class SshfsMount(Daemon):
    """sshfs, talking to OpenSSH's SFTP server through a pipe. `options` are those of its -o."""

    def __init__(self, disk: Path, path: Path, *options: str) -> None:
        self.disk = disk
        # sshfs adds the arguments of ssh, which the script ignores.
        stand_in = path.with_name(f".{path.name}-ssh")
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_text(f"#!/bin/sh\nexec {find_program('SFTP_SERVER', SFTP_SERVER)}\n")
        stand_in.chmod(0o755)
        chosen = ",".join([f"ssh_command={stand_in}", *options])
        super().__init__([find_program("SSHFS", "sshfs"), "-f", "-o", chosen, f"none:{disk}", path], path)


class RcloneMount(Daemon):
    """`rclone mount` with `flags`. By default it has no cache of data, and takes sequential writes only."""

    def __init__(self, disk: Path, path: Path, *flags: str) -> None:
        self.disk = disk
        beside_python = Path(sys.executable).with_name("rclone")
        program = find_program("RCLONE", beside_python if beside_python.exists() else "rclone")
        cache = path.with_name(f".{path.name}-cache")
        command = [program, "mount", disk, path, "--config", os.devnull, "--cache-dir", cache, *flags]
        super().__init__(list(map(str, command)), path)
