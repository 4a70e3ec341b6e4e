"""A sampler that tells the mount its order."""

import itertools
import os
import re
import subprocess
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Generic, TypeVar

from . import _locate
from ._errors import Error

Index = TypeVar("Index")

# How many indices one plan holds. A sampler without a length may be endless, and each draw may cost.
_PLAN_LENGTH = 2_000_000
_ENDLESS_PLAN_LENGTH = 16_384


def _mountpoints() -> list[bytes]:
    """Those of Stoker, each ending in a slash, the innermost first."""
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    escaped = [line.split(b" ")[4] for line in lines if b" - fuse.stoker " in line]
    paths = [re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), path) for path in escaped]
    return sorted((path + b"/" for path in paths), key=len, reverse=True)


def _announce(paths: Iterable[bytes]) -> None:
    """Sends each mount its paths. `stoker plan` finds the mount of those that are reached through a link."""
    mountpoints, here = _mountpoints(), os.getcwdb() + b"/"
    orders: dict[bytes | None, list[bytes]] = {}
    for given in paths:
        path = given if given.startswith(b"/") else here + given
        orders.setdefault(next(filter(path.startswith, mountpoints), None), []).append(path)

    complaints = []
    for mountpoint, order in orders.items():
        result = subprocess.run(
            [_locate.program(), "plan", mountpoint or order[0]],
            input=b"\0".join([*order, b""]),
            capture_output=True,
            check=False,
        )
        if result.returncode != 0:
            complaints.append(os.fsdecode(result.stderr).partition("\n")[0].removeprefix("stoker: "))
    if complaints:
        raise Error(complaints[0])


class PlannedSampler(Generic[Index]):
    """Yields what `sampler` yields, and announces each epoch's order to the mount first.

    `paths` gives the file, or the files, of an index: a sequence, a mapping or a function. A batch sampler
    may be wrapped too. Other attributes, such as `set_epoch`, are those of `sampler`. A plan only saves
    time, so one that fails is a warning.
    """

    def __init__(
        self, sampler: Iterable[Index], paths: Sequence[Any] | Mapping[Any, Any] | Callable[[Any], Any]
    ) -> None:
        self.sampler = sampler
        self.paths = paths
        self._has_warned = False

    def __len__(self) -> int:
        return len(self.sampler)  # type: ignore[arg-type]  # its TypeError is what callers expect

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __iter__(self) -> Iterator[Index]:
        # Not itself a generator, so that the sampler draws its seed at the moment it would if unwrapped.
        return self._planned(iter(self.sampler))

    def _planned(self, indices: Iterator[Index]) -> Iterator[Index]:
        length = _PLAN_LENGTH if isinstance(self.sampler, Sized) else _ENDLESS_PLAN_LENGTH
        while order := list(itertools.islice(indices, length)):
            try:
                _announce(path for index in order for path in self._files_of(index))
            except (Error, OSError) as error:
                if not self._has_warned:
                    warnings.warn(f"the order was not announced in full: {error}", RuntimeWarning, 2)
                self._has_warned = True
            yield from order

    def _files_of(self, index: Any) -> Iterator[bytes]:
        if hasattr(index, "tolist"):
            index = index.tolist()
        if isinstance(index, list):
            for member in index:
                yield from self._files_of(member)
            return
        files = self.paths(index) if callable(self.paths) else self.paths[index]
        if isinstance(files, str | bytes | os.PathLike):
            yield os.fsencode(files)
        elif files is not None:
            yield from map(os.fsencode, files)
