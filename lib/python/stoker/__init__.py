"""Stoker keeps accelerators fed: cached mounts of slow shared storage, and a store for tensors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import (
    ConflictError,
    DamagedError,
    Error,
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
)
from ._mount import Mount, mount
from ._sampler import PlannedSampler

if TYPE_CHECKING:
    from ._batches import Batches, Totals
    from ._partition import partition
    from ._snapshot import TensorInfo
    from ._store import Store

__all__ = [
    "Batches",
    "ConflictError",
    "DamagedError",
    "Error",
    "Mount",
    "NotFoundError",
    "PlannedSampler",
    "StorageError",
    "Store",
    "TensorInfo",
    "Totals",
    "UnsupportedError",
    "UsageError",
    "mount",
    "partition",
]

# These need NumPy, which a program that only mounts should not wait for.
_LAZY = {
    "Batches": "._batches",
    "Totals": "._batches",
    "Store": "._store",
    "TensorInfo": "._snapshot",
    "partition": "._partition",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
