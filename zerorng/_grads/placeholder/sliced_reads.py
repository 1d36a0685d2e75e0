"""Reductions to one number, to which each rank adds its own slice, and the elementwise steps that lead to them.

`g.abs().max()` gathers nothing, because `g.abs()` is deferred. A function here returns None if it does not apply.
"""

import json
import math
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat import operators
from zerorng._compat.tensors import is_dtensor
from zerorng._grads import formulas
from zerorng._grads.formulas import Formula, call
from zerorng._grads.placeholder.views import View
from zerorng._grads.summaries import MAX, MIN, SUM, Summary

aten = torch.ops.aten
_DEFERRED = {
    *(aten.abs, aten.pow, aten.mul, aten.isnan, aten.isinf, aten.isposinf, aten.isneginf),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
    *(aten.logical_not, aten.logical_and, aten.logical_or, aten.bitwise_not, aten.bitwise_and, aten.bitwise_or),
}
_LONGEST_FORMULA = 2000  # in characters


def defer(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> View | None:
    """The result of an elementwise operation on one gradient, if that is of a kind which programs go on to reduce."""
    packet, views = func.overloadpacket, [arg for arg in args if isinstance(arg, View)]
    if packet is operators.to_copy:
        if not _is_conversion(args[0], **kwargs):
            return None
        kwargs = {"dtype": kwargs["dtype"]}
    elif packet not in _DEFERRED or kwargs or (packet is aten.mul and len(views) < 2):
        return None
    if not views or not views[0].dim():
        return None
    first, param = views[0], views[0].source.param
    if is_dtensor(param.tensor) and packet is not operators.to_copy:
        return None
    if any(view.source.param is not param or view.shape != first.shape or not view.is_contiguous() for view in views):
        return None
    if not all(map(_is_spread, views)) or not all(isinstance(arg, View | int | float) for arg in args):
        return None
    terms = (_formula(arg) if isinstance(arg, View) else arg for arg in args)
    formula = call(func, *terms, **{key: formulas.constant(value) for key, value in kwargs.items()})
    dtype = formulas.result_dtype(formula, param.shown_dtype, {})
    if dtype is None or len(json.dumps(formula)) > _LONGEST_FORMULA:
        return None
    source = first.source.derive(formula, first.shape, dtype)
    return type(first)(source) if first.source.owner.defer(source) else None


def reduce(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (reducer := _REDUCERS.get(func)) is None or not isinstance(view := args[0], View):
        return None
    named = operators.named_arguments(func, args, kwargs)
    dims = [named["dim"]] if isinstance(named.get("dim"), int) else named.get("dim")
    if not _is_over_all(view, dims, func) or not _is_spread(view):
        return None
    if reducer is _norm and _is_the_gradient(view, named.get("dtype")):
        value = view.source.owner.norm(view.source.param.index, float(named.get("ord", 2)))
        return _result(value, (named.get("dtype") or view.dtype).to_real(), view, named)
    if view.numel() < 2 or view.is_complex() or is_dtensor(view.source.param.tensor):
        return None
    try:
        sample = func(torch.ones([2] + [1] * (view.dim() - 1), dtype=view.dtype, device="cpu"), *args[1:], **kwargs)
    except RuntimeError:
        return None
    if isinstance(sample, tuple):
        return tuple(_result(_ask(view, kind, _formula(view)), view.dtype, view, named) for kind in (MIN, MAX))
    if sample.is_complex() or (value := reducer(view, named)) is None:
        return None
    return _result(value, sample.dtype, view, named)


def _is_over_all(view: View, dims: list[int] | None, func: Any) -> bool:
    if not dims:
        return dims is None or func not in (aten.any.dims, aten.all.dims)
    return sorted(dim + view.dim() * (dim < 0) for dim in dims) == list(range(view.dim()))


def _is_conversion(view: View, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any) -> bool:
    is_elsewhere = device not in (None, view.device) or layout not in (None, torch.strided) or options.get("pin_memory")
    is_rearranged = options.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format)
    return dtype not in (None, view.dtype) and not is_elsewhere and not is_rearranged


def _is_spread(view: View) -> bool:
    return view.is_whole and view.source.local_values() is None


def _is_the_gradient(view: View, dtype: torch.dtype | None) -> bool:
    """Whether the view's values are the gradient's, at most widened, and its norm may be taken in `dtype`."""
    shown, formula = view.source.param.shown_dtype, view.source.formula
    is_widened = formula == _as(formulas.GRADIENT, view.dtype) and torch.promote_types(shown, view.dtype) == view.dtype
    is_allowed = dtype is None or (torch.promote_types(view.dtype, dtype), view.is_complex()) == (
        dtype,
        dtype.is_complex,
    )
    return (formula is None or is_widened) and is_allowed


def _formula(view: View) -> Formula:
    return view.source.formula or formulas.GRADIENT


def _as(formula: Formula, dtype: torch.dtype | None) -> Formula:
    return formula if dtype is None else call(operators.to_copy.default, formula, dtype=formulas.constant(dtype))


def _ask(view: View, kind: str, formula: Formula) -> Any:
    return view.source.owner.summarize(view.source.param.index, Summary(kind, formula))


def _result(value: Any, dtype: torch.dtype, view: View, named: dict[str, Any]) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        result = value.to(dtype, copy=True)
    else:
        result = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu").to(dtype)
        if view.device.type != "cpu":  # A copy would make the host wait.
            result = torch.full((), result.item(), dtype=dtype, device=view.device)
    return result.view([1] * view.dim()) if named.get("keepdim") else result


def _sum(view: View, named: dict[str, Any]) -> Any:
    return _ask(view, SUM, _as(_formula(view), named.get("dtype")))


def _count(view: View, _: Any = None) -> Any:
    return _ask(view, SUM, call(aten.ne.Scalar, _formula(view), 0))


def _variance(view: View, named: dict[str, Any]) -> float | None:
    correction = 1 if named.get("correction") is None else named["correction"]
    if view.numel() <= correction:
        return None
    deviations = call(aten.sub.Scalar, _as(_formula(view), torch.float64), _sum(view, {}) / view.numel())
    return float(_ask(view, SUM, call(aten.pow.Tensor_Scalar, deviations, 2)) / (view.numel() - correction))


def _deviation(view: View, named: dict[str, Any]) -> float | None:
    return None if (variance := _variance(view, named)) is None else math.sqrt(variance)


def _norm(view: View, named: dict[str, Any]) -> Any:
    order, sizes = named.get("ord", 2), call(aten.abs.default, _as(_formula(view), torch.float64))
    if order == 0:
        return _count(view)
    if math.isinf(order):
        return _ask(view, MAX if order > 0 else MIN, sizes)
    total = _ask(view, SUM, call(aten.pow.Tensor_Scalar, sizes, order))
    return torch.tensor(total, dtype=torch.float64, device="cpu").pow(1 / order).item()


_REDUCERS: dict[Any, Callable[[View, dict[str, Any]], Any]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], _sum),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], lambda view, named: _sum(view, named) / view.numel()),
    **dict.fromkeys([aten.max.default, aten.amax.default], lambda view, _: _ask(view, MAX, _formula(view))),
    **dict.fromkeys([aten.min.default, aten.amin.default], lambda view, _: _ask(view, MIN, _formula(view))),
    **dict.fromkeys([aten.any.default, aten.any.dims], lambda view, _: _count(view) > 0),
    **dict.fromkeys([aten.all.default, aten.all.dims], lambda view, _: _count(view) == view.numel()),
    **dict.fromkeys([aten.count_nonzero.default, aten.count_nonzero.dim_IntList], _count),
    aten.aminmax.default: lambda view, _: None,
    aten.var.correction: _variance,
    aten.std.correction: _deviation,
    aten.linalg_vector_norm.default: _norm,
}
