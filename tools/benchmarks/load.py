"""What a load is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from rig import Share

from .ways import WAYS, Way

Figures = dict[str, float]

# The baseline of a figure that is held against the time that the data needs on the link.
LINK = "link"

# Copying everything first is no answer where the data does not fit, or little of it is wanted.
WITHOUT_STAGE = tuple(way for way in WAYS if way != "stage")


@dataclass(frozen=True)
class Workload:
    """A load whose data has been made. `size` is the bytes that its reader needs."""

    size: int
    run: Callable[[Way], Figures]
    bandwidth: float | None = None  # of a link of its own
    close: Callable[[], None] = lambda: None


@dataclass(frozen=True)
class Load:
    name: str
    summary: str
    prepare: Callable[[Share], Workload]
    baselines: Mapping[str, str] = field(default_factory=dict)  # by figure: LINK, or a way
    ways: tuple[str, ...] = WAYS
    worst_of: tuple[str, ...] = ()  # figures whose highest ratio is reported too
