"""Turning the objects in a class's state, such as quantised tensors, into plain values and back.

Unpacking imports nothing and calls no constructor: it only fills in classes of the optimizer's own packages, and
tensor subclasses by torch's protocol for them.
"""

import enum
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from zerorng._compat.tensors import is_dtensor

TAG = "zerorng_packed"  # The key that marks a dict as a packed value, and says of what kind.
_PLAIN = (bool, int, float, complex, str, bytes, range, type(None), torch.dtype, torch.device, np.generic, np.ndarray)
_SEQUENCES = (list, tuple, set, frozenset)
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type)


def packages_of(kind: type) -> frozenset[str]:
    """The top-level packages that define an optimizer class and its bases, other than torch."""
    tops = frozenset(base.__module__.partition(".")[0] for base in kind.__mro__)
    return tops - {"torch", "builtins", "abc"} or frozenset({kind.__module__})


def pack(value: Any, packages: frozenset[str], *, notes_devices: bool = False) -> Any:
    """A value made of plain ones, as far as that can be done. Plain tensors are not copied.

    With `notes_devices`, a tensor that is on an accelerator goes back there when it is unpacked.
    """

    def convert(item: Any) -> Any:
        kind = type(item)
        name, is_own = f"{kind.__module__}:{kind.__qualname__}", kind.__module__.partition(".")[0] in packages
        if isinstance(item, torch.Tensor) and hasattr(item, "__tensor_flatten__") and not is_dtensor(item):
            names, context = item.__tensor_flatten__()
            parts = {each: getattr(item, each) for each in names}
            form = {"shape": tuple(item.shape), "stride": item.stride()}
            return {TAG: "tensor", "class": name, "context": context, "parts": _map(parts, convert)} | form
        if type(item) is torch.Tensor and (order := _order_in_memory(item)) is not None:
            # A product with it rounds otherwise than with its contiguous copy.
            return {TAG: "permuted", "order": order, "tensor": convert(item.permute(order))}
        if isinstance(item, torch.Tensor):
            return {TAG: "on_device", "tensor": item} if notes_devices and not item.is_cpu else item
        if isinstance(item, torch.Generator):
            return {TAG: "generator", "on_host": item.device.type == "cpu", "state": item.get_state()}
        if isinstance(item, enum.Enum) and is_own:
            return {TAG: "enum", "class": name, "name": item.name}
        if is_own and hasattr(item, "__dict__"):
            return {TAG: "object", "class": name, "attributes": _map(vars(item), convert)}
        return item

    return _map(value, convert)


def unpack(value: Any, packages: frozenset[str] | None, device: torch.device) -> Any:
    """The value again. The tensors inside its objects go to `device`. With no `packages`, objects stay packed."""

    def inside(item: Any) -> Any:
        return made.to(device) if type(made := convert(item)) is torch.Tensor else made

    def convert(item: Any) -> Any:
        if not _is_packed(item):
            return item
        if item[TAG] == "on_device":
            return item["tensor"].to(device)
        if item[TAG] == "permuted":
            return convert(item["tensor"]).contiguous().permute(np.argsort(item["order"]).tolist())
        if packages is None:
            return item
        if item[TAG] == "generator":
            return torch.Generator("cpu" if item["on_host"] else device).set_state(item["state"].cpu())
        if item[TAG] == "tensor":
            kind = _find(item["class"], _is_flattenable)
            parts = _map(item["parts"], inside)
            return kind.__tensor_unflatten__(parts, item["context"], item["shape"], item["stride"])
        kind = _find(item["class"], lambda kind: kind.__module__.partition(".")[0] in packages)
        if item[TAG] == "enum":
            return kind.__members__[item["name"]]
        made = object.__new__(kind)
        vars(made).update(_map(item["attributes"], inside))
        return made

    return _map(value, convert)


def is_code(value: Any) -> bool:
    """Whether an option is a function or the like, which comes with the program and not with a checkpoint."""
    return isinstance(value, (*_CODE, torch.memory_format, enum.Enum)) or (
        callable(value) and not hasattr(value, "state_dict")
    )


def first_unsavable(packed: Any) -> str | None:
    """The name of a type in a packed value that a checkpoint can't hold."""
    odd = (leaf for leaf in leaves(packed) if not isinstance(leaf, _PLAIN))
    return next((type(leaf).__name__ for leaf in odd if type(leaf) not in (torch.Tensor, torch.nn.Parameter)), None)


def leaves(value: Any) -> Iterator[Any]:
    """All that is in nested containers, keys included."""
    if isinstance(value, (dict, deque, *_SEQUENCES)):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def map_tensors(value: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of a packed value's containers, with its tensors converted."""

    def each(item: Any) -> Any:
        if _is_packed(item):
            return {key: _map(part, each) for key, part in item.items()}
        return convert(item) if isinstance(item, torch.Tensor) else item

    return _map(value, each)


def _order_in_memory(tensor: torch.Tensor) -> list[int] | None:
    """The dimensions from the outermost in, of a tensor that is a contiguous one transposed."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return None
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def _is_flattenable(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_unflatten__")


def _is_packed(value: Any) -> bool:
    return isinstance(value, dict) and TAG in value


def _map(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict) and not _is_packed(value):
        made = value.copy()
        for key in value:
            made[key] = _map(value[key], convert)
        return made
    if type(value) is deque:
        return deque((_map(item, convert) for item in value), value.maxlen)
    if type(value) in _SEQUENCES:
        return type(value)(_map(item, convert) for item in value)
    return convert(value)


def _find(name: str, is_allowed: Callable[[type], bool]) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type) or not is_allowed(found):
        raise ValueError(
            f"The saved state holds a {name}, which is no class of this optimizer's that the program has imported. "
            "Load it with the version of the optimizer's package that saved it."
        )
    return found
