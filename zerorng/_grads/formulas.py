"""Elementwise operations on one gradient, as JSON, so that a rank can apply to its slice what another has asked for.

A formula is a number, a string or None, or else a list that starts with its kind: the `gradient`, a `call` of an
operator, a `scalar` tensor, a `complex` number, a `dtype`, or an `operand`. That last is a tensor which every rank has,
and goes by a checksum of its values.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch

Formula = Any
Operands = Mapping[str, torch.Tensor]  # by their checksums
GRADIENT: Formula = ["gradient"]


def call(operator: Any, *args: Formula, **kwargs: Formula) -> Formula:
    return ["call", str(operator), list(args), kwargs]


def operand(checksum: str) -> Formula:
    return ["operand", checksum]


def scalar(value: float, dtype: torch.dtype) -> Formula:
    return ["scalar", value, constant(dtype)]


def constant(value: Any) -> Formula:
    """The formula for an argument that is no tensor. It raises TypeError if there is none."""
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"A formula can't hold a {type(value).__name__}.")


def evaluate(formula: Formula, gradient: torch.Tensor, operands: Operands) -> Any:
    """The formula's value. An operator that works in place changes `gradient`."""
    match formula:
        case ["gradient"]:
            return gradient
        case ["call", name, args, kwargs]:
            value = functools.partial(evaluate, gradient=gradient, operands=operands)
            return _operator(name)(*map(value, args), **{key: value(each) for key, each in kwargs.items()})
        case ["operand", checksum]:
            return operands[checksum]
        case ["scalar", number, dtype]:
            return torch.full((), number, dtype=evaluate(dtype, gradient, operands), device=gradient.device)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["dtype", name]:
            return getattr(torch, name)
    return formula


def result_dtype(formula: Formula, dtype: torch.dtype, operands: Operands) -> torch.dtype | None:
    """The dtype of the value for a gradient of `dtype`, found by a trial on the CPU; None if that raises."""
    samples = {key: torch.ones(1, dtype=each.dtype, device="cpu") for key, each in operands.items()}
    try:
        result: torch.Tensor = evaluate(formula, torch.ones(1, dtype=dtype, device="cpu"), samples)
    except (RuntimeError, TypeError, ValueError):
        return None
    return result.dtype


@functools.cache
def _operator(name: str) -> Any:
    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)
