"""Runs loads over a simulated slow share in several ways, and compares them.

Ways: local (the data is on this disk already), share (no cache), stage (a parallel copy to this disk first),
rclone (its caching mount) and stoker; for a bucket also s3fs and s3torchconnector. A first epoch includes
the mount or the copy. Figures that end in _s are seconds; traffic is the bytes that crossed the link for
each byte wanted.
"""

import argparse
import fnmatch
import json
import os
import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

from rig import RigError, Share, scratch_directory
from rig.script import run_script

from .load import Load
from .loads import DEFAULT_LOADS, LOADS
from .report import Report
from .ways import Way

WAYS = tuple(dict.fromkeys(way for load in LOADS.values() for way in load.ways))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description=__doc__,
        epilog="loads:\n" + "\n".join(f"  {load.name:17}{load.summary}" for load in LOADS.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "loads",
        nargs="*",
        metavar="LOAD",
        help=f"or 'paced-*', or 'all' (all but scale-million); default: {' '.join(DEFAULT_LOADS)}",
    )
    add("--ways", default=",".join(WAYS), metavar="WAY,...", help="default: all that suit the load")
    add("--runs", type=int, default=1, metavar="N", help="report the median of N runs")
    add("--json", action="store_true", help="print a line of JSON for each load")
    add("--flags", type=shlex.split, default=[], help="more flags for stoker mount: --flags=--no-prefetch")
    add("--writable", action="store_true", help="mount Stoker without --read-only")
    add("--latency", type=float, default=2, metavar="MS", help="of a round trip; default: 2")
    add("--bandwidth", type=float, default=200, metavar="MB/S", help="of the link; default: 200")
    add("--no-listing-attributes", action="store_true", help="each stat is a round trip, as on Lustre")
    add("--tcp", action="store_true", help="give each node of a cluster a network namespace of its own")
    add("--dir", type=Path, help="where data and caches go; default: $TMPDIR or /var/tmp")
    options = parser.parse_intermixed_args()

    options.ways = options.ways.split(",")
    names: list[str] = []
    for name in options.loads or DEFAULT_LOADS:
        matches = [other for other in LOADS if other != "scale-million"] if name == "all" else []
        names += matches or fnmatch.filter(LOADS, name) or [name]
    for kind, chosen, known in ("load", names, list(LOADS)), ("way", options.ways, list(WAYS)):
        for name in chosen:
            if name not in known:
                parser.error(f"no {kind} is called '{name}'; choose from {', '.join(known)}")
    if options.runs < 1 or options.bandwidth <= 0 or options.latency < 0:
        parser.error("--runs and --bandwidth must be above zero, and --latency not below")
    options.loads = [LOADS[name] for name in dict.fromkeys(names)]
    for load in options.loads:
        if not set(load.ways) & set(options.ways):
            parser.error(f"{load.name} runs only as {', '.join(load.ways)}")
    return options


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def measure(
    load: Load, share: Share, scratch: Path, options: argparse.Namespace, cleanup: ExitStack
) -> Report:
    flags = options.flags if options.writable else ["--read-only", *options.flags]
    bandwidth = options.bandwidth * 1e6
    share.set(
        latency_ms=options.latency,
        bandwidth=bandwidth,
        listing_attributes=not options.no_listing_attributes,
    )
    show_progress(f"{load.name}: making the data")
    workload = load.prepare(share)
    cleanup.callback(workload.close)
    report = Report(load, workload.size, workload.size / (workload.bandwidth or bandwidth))
    ways = [Way(name, share, scratch, flags, options.tcp) for name in load.ways if name in options.ways]
    # The ways take turns, so that a slow spell of the machine falls on all of them.
    for run in range(options.runs):
        for way in ways:
            if way.name in report.errors:
                continue
            show_progress(f"{load.name}: {way.name}, run {run + 1} of {options.runs}")
            try:
                figures = workload.run(way)
                report.runs.setdefault(way.name, []).append(figures)
            except (OSError, RigError) as error:
                report.errors[way.name] = str(error).strip()
            way.forget()
    show_progress("")
    return report


def main() -> int:
    options = parse_arguments()
    if os.geteuid() != 0:
        raise RigError("emptying the page cache between jobs needs root")
    failed = False
    for load in options.loads:
        with scratch_directory(options.dir) as scratch, Share(scratch) as share, ExitStack() as cleanup:
            report = measure(load, share, scratch, options, cleanup)
            # Removing a million files takes minutes, which the results should not wait for.
            print(json.dumps(report.as_json()) if options.json else report.as_table(), flush=True)
        failed |= bool(report.errors)
    return int(failed)


if __name__ == "__main__":
    run_script("bench", main)
