"""Stoker keeps accelerators fed: cached mounts of slow shared storage, and a store for tensors."""

from importlib import import_module
from typing import Any

from ._errors import Error, UsageError
from ._mount import Mount, mount
from ._sampler import PlannedSampler

__all__ = ["Error", "Mount", "PlannedSampler", "UsageError", "mount"]

# These need NumPy, which a program that only mounts should not wait for.
_LAZY = {"partition": ".graph"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
