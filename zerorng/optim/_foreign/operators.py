"""What the operators that a class calls say about it, whatever the values happen to be."""

import functools
from typing import Any

import torch

from zerorng._compat.op_watch import is_pointwise, name_of
from zerorng.optim._packing import leaves

# Those that leave every element by itself, and that torch does not call pointwise.
_HARMLESS = frozenset(
    [
        "_to_copy",
        "_unsafe_view",
        "alias",
        "clone",
        "copy",
        "detach",
        "empty_like",
        "fill",
        "full_like",
        "lerp",
        "lift_fresh",
        "masked_fill",
        "new_empty",
        "new_full",
        "new_ones",
        "new_zeros",
        "ones_like",
        "view",
        "view_as_complex",
        "view_as_real",
        "zero",
        "zeros_like",
    ]
)
_COMMUNICATION = ("c10d", "_c10d_functional")
_CHECKS = ("any", "all")  # as for inf and NaN


class Communicates(Exception):
    """The sign that a class has tried to reach other processes, which a trial must not."""


class Operators:
    """The handler of an `OpWatch` that notes what is done to tensors of several elements."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, list[Any]]] = []  # The elementwise ones, with their numbers.
        self.unknown: str | None = None  # The first that may not be elementwise.
        self.reduction: str | None = None  # The first that merged elements into a value which then met many.
        self._merged: dict[int, tuple[torch.Tensor, str]] = {}  # Such values by their id, and where they came from.

    def __call__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        namespace, name = name_of(operator)
        if namespace in _COMMUNICATION:
            raise Communicates
        given = list(leaves([args, kwargs]))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        if name == "_local_scalar_dense" and tensors[0].is_meta:
            return tensors[0].new_ones((), device="cpu").item()
        result = operator(*args, **kwargs)
        largest = max((each.numel() for each in tensors), default=0)
        if largest > 1 and namespace == "aten" and _is_elementwise(name):
            if name.rstrip("_") not in _HARMLESS or name.startswith("lerp"):
                self.calls.append((name, [each for each in given if isinstance(each, int | float | str)]))
        elif largest > 1:
            self.unknown = self.unknown or name
        if namespace == "aten" and self.reduction is None:
            self._follow(name, tensors, [each for each in leaves(result) if isinstance(each, torch.Tensor)], operator)
        return result

    def _follow(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor], operator: Any) -> None:
        source = next((self._merged[id(each)][1] for each in given if id(each) in self._merged), None)
        largest = max((each.numel() for each in given if id(each) not in self._merged), default=0)
        shrinks = made and max(each.numel() for each in made) < largest
        if source is not None and largest > 1:
            self.reduction = source
        elif source is not None or (
            shrinks and not operator.is_view and not _is_elementwise(name) and name not in _CHECKS
        ):
            self._merged.update({id(each): (each, source or name) for each in made})


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name.startswith("_fused_"):
        return True
    if name.startswith("_foreach_"):
        name = name.removeprefix("_foreach_")
        return name.rstrip("_") not in ("norm", "max", "powsum", "mm")
    name = name if name.endswith("__") else name.rstrip("_")
    return name in _HARMLESS or is_pointwise(name)
