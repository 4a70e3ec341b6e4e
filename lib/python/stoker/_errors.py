"""The package's exceptions. Each is also the built-in one that a caller would think of catching."""


class Error(Exception):
    """Stoker failed. The message names the path and the cause."""


class UsageError(Error, ValueError):
    """An argument was refused, and nothing was changed."""


class StorageError(Error, OSError):
    """The storage failed a call."""


class NotFoundError(Error, KeyError, FileNotFoundError):
    """There is no such store, generation or tensor."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would quote it


class ConflictError(Error, RuntimeError):
    """Another committer came first, or a delta's base is not the newest generation."""


class DamagedError(StorageError):
    """A file is malformed, truncated or missing, or fails its checksum."""


class UnsupportedError(Error, ValueError):
    """A newer format, a type that cannot be stored, or input past a limit."""
