"""Where the built programs are."""

import os
import shutil
from pathlib import Path

from .errors import RigError

BUILD = Path(__file__).resolve().parents[2] / "build"


def find_program(variable: str, default: str | Path) -> Path:
    """Returns the program that the environment `variable` names, or else `default`."""
    name = os.environ.get(variable) or str(default)
    found = shutil.which(name)
    if found is None:
        raise RigError(f"{name}: no such program; build or install it, or set ${variable}")
    return Path(found).absolute()
