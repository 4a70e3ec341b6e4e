"""Every load, by name. Each module here offers its own as LOADS."""

from importlib import import_module
from pkgutil import iter_modules

from ..load import Load

LOADS: dict[str, Load] = {
    load.name: load
    for module in iter_modules(__path__)
    for load in getattr(import_module(f"{__name__}.{module.name}"), "LOADS", ())
}
DEFAULT_LOADS = ("images", "manifest", "tiny", "model", "stream")
