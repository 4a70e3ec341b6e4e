#!/usr/bin/env python3
"""Checks that the C code keeps to its layers, by its includes and by the symbols of its built objects.

    tools/layers.py [--build DIRECTORY] [PATH...]

With paths, it reports only the faults in or below them.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).resolve().parents[1]

# A folder may use those above it. One with a list may use only those above it that the list names.
# A subfolder that is not here counts as part of its parent, unless that is a top folder.
LAYERS: dict[str, list[str] | None] = {
    "lib/include": None,
    "lib/base": None,
    "lib/store": None,
    "lib/scan": None,
    "lib/graph": None,
    "lib/export": None,
    "lib/mpi": None,
    "cache/model": None,
    "cache/predict": ["lib", "cache/model"],
    "cache/source": ["lib", "cache/model"],
    "cache/chunks": ["lib", "cache/model"],
    "cache/peer": ["lib", "cache/model"],
    "cache/index": None,
    "cache/fetch": None,
    "cache/prefetch": None,
    "cache": None,
    "daemon/protocol": ["lib"],
    "daemon/config": None,
    "daemon/state": None,
    "daemon/vfs": None,
    "daemon/reads": None,
    "daemon/writes/journal": ["lib", "cache/model"],
    "daemon/writes/through": None,
    "daemon/writes/overlay": None,
    "daemon/writes/flush": None,
    "daemon/writes/joined": None,
    "daemon/writes": None,
    "daemon/views": None,
    "daemon/fuse": None,
    "daemon/peer": None,
    "daemon/control": None,
    "daemon": None,
    "daemon/supervisor": None,
    "tools/client": None,
    "tools/mpi": None,
    "tools/cli": None,
    "tools/packaging": [],
    "tools/rig": ["lib"],
}

# For each library: what its headers and symbols look like, and the only folders that may use it.
CONFINED = {
    "libfuse": (re.compile(r"fuse3/|fuse[_.]"), ["daemon/fuse", "tools/rig"]),
    "libcurl": (re.compile(r"curl[/_]"), ["cache/source/s3/client"]),
    "pthread_create": (re.compile(r"pthread_create$"), ["lib/base", "tools/rig"]),
    "MPI": (re.compile(r"mpi\.h|MPI_"), ["lib/include", "lib/mpi", "tools/mpi"]),
}

LARGEST_CIRCLE = 3
MOST_FUNCTIONS = 32
PUBLIC_HEADERS = "lib/include"

INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
FUNCTION = re.compile(r"^(?!typedef)(?:\w[\w *]*[ *])?[a-z]\w* \((?!\*)", re.MULTILINE)


class Use(NamedTuple):
    """`user` needs `name`, a header or a symbol, from `origin`, or else from outside the project."""

    user: str
    name: str
    origin: str | None


class Fault(NamedTuple):
    file: str
    text: str


def is_below(path: str, folders: list[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def layer_of(file: str) -> str | None:
    for depth, folder in enumerate(map(str, Path(file).parents)):
        if folder in LAYERS and ("/" in folder or depth == 0):
            return folder
    return None


def may_use(layer: str, other: str) -> bool:
    order, only = list(LAYERS), LAYERS[layer]
    is_above = order.index(other) < order.index(layer)
    return other == layer or (is_above and (only is None or is_below(other, only)))


def read_sources(top: Path) -> dict[str, str]:
    tops = sorted({Path(layer).parts[0] for layer in LAYERS})
    paths = sorted(path for name in tops for path in (top / name).rglob("*.[ch]"))
    return {str(path.relative_to(top)): path.read_text() for path in paths}


def includes(sources: dict[str, str]) -> Iterator[Use]:
    for file, text in sources.items():
        for name in INCLUDE.findall(text):
            places = (name, f"{PUBLIC_HEADERS}/{name}", str(Path(file).parent / name))
            yield Use(file, name, next((place for place in places if place in sources), None))


def calls(top: Path, build: Path, sources: dict[str, str]) -> Iterator[Use]:
    files = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = (build / entry["file"]).resolve()
        if path.is_relative_to(top) and str(path.relative_to(top)) in sources:
            files[entry["output"]] = str(path.relative_to(top))
    symbols = subprocess.run(["nm", "-APg", *files], cwd=build, capture_output=True, text=True, check=False)
    if symbols.returncode:
        sys.exit(f"layers.py: build everything in {build} first")

    origins, needs = defaultdict(list), []
    for line in symbols.stdout.splitlines():
        output, name, kind = line.split()[:3]
        if kind == "U":
            needs.append((files[output.removesuffix(":")], name))
        else:
            origins[name].append(files[output.removesuffix(":")])
    for user, name in needs:
        near = [
            file for file in origins[name] if layer_of(file) == layer_of(user)
        ]  # programs may share a name
        yield Use(user, name, next(iter(near + origins[name]), None))


def misplaced_uses(uses: list[Use]) -> Iterator[Fault]:
    names = defaultdict(set)
    for user, name, origin in uses:
        layer, other = layer_of(user), origin and layer_of(origin)
        if layer and other and not may_use(layer, other):
            names[user, f"{other}/"].add(name)
        for library, (pattern, folders) in CONFINED.items():
            if not origin and pattern.match(name) and not is_below(user, folders):
                names[user, library].add(name)
    for (user, other), used in names.items():
        yield Fault(user, f"may not use {other}: {', '.join(sorted(used))}")


def circles(uses: list[Use]) -> Iterator[Fault]:
    """Reports each circle inside a layer, with its thinnest links, which are the likeliest places to cut."""
    links: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for user, name, origin in uses:
        if origin and origin != user and layer_of(origin) == layer_of(user):
            links[user][origin].add(name)

    def reached_from(start: str) -> set[str]:
        reached, waiting = {start}, [start]
        while waiting:
            new = links.get(waiting.pop(), {}).keys() - reached
            reached |= new
            waiting += new
        return reached

    reached = {file: reached_from(file) for file in links}
    groups = {frozenset(other for other in reached[file] if file in reached.get(other, ())) for file in links}
    for group in sorted(sorted(group) for group in groups if len(group) > LARGEST_CIRCLE):
        inside = sorted((len(names), a, b) for a in group for b, names in links[a].items() if b in group)
        lines = [f"is in a circle of {len(group)} files: {' '.join(Path(file).name for file in group)}"]
        for _, a, b in inside[: 3 * len(group)]:
            lines.append(f"    {Path(a).name} -> {Path(b).name}: {', '.join(sorted(links[a][b])[:4])}")
        yield Fault(group[0], "\n".join(lines))


def find_faults(top: Path, build: Path) -> Iterator[Fault]:
    sources = read_sources(top)
    for file, text in sources.items():
        count = len(FUNCTION.findall(text))
        if not layer_of(file):
            yield Fault(file, "is in a folder that the table of tools/layers.py lacks")
        if file.endswith(".h") and count > MOST_FUNCTIONS and not is_below(file, [PUBLIC_HEADERS]):
            yield Fault(file, f"has {count} functions; a header may have {MOST_FUNCTIONS}")
    uses = [*includes(sources), *calls(top, build, sources)]
    yield from misplaced_uses(uses)
    yield from circles(uses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--build", type=Path, default=TOP / "build", metavar="DIRECTORY")
    parser.add_argument("paths", nargs="*", metavar="PATH")
    options = parser.parse_args()
    if not (options.build / "compile_commands.json").exists():
        sys.exit(f"layers.py: {options.build} is not a build directory")
    faults = [
        fault
        for fault in sorted(find_faults(TOP, options.build))
        if not options.paths or is_below(fault.file, options.paths)
    ]
    for fault in faults:
        print(f"{fault.file}: {fault.text}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
