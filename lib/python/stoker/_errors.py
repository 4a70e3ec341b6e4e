"""The package's exceptions. Each is also the built-in one that a caller would think of catching."""


class Error(Exception):
    """Stoker failed. The message names the path and the cause."""


class UsageError(Error, ValueError):
    """An argument was refused, and nothing was changed."""
