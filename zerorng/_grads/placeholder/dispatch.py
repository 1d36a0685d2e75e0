"""Choosing the cheapest way to run an operator on placeholders."""

from typing import Any

import torch

from zerorng._compat import operators
from zerorng._compat.autograd import accumulating_into
from zerorng._compat.tensors import detached, is_dtensor, local_tensor
from zerorng._grads.placeholder import sliced_reads, sliced_writes, whole
from zerorng._grads.placeholder.source import Source
from zerorng._grads.placeholder.views import View

aten = torch.ops.aten
_READ_NO_VALUES = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}
# Each takes the arguments of the operator for one tensor, after which it is named.
_LIKE_ONE = {"zero_", "neg_", "mul_", "div_", "add_", "sub_", "clamp_min_", "clamp_max_", "copy_", "abs", "pow"}


def dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    packet = func.overloadpacket
    if packet in (aten.add_, aten.add) and _stash(*args, **kwargs):
        # Under create_graph, autograd gives the sum a history, which the placeholder itself must not get.
        return args[0] if packet is aten.add_ else args[0].alias()
    if packet in (aten.detach, aten.alias):
        return args[0].alias()
    if packet is operators.has_compatible_shallow_copy_type:
        return False
    if packet is operators.unscale_:
        return sliced_writes.unscale(*args)
    if (name := operators.foreach_name(func)) is not None:
        return _for_each(func, name, args, kwargs)
    if (result := operators.decompose(func, args, kwargs)) is not NotImplemented:
        return result
    if torch.Tag.inplace_view in func.tags and isinstance(args[0], View):
        return _rearrange(func, *args, **kwargs)
    if operators.is_view(func) and isinstance(args[0], View):
        return args[0].follow(lambda values: func(values, *args[1:], **kwargs))
    if packet in _READ_NO_VALUES and isinstance(args[0], View) and not is_dtensor(args[0].source.param.tensor):
        like = torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, device=args[0].device)
        return func(like, *args[1:], **kwargs)
    if "c10d" in func.namespace:
        _require_no_gradient_in(func, args)
    if sliced_writes.edit(func, args, kwargs):
        return args[0]
    for sliced in (sliced_reads.reduce, sliced_reads.defer):
        if (result := sliced(func, args, kwargs)) is not None:
            return result
    return whole.run(func, args, kwargs)


def replace(view: View, values: torch.Tensor) -> None:
    """`view.data = values`."""
    if isinstance(values, View) and values.source is view.source and values.is_plain and view.is_plain:
        return
    if view.stands_for_base and view.source is view.base.source:
        replace(view.base, values)
        view.become(view.base)
    elif view.base is view and view.is_plain and values.shape == view.shape and view.source.formula is None:
        _rebind(view, whole.values_of(values, is_kept=True) if isinstance(values, View) else values)
    elif view.base is view and sliced_writes.is_live(view):
        raise RuntimeError(_RESHAPED.format(view.source.param.name, tuple(view.shape), tuple(values.shape)))
    elif isinstance(values, View):
        view.become(values)
    else:
        source: Source = view.source.derive(None, values.shape, values.dtype)
        source.overwrite(values.detach().contiguous())
        view.become(type(view)(source))


def _rebind(view: View, values: torch.Tensor) -> None:
    """Give a gradient other memory. Its earlier views keep the values that they have."""
    like = view.source.param.tensor if view.source.param.change() else view  # as in the middle of `model.to()`
    values = detached(values).to(like.device, like.dtype).contiguous()
    own, earlier = view.source.local_values(), view.source
    view.part_from_views()
    if own is not None:  # It may be in `p.grad`, or be what a hook is working on.
        earlier.overwrite(own.data)
        local_tensor(own).data = local_tensor(values)
        torch.autograd.graph.increment_version(own)
        return
    earlier.become_a_copy()
    if not earlier.owner.defer(earlier):
        whole.own_values(earlier)
    earlier.owner.assign(earlier.param.index, values)


_RESHAPED = (
    "The gradient of {} has the shape {}, and can't be rearranged in place, here to {}. Leave out the trailing "
    "underscore, which gives a view, or rearrange p.grad.detach()."
)


def _stash(target: Any, other: Any, alpha: float = 1, **options: Any) -> bool:
    """Autograd adds each new gradient to `p.grad`. The hook that follows picks it up."""
    if not isinstance(target, View) or not isinstance(other, torch.Tensor) or isinstance(other, View) or options:
        return False
    source = target.source
    if alpha != 1 or accumulating_into() is not source.param.tensor or not target.is_plain:
        return False
    is_live = source.values is None and source.formula is None and not source.is_cleared
    return is_live and source.owner.stash(source.param.index, other)


def _rearrange(func: Any, view: View, *args: Any, **kwargs: Any) -> View:
    """An operator that changes a tensor's shape or strides in place."""
    if func is aten.set_.source_Tensor:
        replace(view, args[0])
    elif func.overloadpacket is not aten.detach_:
        args = operators.with_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), args)
        other = view.follow(lambda values: func(values.detach(), *args, **kwargs))
        is_moved = (other.shape, other.stride()) != (view.shape, view.stride())
        is_grown = func.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_) and other.numel() > view.numel()
        if is_grown or (is_moved and view.base is view and sliced_writes.is_live(view)):
            raise RuntimeError(_RESHAPED.format(view.source.param.name, tuple(view.shape), tuple(other.shape)))
        view.become(other)
    return view


def _for_each(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A foreach operator, one tensor at a time. Its lists may mix placeholders with other tensors."""
    count = len(next(arg for arg in args if isinstance(arg, list)))
    first = next((tensor for tensor in operators.tensors_in(args[0]) if isinstance(tensor, View)), None)
    if name in ("mul_", "div_") and first is not None and isinstance(args[1], torch.Tensor):
        args = args if (factor := sliced_writes.number(first, args[1])) is None else (args[0], factor)
    if any(isinstance(arg, list) and len(arg) != count for arg in args) or "out" in kwargs:
        return whole.run(func, args, kwargs)
    results = []
    for place in range(count):
        own = [arg[place] if isinstance(arg, list) else arg for arg in args]
        if name == "norm":
            results.append(torch.linalg.vector_norm(*own[:2], dtype=kwargs.get("dtype", (*own, None, None)[2])))
        elif name in _LIKE_ONE:
            results.append(getattr(torch.Tensor if name.endswith("_") else torch, name)(*own, **kwargs))
        else:
            lists = [arg[place : place + 1] if _has_one_each(arg, count) else arg for arg in args]
            results += whole.run(func, tuple(lists), kwargs) or []
    return None if name.endswith("_") else results


def _has_one_each(argument: Any, count: int) -> bool:
    return isinstance(argument, list) or (isinstance(argument, torch.Tensor) and argument.shape == (count,))


def _require_no_gradient_in(func: Any, args: tuple[Any, ...]) -> None:
    if any(map(sliced_writes.is_live, operators.tensors_in(args))):
        raise RuntimeError(
            f"p.grad was passed to a collective ({func}), but zerorng has averaged it over the replicas already. "
            "Delete the hand-written all-reduce, and the division by the world size with it. For a gradient that a "
            'tensor group must sum, mark its parameter group "tensor_parallel": "partial". To send a copy of the '
            "gradient, pass p.grad.clone()."
        )
