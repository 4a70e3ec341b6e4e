"""NumPy arrays and torch tensors as the C library sees them: packed little-endian rows at an address."""

import ctypes
import functools
import importlib
import math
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
    "F4": "float4_e2m1fn_x2",  # torch alone; an item holds two values of the last dimension
    "C64": "complex64",
    "C128": "complex128",
}
_DTYPES = {name: dtype for dtype, name in _NAMES.items()}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    """Also of JAX's, TensorFlow's and other arrays that NumPy can take."""
    return hasattr(value, "__array__") and not isinstance(value, str | bytes | type)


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
        remedy = "" if framework == "torch" else "; try framework='torch', or for bf16 and fp8, ml_dtypes"
        raise UsageError(f"{name}: {framework} cannot hold this dtype ({error}){remedy}") from None


def is_packed(value: Any) -> bool:
    """Whether the C library can use the memory of this array or tensor as it is."""
    if not isinstance(value, np.ndarray):
        return bool(value.is_cpu and value.is_contiguous() and not value.is_conj() and not value.is_neg())
    return bool(value.flags.c_contiguous and value.dtype.byteorder != ">")


def dtype_of(value: Any, name: str) -> str:
    """Refuses an array or tensor that cannot be stored."""
    if not isinstance(value, np.ndarray):
        if hasattr(value, "full_tensor"):
            raise UsageError(f"{name}: a distributed tensor; pass its to_local() or full_tensor()")
        if value.layout != sys.modules["torch"].strided or value.is_meta or value.is_nested:
            raise UsageError(f"{name}: only dense tensors that hold data can be stored")
    elif type(value) is not np.ndarray and np.ma.is_masked(value):
        raise UsageError(f"{name}: a masked array would lose its mask; pass its filled()")
    if (dtype := _dtype_of(value.dtype)) is None:
        raise UsageError(f"{name}: the dtype {value.dtype} cannot be stored")
    return dtype


def stored_shape(value: Any, dtype: str) -> tuple[int, ...]:
    shape = tuple(value.shape)
    return (*shape[:-1], 2 * math.prod(shape[-1:])) if dtype == "F4" else shape


def as_scalar(value: Any) -> Any:
    """The NumPy scalar in an array or a tensor of no dimensions."""
    if is_tensor(value):
        raw = value.detach().cpu().reshape(1).view(sys.modules["torch"].uint8).numpy()
        return raw.view(native_dtype(dtype_of(value, "scalar"), "numpy"))[0]
    return value[()]


def as_array(value: Any, name: str) -> Any:
    """A NumPy array or a torch tensor, which shares `value`'s memory if it can."""
    if isinstance(value, np.ndarray) or is_tensor(value):
        return value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _pack(value: Any) -> Any:
    if is_tensor(value):
        return value.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return value.astype(value.dtype.newbyteorder("<") if value.dtype.byteorder == ">" else value.dtype, "C")


def _address_of(array: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # several times faster, where it works
    except (TypeError, ValueError):
        return int(array.ctypes.data)


def allocate(dtype: str, shape: tuple[int, ...], framework: str) -> tuple[Any, int]:
    """A new array, and its address."""
    native = native_dtype(dtype, framework)
    if dtype == "F4":
        if not shape or shape[-1] % 2:
            raise UsageError(f"F4: torch holds these values in pairs, and cannot hold the shape {shape}")
        shape = (*shape[:-1], shape[-1] // 2)
    if framework == "torch":
        tensor = sys.modules["torch"].empty(shape, dtype=native, device="cpu")
        return tensor, tensor.data_ptr()
    array = np.empty(shape, native)
    return array, _address_of(array)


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
        array = as_array(value, name)
        dtype = dtype_of(array, name)
        packed = array if is_packed(array) else _pack(array)
        address = _address_of(packed) if isinstance(packed, np.ndarray) else packed.data_ptr()
        if packed.nbytes and not address:
            raise UsageError(f"{name}: a {type(value).__name__} has no memory of its own")
        return cls(packed, dtype, stored_shape(packed, dtype), address, packed.nbytes)
