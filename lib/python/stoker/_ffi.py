"""Calls into the C libraries. ctypes releases the GIL for the length of each."""

import ctypes
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from . import _locate
from ._errors import (
    ConflictError,
    DamagedError,
    Error,
    NotFoundError,
    StorageError,
    UnsupportedError,
    UsageError,
)

# By StokerErrorCode.
_EXCEPTIONS: dict[int, type[Error]] = dict(
    enumerate(
        (
            StorageError,
            UsageError,
            ConflictError,
            NotFoundError,
            ConflictError,
            DamagedError,
            UnsupportedError,
        )
    )
)


def code_of(failure: Exception | None) -> int:
    """The StokerErrorCode that is raised as the same class; or -1, which is raised as Error."""
    return next((code for code, kind in _EXCEPTIONS.items() if type(failure) is kind), -1)


class _GError(ctypes.Structure):
    _fields_ = (("domain", ctypes.c_uint32), ("code", ctypes.c_int), ("message", ctypes.c_char_p))


@functools.cache
def _load(library: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_locate.library(library))
    except OSError as error:
        raise Error(f"cannot load lib{library}: {error}; install it, or set $STOKER to the command") from None


class Function:
    """A C function, looked up at its first call. With `raises`, its last parameter is a GError **."""

    def __init__(
        self, name: str, result: Any, *parameters: Any, library: str = "stoker", raises: bool = False
    ) -> None:
        self._name, self._library, self._raises = name, library, raises
        self._types = (result, *parameters, *[ctypes.c_void_p] * raises)

    @functools.cached_property
    def _call(self) -> Any:
        return ctypes.CFUNCTYPE(*self._types)((self._name, _load(self._library)))

    def __call__(self, *arguments: Any) -> Any:
        if not self._raises:
            return self._call(*arguments)
        error = ctypes.POINTER(_GError)()
        result = self._call(*arguments, ctypes.byref(error))
        if not error:
            return result
        exception = _EXCEPTIONS.get(error[0].code, Error)(error[0].message.decode(errors="replace"))
        _error_free(error)
        raise exception


_error_free = Function("stoker_error_free", None, ctypes.c_void_p)
free = Function("stoker_free", None, ctypes.c_void_p)


def _free_unless_forked(release: Callable[[int], object], address: int, owner: int) -> None:
    if os.getpid() == owner:
        release(address)


class Handle:
    """Owns a C object, and stands for it as an argument. A forked child never frees its parent's."""

    def __init__(self, address: int, release: Callable[[int], object]) -> None:
        self._as_parameter_ = ctypes.c_void_p(address)
        self._finalizer = weakref.finalize(self, _free_unless_forked, release, address, os.getpid())
        self._finalizer.atexit = False  # another thread may still be using it

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self._finalizer()


def text(value: str) -> bytes:
    """`value` as a C string."""
    if not isinstance(value, str):
        raise UsageError(f"{value!r}: must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise UsageError(f"{value!r}: must not hold a NUL")
    return value.encode(errors="surrogatepass")


def whole(value: Any, name: str, least: int = 0, limit: int = 2**63) -> int:
    """`value` as a C integer, which ctypes would let wrap."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name}: must be an integer, not {value!r}") from None
    if not least <= number < limit:
        raise UsageError(
            f"{name}: must be {f'at least {least}' if number < least else f'below {limit}'}, not {number}"
        )
    return number


def path(value: str | os.PathLike[str]) -> bytes:
    if b"\0" in (encoded := os.fsencode(value)):
        raise UsageError(f"{value!r}: must not hold a NUL")
    return encoded


def strings(values: Iterable[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """An array that ends in NULL."""
    items = [*values, None]
    return (ctypes.c_char_p * len(items))(*items)


def take_text(address: int) -> str:
    """Frees a string that a C function returned."""
    try:
        return ctypes.string_at(address).decode()
    finally:
        free(address)


class Texts:
    """C strings in one buffer. `addresses` are valid for as long as this is referred to."""

    def __init__(self, values: Iterable[str]) -> None:
        encoded = [text(value) for value in values]
        self._buffer = ctypes.create_string_buffer(b"\0".join(encoded))
        sizes = (len(item) + 1 for item in encoded)
        self.addresses = list(itertools.accumulate(sizes, initial=ctypes.addressof(self._buffer)))[:-1]
