"""Every load, by name."""

from . import big_files, columns, epochs, oversized, scale, scattered, selective, shards, text

LOADS = {
    load.name: load
    for module in (epochs, big_files, oversized, shards, scattered, columns, selective, text, scale)
    for load in module.LOADS
}
DEFAULT_LOADS = ("images", "manifest", "tiny", "model", "stream")
