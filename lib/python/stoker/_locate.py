"""Where the `stoker` command and the C libraries that go with this package are."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ._errors import Error

_PACKAGE = Path(__file__).resolve().parent
_DEPTH_IN_PREFIX = 4  # PREFIX/lib/python3.X/site-packages/stoker


def _programs_nearby() -> Iterator[Path]:
    yield _PACKAGE / "bin/stoker"
    if (_PACKAGE.parent / "meson.build").exists():
        yield _PACKAGE.parents[2] / "build/tools/stoker"
    for prefix in _PACKAGE.parents[:_DEPTH_IN_PREFIX]:
        yield prefix / "bin/stoker"


def program() -> Path:
    """$STOKER; or else the command that was built or installed with the package; or else the one on $PATH."""
    named = os.environ.get("STOKER")
    for candidate in [named] if named else [*map(str, _programs_nearby()), "stoker"]:
        if found := shutil.which(candidate):
            return Path(found).resolve()
    raise Error(f"{named or 'stoker'}: no such program; install Stoker, or set $STOKER to its command")


def library(name: str) -> str:
    """The path of lib`name`, or else its bare file name, which the dynamic loader looks for."""
    file = f"lib{name}.so.0"
    if directory := os.environ.get("STOKER_LIBRARY_DIR"):
        return str(next(Path(directory).glob(f"*/{file}"), Path(directory, file)))
    if (_PACKAGE / "lib" / file).exists():
        return str(_PACKAGE / "lib" / file)
    try:
        top = program().parents[1]  # a prefix, or a build directory
    except Error:
        return file
    found = (path for pattern in ("lib", "lib64", "lib/*") for path in top.glob(f"{pattern}/{file}"))
    return str(next(found, file))
