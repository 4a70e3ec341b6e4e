#!python
"""Runs the program of this name that lies in the installed stoker package, beside its libraries."""

import os
import signal
import sys


def main() -> None:
    name = os.path.basename(os.path.realpath(sys.argv[0]))
    # Python changes the locale's variables and ignores these signals. A job must inherit neither.
    with open("/proc/self/environ", "rb") as file:
        environment = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry[1:])
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)

    for directory in sys.path:
        program = os.path.join(directory, "stoker", "bin", name)
        if os.path.isfile(program):
            os.execve(program, [program, *sys.argv[1:]], environment)
    advice = "run stoker-build-mpi" if name == "stoker-mpi" else "install the stoker package again"
    sys.exit(f"{name}: not found in the stoker package; {advice}")


if __name__ == "__main__":
    main()
