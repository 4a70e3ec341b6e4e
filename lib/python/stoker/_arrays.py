"""NumPy arrays and torch tensors as the C library sees them: packed little-endian rows at an address."""

import functools
import importlib
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from ._errors import UsageError

Framework = Literal["numpy", "torch"]

# The names that NumPy, ml_dtypes and torch share, by those of safetensors.
_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "C128": "complex128",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


@functools.cache
def _dtype_of(native: object) -> str | None:
    name = native.name if isinstance(native, np.dtype) else str(native).removeprefix("torch.")
    return _DTYPES.get(name)


def framework_name(dtype: str) -> str:
    return _NAMES.get(dtype, dtype)


@functools.cache
def native_dtype(dtype: str, framework: str) -> Any:
    """The framework's own dtype for one of safetensors."""
    name = framework_name(dtype)
    if framework not in ("numpy", "torch"):
        raise UsageError(f"framework: must be 'numpy' or 'torch', not {framework!r}")
    try:
        if framework == "torch":
            return getattr(importlib.import_module("torch"), name)
        if name.startswith(("bfloat", "float8")):
            return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
        return np.dtype(name).newbyteorder("<")
    except (ImportError, AttributeError, TypeError) as error:
        remedy = "" if framework == "torch" else "; install ml_dtypes, or pass framework='torch'"
        raise UsageError(f"{name}: {framework} cannot hold this dtype ({error}){remedy}") from None


def _pack_tensor(tensor: Any, name: str) -> Any:
    torch = sys.modules["torch"]
    if hasattr(tensor, "full_tensor"):
        raise UsageError(f"{name}: a distributed tensor; pass its to_local() or full_tensor()")
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        raise UsageError(f"{name}: only dense tensors that hold data can be stored")
    if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()


def _pack_array(value: Any, name: str) -> Any:
    if type(value) is not np.ndarray and np.ma.is_masked(value):
        raise UsageError(f"{name}: a masked array would lose its mask; pass its filled()")
    try:
        array = np.asarray(value, order="C")
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
    return array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array


class Array(NamedTuple):
    """`address` is valid for as long as `value` is referred to. `dtype` is a name of safetensors."""

    value: Any
    dtype: str
    shape: tuple[int, ...]
    address: int
    nbytes: int

    @classmethod
    def of(cls, value: Any, name: str = "array") -> "Array":
        """Copies only what is not packed in this machine's memory already. `name` is for messages."""
        if is_tensor(value):
            packed = _pack_tensor(value, name)
            address = packed.data_ptr()
        else:
            packed = _pack_array(value, name)
            address = packed.ctypes.data
        if (dtype := _dtype_of(packed.dtype)) is None:
            raise UsageError(f"{name}: the dtype {packed.dtype} cannot be stored")
        if packed.nbytes and not address:
            raise UsageError(f"{name}: a {type(value).__name__} has no memory of its own")
        return cls(packed, dtype, tuple(packed.shape), address, packed.nbytes)

    @classmethod
    def empty(cls, dtype: str, shape: tuple[int, ...], framework: str = "numpy") -> "Array":
        native = native_dtype(dtype, framework)
        if framework == "torch":
            tensor = sys.modules["torch"].empty(shape, dtype=native, device="cpu")
            return cls(tensor, dtype, shape, tensor.data_ptr(), tensor.nbytes)
        array = np.empty(shape, native)
        return cls(array, dtype, shape, array.ctypes.data, array.nbytes)
