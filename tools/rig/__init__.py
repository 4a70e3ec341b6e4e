"""Slow shares, Stoker mounts and made-up data, for the tests, the benchmarks and the quickstart."""

from .clients import RcloneMount, SshfsMount
from .daemon import Daemon, await_orphans
from .data import GIB, KIB, MIB, make_file, make_samples, make_text, replace_file
from .errors import RigError
from .mounts import forget_inodes, is_mounted, unmount_below
from .scratch import remove_tree, scratch_directory
from .share import Counters, Share
from .stoker import StokerMount, run_stoker, stoker_program
from .waiting import wait_for

__all__ = [
    "GIB",
    "KIB",
    "MIB",
    "Counters",
    "Daemon",
    "RcloneMount",
    "RigError",
    "Share",
    "SshfsMount",
    "StokerMount",
    "await_orphans",
    "forget_inodes",
    "is_mounted",
    "make_file",
    "make_samples",
    "make_text",
    "remove_tree",
    "replace_file",
    "run_stoker",
    "scratch_directory",
    "stoker_program",
    "unmount_below",
    "wait_for",
]
