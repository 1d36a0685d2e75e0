"""Seeing every operator that a piece of code calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class OpWatch(TorchDispatchMode):
    """A context in which `handle(operator, args, kwargs)` is called in place of each operator."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def name_of(operator: Any) -> tuple[str, str]:
    """An operator's namespace, and its name without the overload."""
    namespace, _, name = operator._schema.name.partition("::")
    return namespace, name


def is_pointwise(name: str) -> bool:
    """Whether torch says of any overload of this ATen operator that it works on each element alone."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
