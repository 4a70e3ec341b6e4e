"""Runs a command as root on the distribution's kernel, under emulation, beside that kernel's NFS server.

  tools/guest pytest tests/shares -k nfs4

The guest sees this machine's files and Python environment, and has no network. Its server exports /srv/open
and /srv/squashed to 127.0.0.1, and /local is a disk.
"""

import argparse
from pathlib import Path

from rig import guest
from rig.script import run_script


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="tools/guest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--keep", type=Path, metavar="DIR", help="where the guest's writes reach this machine")
    add("--cpus", type=int, default=1, metavar="N", help="default: 1")
    add("--timeout", type=float, default=2400, metavar="SECONDS", help="default: %(default)s")
    add("program", metavar="COMMAND")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    options = parser.parse_args()
    command = [options.program, *options.arguments]
    return guest.run(command, keep=options.keep, cpus=options.cpus, timeout=options.timeout)


if __name__ == "__main__":
    run_script("guest", main)
