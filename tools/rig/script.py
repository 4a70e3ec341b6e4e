"""The top level of a script that mounts things."""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from .errors import RigError


def run_script(name: str, main: Callable[[], int]) -> NoReturn:
    """Exits with the status of `main`. A signal unwinds it, so that its mounts and files are removed."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        sys.exit(main())
    except (OSError, RigError) as error:
        sys.exit(f"{name}: {error}")
