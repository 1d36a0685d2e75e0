"""Python values as JSON, and back. The tables here are all that loading can ever construct.

JSON's own scalars and lists stand for themselves. Any other value is an object with one key, its tag.
"""

from __future__ import annotations

import argparse
import base64
import datetime
import math
import pathlib
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.tensors import dtype_name
from zerorng._compat.modules import METADATA

MAX_DEPTH = 40
Keys = tuple[Any, ...]  # The way to a value from the top of its object.
Node = Any

_DTYPES = {dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NUMPY_SCALARS = {np.dtype(code).name: np.dtype(code).type for code in "?bhilBHILefdFD"}
_FACTORIES = {"none": None} | {kind.__name__: kind for kind in (int, float, list, dict, set)}
_SEQUENCES: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMESPACES: dict[str, type] = {"namespace": argparse.Namespace, "simple_namespace": types.SimpleNamespace}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _NAMESPACES).items()}

# tag: the type, its text, and the value again
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "range": (range, lambda r: f"{r.start} {r.stop} {r.step}", lambda text: range(*map(int, text.split()))),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda value: f"{value.days} {value.seconds} {value.microseconds}",
        lambda text: datetime.timedelta(*map(int, text.split())),
    ),
    "dtype": (torch.dtype, dtype_name, _DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
    "torch_version": (TorchVersion, str, TorchVersion),
}
_TEXT_TAGS = {kind: tag for tag, (kind, _, _) in _TEXTS.items()}


def name_of(name: str, keys: Keys) -> str:
    """As in `model['head.weight']`."""
    return name + "".join(f"[{key!r}]" for key in keys)


def encode(value: Any, name: str, on_tensor: Callable[[torch.Tensor], Node], keys: Keys = ()) -> Node:
    """The node for `value`, which is `name_of(name, keys)`. `on_tensor` may refuse with a TypeError."""

    def inner(item: Any, key: Any) -> Node:
        return encode(item, name, on_tensor, (*keys, key))

    def pairs(mapping: Any) -> Node:
        return [[inner(key, key), inner(item, key)] for key, item in mapping.items()]

    kind = type(value)
    if value is None or kind in (bool, str) or (kind is int and abs(value) < 2**63):
        return value
    if kind is float and math.isfinite(value):
        return value
    try:
        if len(keys) >= MAX_DEPTH:
            raise TypeError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
        if isinstance(value, torch.Tensor):
            return on_tensor(value)
        if kind is np.ndarray:
            return {"ndarray": on_tensor(torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C")))}
        if isinstance(value, np.generic) and value.dtype.name in _NUMPY_SCALARS:
            return {"numpy_scalar": [value.dtype.name, inner(value.item(), "item")]}
        if tag := _TEXT_TAGS.get(kind):
            return {tag: _TEXTS[tag][1](value)}
        tag = _TAGS.get(kind, "")
        if kind in (list, deque) or tag in _SEQUENCES:
            # Sorted, because ranks that hold equal sets must write equal text.
            members = sorted(value, key=repr) if kind in (set, frozenset) else value
            items = [inner(item, index) for index, item in enumerate(members)]
            return items if kind is list else {"deque": [value.maxlen, items]} if kind is deque else {tag: items}
        if kind is OrderedDict and hasattr(value, METADATA):
            return {"module_state": [pairs(value), inner(getattr(value, METADATA), METADATA)]}
        if tag:
            return {tag: pairs(vars(value) if tag in _NAMESPACES else value)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [getattr(value.default_factory, "__name__", "none"), pairs(value)]}
        if hasattr(value, "state_dict"):
            raise TypeError(f"it is a {kind.__name__} inside another value; pass it as a keyword of its own")
        raise TypeError(
            f"it is a {kind.__name__}, which could only be loaded by running code; convert it to numbers, strings, "
            "tensors, lists or dicts"
        )
    except TypeError as error:
        raise CheckpointError(f"{name_of(name, keys)} can't be stored: {error}.") from None


def decode(node: Node, on_tensor: Callable[[Keys, Node], Any], keys: Keys = ()) -> Any:
    """The value again. A malformed node raises ValueError, TypeError, LookupError or the like."""

    def items(nodes: Node) -> list[Any]:
        return [decode(item, on_tensor, (*keys, index)) for index, item in enumerate(_of_type(nodes, list))]

    def pairs(nodes: Node) -> dict[Any, Any]:
        found = ((decode(key, on_tensor, (*keys, None)), item) for key, item in _of_type(nodes, list))
        return {key: decode(item, on_tensor, (*keys, key)) for key, item in found}

    if not isinstance(node, list | dict):
        return node
    if len(keys) >= MAX_DEPTH:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return items(node)
    ((tag, body),) = node.items()
    if tag in ("tensor", "shard"):
        return on_tensor(keys, node)
    if tag == "ndarray":
        tensor = on_tensor(keys, body)
        return tensor.numpy() if isinstance(tensor, torch.Tensor) else tensor  # or else the caller is only looking
    if tag in _TEXTS:
        return _TEXTS[tag][2](_of_type(body, str))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items(body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](pairs(body))
    if tag in _NAMESPACES:
        namespace = _NAMESPACES[tag]()
        vars(namespace).update(pairs(body))
        return namespace
    first, second = _of_type(body, list)
    if tag == "numpy_scalar":
        return _NUMPY_SCALARS[first](decode(second, on_tensor, (*keys, "item")))
    if tag == "deque":
        return deque(items(second), first)
    if tag == "defaultdict":
        return defaultdict(_FACTORIES[first], pairs(second))
    if tag == "module_state":
        state: Any = OrderedDict(pairs(first))
        setattr(state, METADATA, decode(second, on_tensor, (*keys, METADATA)))
        return state
    raise ValueError(f"the tag {tag!r:.40} is unknown")


def _of_type(node: Node, kind: type) -> Any:
    if type(node) is not kind:
        raise ValueError(f"{node!r:.40} is not a {kind.__name__}")
    return node
