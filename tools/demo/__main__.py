"""Runs a torchvision ImageFolder loader with and without Stoker, and prints the epoch times side by side."""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig import RigError, Share, StokerMount, scratch_directory
from rig.script import run_script

from .pictures import make_pictures
from .training import Epoch, LayoutError, run_epochs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/quickstart", description=__doc__)
    add = parser.add_argument
    add("directory", nargs="?", type=Path, metavar="DIR", help="your images, a directory for each class")
    add("--simulate", action="store_true", help="put DIR behind the simulated share too")
    add("--images", type=int, default=4000, metavar="N", help="how many to make without DIR; default: 4000")
    add("--epochs", type=int, default=3, metavar="N", help="default: 3")
    options = parser.parse_args()
    if options.images < 1 or options.epochs < 1:
        parser.error("--images and --epochs must be at least 1")
    if options.directory is not None and not options.directory.is_dir():
        raise RigError(f"{options.directory}: not a directory")
    return options


@contextmanager
def source_of(images: Path, scratch: Path, simulated: bool) -> Iterator[Path]:
    """A simulated share is mounted anew each time, so that neither run finds the other's pages."""
    if simulated:
        with Share(scratch, disk=images) as share:
            yield share.path
    else:
        yield images


def print_table(plain: list[Epoch], cached: list[Epoch]) -> None:
    print(f"\n{'epoch':>5}  {'without Stoker':>14}  {'with Stoker':>11}  {'speed-up':>8}")
    for number, (before, after) in enumerate(zip(plain, cached, strict=True), 1):
        ratio = before.seconds / after.seconds
        print(f"{number:5}  {before.seconds:12.2f} s  {after.seconds:9.2f} s  {ratio:7.1f}x")
    print(f"\nBoth runs loaded the same {plain[0].images} images. Stoker's first epoch includes its mount.")


def main() -> int:
    options = parse_arguments()
    simulated = options.simulate or options.directory is None
    with scratch_directory() as scratch:
        images = (options.directory or scratch / "images").resolve()
        if options.directory is None:
            print(f"Making {options.images} JPEGs", flush=True)
            make_pictures(images, options.images)
        if simulated:
            print("The images are behind a simulated share: 2 ms a round trip, 200 MB/s", flush=True)

        # Stoker goes first, so that whatever a real source caches counts against it.
        print("Loading with Stoker, mounted with --read-only", flush=True)
        with source_of(images, scratch, simulated) as source:
            started = time.monotonic()
            with StokerMount(source, scratch / "mount", "--read-only", cache=scratch / "cache") as mount:
                try:
                    cached = run_epochs(mount.path, options.epochs, started)
                except LayoutError as error:
                    cause = str(error).replace(str(mount.path), str(images))
                    raise RigError(
                        f"{images}: expected a directory of images for each class. {cause}"
                    ) from None
        print("Loading without Stoker", flush=True)
        with source_of(images, scratch, simulated) as source:
            plain = run_epochs(source, options.epochs, time.monotonic())

    if [epoch.checksum for epoch in plain] != [epoch.checksum for epoch in cached]:
        raise RigError(f"{images}: the two runs loaded different pixels; did the images change meanwhile?")
    print_table(plain, cached)
    if not simulated:
        print("On a local disk there is nothing to gain: --simulate shows these images on a slow share.")
    return 0


if __name__ == "__main__":
    run_script("quickstart", main)
