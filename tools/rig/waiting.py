"""Waiting for something that another process does."""

import time
from collections.abc import Callable
from typing import TypeVar

from .errors import RigError

T = TypeVar("T")


def wait_for(
    condition: Callable[[], T], what: str = "a condition", timeout: float = 30, interval: float = 0.01
) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise RigError(f"waited {timeout:g} s in vain for {what}")
        time.sleep(interval)
    return value
