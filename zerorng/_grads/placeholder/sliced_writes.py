"""Elementwise edits, which each rank makes on its own slice. A function here returns whether it has made one."""

from typing import Any

import torch

from zerorng._compat import operators
from zerorng._compat.callers import is_in_clipping_tool
from zerorng._compat.tensors import is_dtensor
from zerorng._grads import formulas
from zerorng._grads.formulas import Formula
from zerorng._grads.maps import Map
from zerorng._grads.placeholder import whole
from zerorng._grads.placeholder.views import View
from zerorng._protocol import edits

aten = torch.ops.aten
_BY_A_NUMBER = {aten.mul_: edits.MULTIPLY, aten.div_: edits.DIVIDE}
_UNTAGGED = {aten.fill_, aten.zero_, aten.copy_, aten.masked_fill_, aten.nan_to_num_, aten.threshold_, aten.lerp_}
_last_factor: list[tuple[torch.Tensor | None, float]] = [(None, 0.0)]


def is_live(tensor: Any) -> bool:
    """Whether this is a view of a gradient that is spread over the ranks."""
    return isinstance(tensor, View) and tensor.source.formula is None and tensor.source.local_values() is None


def edit(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    packet = func.overloadpacket
    if not packet.__name__.endswith("_") or not args or not is_live(args[0]):
        return False
    if args[0].is_whole and _edit_by_a_number(packet, *args, **kwargs):
        return True
    if packet is aten.copy_ and args[0].span == (0, args[0].source.shape.numel()):
        return assign(*args[:2])
    if packet is aten.nan_to_num_ and args[0].dtype == torch.bfloat16:  # The largest FP32 number would show as inf.
        limits, given = torch.finfo(torch.bfloat16), (*args[1:], None, None, None)
        args = (args[0], *(b if a is None else a for a, b in zip(given, (0.0, limits.max, limits.min), strict=False)))
    is_elementwise = torch.Tag.pointwise in func.tags or packet in _UNTAGGED
    return is_elementwise and torch.Tag.nondeterministic_seeded not in func.tags and _map(func, args, kwargs)


def assign(target: View, values: torch.Tensor) -> bool:
    """Replace the whole gradient, as `p.grad = values` does."""
    source = target.source
    if isinstance(values, View):
        if values.source is source and values.is_plain and target.is_plain:
            return True
        values = whole.values_of(values)
    values = values.expand(target.shape).to(target.device, target.dtype, copy=True)
    source.owner.assign(source.param.index, values.contiguous().view(source.shape))
    return True


def number(target: View, value: Any) -> float | None:
    """A real number, given as one or as a tensor. torch's clipping costs one wait for an accelerator in all."""
    if not isinstance(value, torch.Tensor):
        return float(value) if isinstance(value, int | float) else None
    if value.numel() != 1 or value.dim() > target.dim() or value.is_complex() or isinstance(value, View):
        return None
    if type(value) is not torch.Tensor or value.is_cpu:
        return float(value)
    if not is_in_clipping_tool():  # Only there is the tensor sure not to change from one gradient to the next.
        return target.source.owner.read_number(value)
    tensor, factor = _last_factor[0]
    if tensor is not value:
        _last_factor[0] = value, (factor := target.source.owner.read_number(value))
    return factor


def unscale(tensors: list[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """GradScaler's check. The sum holds any rank's overflow, so all ranks see it."""
    ours = {id(tensor): tensor.source for tensor in tensors if isinstance(tensor, View) and tensor.is_whole}
    ours = {id(tensor): ours[id(tensor)] for tensor in tensors if id(tensor) in ours and is_live(tensor)}
    if others := [tensor for tensor in tensors if id(tensor) not in ours]:
        whole.run(operators.unscale_.default, (others, found_inf, inverse_scale), {})
    if not all([owner.all_finite() for owner in dict.fromkeys(source.owner for source in ours.values())]):  # noqa: C419
        found_inf.fill_(1.0)
    factor = float(inverse_scale)
    for source in ours.values():
        source.owner.edit(source.param.index, edits.MULTIPLY, factor)


def _edit_by_a_number(packet: Any, target: View, *values: Any, **options: Any) -> bool:
    """The edits of stock tools. They need no mean, and those of many parameters become one."""
    if any(value is not None for value in options.values()):
        return False
    found: list[tuple[str, float | None]]
    if packet is aten.zero_ or (packet is aten.fill_ and repr(number(target, values[0])) == "0.0"):
        target.source.owner.edit(target.source.param.index, edits.ZERO, None)
        return True
    if packet is aten.neg_:
        found = [(edits.MULTIPLY, -1.0)]
    elif packet in _BY_A_NUMBER:
        found = [(_BY_A_NUMBER[packet], number(target, values[0]))]
    elif packet in (aten.clamp_, aten.clamp_min_, aten.clamp_max_) and not target.is_complex():
        ops = [edits.AT_MOST] if packet is aten.clamp_max_ else [edits.AT_LEAST, edits.AT_MOST]
        found = [(op, number(target, value)) for op, value in zip(ops, values, strict=False) if value is not None]
    else:
        return False
    if not found or any(value is None for _, value in found):
        return False
    for op, value in found:
        target.source.owner.edit(target.source.param.index, op, value)
    return True


def _map(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target, operands = args[0], dict[str, torch.Tensor]()
    source, span = target.source, target.span
    wide = source.param.sum_dtype.to_complex() if target.is_complex() else source.param.sum_dtype

    def formula_of(value: Any) -> Formula:
        if not isinstance(value, torch.Tensor):
            return formulas.constant(value)
        if value is target:
            return formulas.GRADIENT
        if value.device != target.device and value.dim():
            raise TypeError
        if not value.dim() and value.is_floating_point() and (scalar := number(target, value)) is not None:
            return formulas.scalar(scalar, value.dtype)
        if span is None or is_dtensor(source.param.tensor) or not source.owner.takes_operands():
            raise TypeError
        value = whole.values_of(value) if isinstance(value, View) else value.detach()
        if type(value) is not torch.Tensor or value.layout is not torch.strided or not _fits(value, target):
            raise TypeError
        value = value.to(target.device)
        operands[key := f"{source.owner.checksum(value)} for {'x'.join(map(str, target.shape))}"] = value
        return formulas.operand(key)

    if span is None and not target.is_whole:
        return False
    try:
        formula = formulas.call(func, *map(formula_of, args), **{key: formula_of(kwargs[key]) for key in kwargs})
    except TypeError:
        return False
    widened = {key: value.to(wide) if value.dtype == target.dtype else value for key, value in operands.items()}
    if formulas.result_dtype(formula, target.dtype, operands) is None or not is_live(target):
        return False
    if wide != target.dtype and formulas.result_dtype(formula, wide, widened) is None:
        return False
    source.note_use()
    source.owner.map(source.param.index, Map(formula, None if target.is_whole else span), widened, target.shape)
    return True


def _fits(operand: torch.Tensor, target: torch.Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(target.shape), strict=False)
    return operand.dim() <= target.dim() and all(size in (1, wanted) for size, wanted in sizes)
