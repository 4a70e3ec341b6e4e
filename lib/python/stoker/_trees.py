"""Nested state as JSON beside flat tensors, with no pickle.

Each top-level key whose value is not itself an array has a tree, in the member `python:KEY` of the store's
extra. The module versions of a top-level state_dict are `python-metadata`. Each is {"version": 1, "value":
NODE}, where a node is:

    null, a boolean, a number, a string, an array of nodes    itself
    {"tensor": NAME}, {"scalar": NAME}                        that tensor; as a NumPy scalar
    {"dict": [KEY, VALUE, ...]}, "ordered", "counter"         a mapping; "ordered" may have "metadata" too
    {"tuple": [...]}, "set", "frozenset", "complex"           made of those nodes
    {"int": "0x..."}, {"float": "nan"}                        an integer past 63 bits; a float not finite
    {"bytes": BASE64}, {"text": BASE64}                       bytes; a string with a NUL or a lone surrogate
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ._arrays import as_scalar, is_array, is_tensor
from ._errors import DamagedError, UnsupportedError, UsageError

VERSION = 1
MAX_DEPTH = 16

MEMBER_PREFIX = "python:"
# The versions of a model's modules, which torch hangs on a state_dict and looks for when it loads one.
METADATA_MEMBER = "python-metadata"

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}


def add_array(arrays: dict[str, Any], name: str, value: Any) -> None:
    if name in arrays:
        raise UsageError(f"{name}: two values have this name, once their keys are joined by dots")
    arrays[name] = value


def _encode_plain(value: Any, name: str) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else {"int": hex(value)}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, complex):
        return {"complex": [_encode_plain(value.real, name), _encode_plain(value.imag, name)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, str):
        data = value.encode(errors="surrogatepass")
        is_plain = b"\0" not in data and data == value.encode(errors="ignore")
        return value if is_plain else {"text": base64.b64encode(data).decode()}
    raise UsageError(
        f"{name}: a {type(value).__name__} cannot be stored; only arrays, tensors, numbers, strings, bytes, "
        "None, and lists, tuples, sets and dicts of those can"
    )


def _encode_key(key: Any, name: str, depth: int) -> Any:
    if is_tensor(key):
        raise UsageError(f"{name}: a tensor cannot be a key; pass the state_dict()")
    return _encode(key, name, None, depth)


def _encode(value: Any, name: str, arrays: dict[str, Any] | None, depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise UsageError(f"{name}: nests deeper than the limit of {MAX_DEPTH} levels")
    if is_array(value):
        if arrays is None:
            return _encode_plain(value.item() if isinstance(value, np.generic) else value, name)
        add_array(arrays, name, value)
        return {"scalar" if isinstance(value, np.generic) else "tensor": name}

    if isinstance(value, Mapping):
        kind = next((kind for kind, type_ in _MAPPINGS.items() if isinstance(value, type_)), "dict")
        items = []
        for key, item in value.items():
            items += [_encode_key(key, name, depth + 1), _encode(item, f"{name}.{key}", arrays, depth + 1)]
        if kind == "ordered" and (metadata := getattr(value, "_metadata", None)) is not None:
            return {kind: items, "metadata": _encode(metadata, name, None, depth + 1)}
        return {kind: items}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}.{index}", arrays, depth + 1) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, set | frozenset):
        items = [_encode_key(item, name, depth + 1) for item in value]
        return {"set" if isinstance(value, set) else "frozenset": items}
    return _encode_plain(value, name)


def encode(value: Any, name: str, arrays: dict[str, Any] | None) -> dict[str, Any]:
    """The member for `value`. Its arrays go to `arrays`, under their keys joined by dots."""
    return {"version": VERSION, "value": _encode(value, name, arrays, 1)}


def flatten(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays of `state` by name, and the members that say the rest."""
    if not isinstance(state, Mapping):
        raise UsageError(f"expected a dict of tensors by name, not a {type(state).__name__}")
    arrays: dict[str, Any] = {}
    members = {}
    for key, value in state.items():
        if not isinstance(key, str):
            raise UsageError(f"{key!r}: a name must be a string, not {type(key).__name__}")
        if is_array(value):
            add_array(arrays, key, value)
        elif _encode_plain(key, key) is key:
            members[MEMBER_PREFIX + key] = encode(value, key, arrays)
        else:
            raise UsageError(f"{key!r}: a name must be Unicode text without a NUL")
    if (metadata := getattr(state, "_metadata", None)) is not None:
        members[METADATA_MEMBER] = encode(metadata, "_metadata", None)
    return arrays, members


def _tree_of(member: Any, name: str) -> Any:
    if not isinstance(member, dict) or "value" not in member:
        raise DamagedError(f"{name}: its description is malformed")
    if member.get("version") != VERSION:
        raise UnsupportedError(
            f"{name}: written in version {member.get('version')}; upgrade Stoker to read it"
        )
    return member["value"]


def _names_in(node: Any) -> Iterator[str]:
    if isinstance(node, list):
        for item in node:
            yield from _names_in(item)
    elif isinstance(node, dict):
        for kind, content in node.items():
            if kind in ("tensor", "scalar"):
                yield str(content)
            else:
                yield from _names_in(content)


def tensor_names(member: Any, name: str) -> list[str]:
    return list(_names_in(_tree_of(member, name)))


def _decode(node: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    (kind,) = node.keys() - {"metadata"}
    content = _decode(node[kind], arrays)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](dict(zip(content[::2], content[1::2], strict=True)))
        if "metadata" in node:
            mapping._metadata = _decode(node["metadata"], arrays)
        return mapping
    if kind == "tensor":
        return arrays[content]
    if kind == "scalar":
        return as_scalar(arrays[content])
    return _LEAVES[kind](content)


_LEAVES: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "int": lambda digits: int(digits, 16),
    "float": float,
    "complex": lambda parts: complex(*parts),
    "bytes": base64.b64decode,
    "text": lambda data: base64.b64decode(data).decode(errors="surrogatepass"),
}


def decode(member: Any, name: str, arrays: Mapping[str, Any]) -> Any:
    tree = _tree_of(member, name)
    try:
        return _decode(tree, arrays)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"{name}: its description is malformed ({error!r})") from None
