"""Prints the man page of `stoker` or `stoker-mpi`, made from the program's own --help."""

import re
import subprocess
import sys
from pathlib import Path

PURPOSES = {
    "stoker": "cache and prefetch ML data from shared storage",
    "stoker-mpi": "run jobs, flush, warm and import across the nodes of a cluster",
}

ENDING = r""".SH EXIT STATUS
0 for success, 1 for a failure, 2 for wrong usage.
.SH SEE ALSO
.BR stoker (1),
.BR stoker.conf (5),
.BR mount.stoker (8),
and the manual in
.I share/doc/stoker
under the prefix that Stoker is installed in."""

OF_STOKER = r""".SH VALUES
Sizes are bytes or 512M, 1.5G, 2GiB, 80%; every unit is a power of 1024.
Durations are seconds or 200ms, 90s, 5m, 1h.
.SH ENVIRONMENT
.TP
.B STOKER_MOUNT
Is set by \fBstoker run\fR, and is the mount that \fBstatus\fR and \fBtop\fR show by default.
.TP
.BR SLURM_TMPDIR ", " TMPDIR
Are tried, before /var/tmp, as the place of the default cache directory.
.SH EXAMPLES
.EX
stoker mount /shared/imagenet ~/imagenet \-\-read\-only
stoker run /shared/imagenet \-\-in\-place \-\- python train.py
.EE"""


def ask(*words: str) -> str:
    return subprocess.run([sys.argv[1], *words], capture_output=True, text=True, check=True).stdout


def escape(text: str) -> str:
    return "\\&" + re.sub("`([^`]*)`", r"\\fB\1\\fR", text.replace("\\", "\\e").replace("-", "\\-"))


def print_body(text: str) -> None:
    """A line that starts with a flag becomes an item, and deeper lines go on with it."""
    for line in filter(str.strip, text.splitlines()):
        if flag := re.match(r"\s+(--\S+(?: [A-Z][A-Z:|]*\b| \S+\|\S+)?)\s*(.*)", line):
            print(f".TP\n\\fB{escape(flag[1])}\\fR\n{escape(flag[2])}")
        elif usage := re.match(r"(?:Usage: +| {7}|)(stoker(?:-mpi)? [a-z]+( .*)?)$", line):
            print(f".SS {escape(usage[1])}")
        else:
            print(("" if line.startswith(" ") else ".PP\n") + escape(line.strip()))


def main() -> None:
    name = Path(sys.argv[1]).name
    overview = ask("--help")
    print(f'.TH {name.upper()} 1 "" Stoker\n.SH NAME\n{name} \\- {PURPOSES[name]}')
    print(f".SH SYNOPSIS\n.B {name}\n.I COMMAND\n\\&...")
    if name == "stoker":
        options = overview[overview.index("\n  --") :]
        print(f".SH DESCRIPTION\n{escape(overview.splitlines()[0])}\n.SH COMMANDS")
        for command in re.findall(r"^  ([a-z]+) ", overview, re.MULTILINE):
            print_body(ask(command, "--help").replace(options, ""))
        print(".SH OPTIONS OF MOUNT AND RUN")
        print_body(options)
        print(OF_STOKER)
    else:
        print(".SH COMMANDS")
        print_body(overview)
    print(ENDING)


if __name__ == "__main__":
    main()
