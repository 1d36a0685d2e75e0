"""The tensor that stands in `p.grad` for a gradient that is spread over the ranks.

It has no storage. It passes on the operations that stock tools use, and refuses the others with advice.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch

from zerorng._compat import operators
from zerorng._compat.autograd import backward_id, is_accumulating
from zerorng._compat.callers import is_in_clipping_tool, is_stock_step
from zerorng._compat.compiler import outside_compiler
from zerorng._compat.tensors import no_torch_function, storageless
from zerorng._protocol import edits

aten = torch.ops.aten


class Owner(Protocol):
    """The optimizer that a placeholder belongs to, as the placeholder sees it."""

    def require_installed(self, index: int, placeholder: Placeholder) -> None: ...
    def stash(self, index: int, gradient: torch.Tensor) -> None: ...
    def assign(self, index: int, gradient: torch.Tensor) -> None: ...
    def edit(self, index: int, op: str, value: float | None) -> None: ...
    def norm(self, index: int, order: float) -> float | torch.Tensor: ...
    def read_number(self, value: torch.Tensor) -> float: ...
    def all_finite(self) -> bool: ...


class Placeholder(torch.Tensor):
    """A tensor with no storage, which stands in `p.grad` and passes operations on to its owner.

    An alias, such as `p.grad.data`, has the installed placeholder as its `base`. A converted copy refuses edits.
    """

    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: type, like: torch.Tensor, dtype: torch.dtype, *_: Any) -> Placeholder:
        with torch.inference_mode(False):
            return cast(Placeholder, storageless(cls, like.shape, dtype, like.device))

    def __init__(self, like: torch.Tensor, dtype: torch.dtype, owner: weakref.ref[Owner], param_index: int) -> None:
        self.owner, self.param_index = owner, param_index
        self._aliased = like.base if isinstance(like, Placeholder) else None
        self.is_copy: bool = isinstance(like, Placeholder) and (like.is_copy or dtype != like.dtype)

    @property
    def base(self) -> Placeholder:
        return self if self._aliased is None else self._aliased

    def alias(self, dtype: torch.dtype | None = None) -> Placeholder:
        return Placeholder(self, dtype or self.dtype, self.owner, self.param_index)

    def live_owner(self) -> Owner:
        owner = self.owner()
        if owner is None:
            raise RuntimeError("This gradient belonged to a zerorng optimizer that is gone. Read p.grad afresh.")
        owner.require_installed(self.param_index, self.base)
        return owner

    @classmethod
    @outside_compiler
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = _HANDLERS.get(func.overloadpacket)
        result = NotImplemented if handler is None else handler(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise _refusal(str(func))
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)}, dtype={self.dtype}; see optimizer.full_grad)"

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise _refusal("reading or copying its values")

    numpy = tolist = __reduce_ex__ = __deepcopy__ = _refuse


def _refusal(operation: str) -> RuntimeError:
    if "c10d" in operation:
        return RuntimeError(
            f"p.grad was passed to a collective ({operation}), but zerorng has averaged it over the replicas already. "
            "Delete the hand-written all-reduce, and the division by the world size with it. For a gradient that a "
            'tensor group must sum, mark its parameter group "tensor_parallel": "partial".'
        )
    if backward_id() != -1:
        return RuntimeError(
            f"Something used p.grad during backward ({operation}), most likely DistributedDataParallel. zerorng takes "
            "its place: use the bare model. To see a gradient in a hook, use p.register_hook()."
        )
    hint = (
        " If a stock optimizer is to train this parameter from here on, shard that one too with zerorng.shard(), "
        "or close() the zerorng optimizer first."
    )
    return RuntimeError(
        f"p.grad is spread over the ranks by zerorng, and does not support {operation}. It supports norms, clipping, "
        "zeroing, and multiplying in place by a number. For anything else take optimizer.full_grad(p), and assign "
        "the result to p.grad if it should count; optimizer.grad_norms() has every parameter's norm."
        + hint
        * is_stock_step()
    )


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        is_scalar = value.numel() == 1 and not value.is_complex() and not isinstance(value, Placeholder)
        return float(value) if is_scalar else None
    return float(value) if isinstance(value, int | float) else None


_last_factor: list[tuple[torch.Tensor | None, float]] = [(None, 0.0)]


def _factor(target: Any, value: Any) -> float | None:
    """As `_number`, with one wait for an accelerator however many gradients torch's clipping multiplies by it."""
    is_plain = type(value) is torch.Tensor and value.numel() == 1 and not value.is_complex()
    if not is_plain or value.is_cpu or not isinstance(target, Placeholder):
        return _number(value)
    if not is_in_clipping_tool():  # Only there is the tensor sure not to change from one gradient to the next.
        return target.live_owner().read_number(value)
    tensor, number = _last_factor[0]
    if tensor is not value:
        _last_factor[0] = value, (number := target.live_owner().read_number(value))
    return number


def _editor(op: str) -> Callable[..., Any]:
    def edit(target: Any, value: Any = 0.0, rounding_mode: str | None = None) -> Any:
        number = _factor(target, value)
        if not isinstance(target, Placeholder) or target.is_copy or number is None or rounding_mode is not None:
            return NotImplemented
        if op in (edits.AT_LEAST, edits.AT_MOST) and target.is_complex():
            return NotImplemented
        target.live_owner().edit(target.param_index, op, None if op == edits.ZERO else number)
        return target

    return edit


_zero, _multiply, _divide = _editor(edits.ZERO), _editor(edits.MULTIPLY), _editor(edits.DIVIDE)
_at_least, _at_most = _editor(edits.AT_LEAST), _editor(edits.AT_MOST)


def _for_each(ours: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """A foreach operation, whose list may mix placeholders with the gradients of other optimizers."""

    def each(tensors: list[torch.Tensor], *values: Any) -> Any:
        first = next((tensor for tensor in tensors if isinstance(tensor, Placeholder)), None)
        if values and isinstance(values[0], torch.Tensor) and (number := _factor(first, values[0])) is not None:
            values = (number,)
        for place, tensor in enumerate(tensors):
            own = [value[place] if isinstance(value, list) else value for value in values]
            if (ours if isinstance(tensor, Placeholder) else plain)(tensor, *own) is NotImplemented:
                return NotImplemented
        return None

    return each


def _clamp(target: Any, low: Any = None, high: Any = None) -> Any:
    if any(bound is not None and _number(bound) is None for bound in (low, high)):
        return NotImplemented
    if low is not None and _at_least(target, low) is NotImplemented:
        return NotImplemented
    return target if high is None else _at_most(target, high)


def _norm(tensor: Any, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not isinstance(tensor, Placeholder):
        return torch.linalg.vector_norm(tensor, order, dtype=dtype)
    if dim and len(dim) != tensor.dim():
        return NotImplemented
    norm, dtype = tensor.live_owner().norm(tensor.param_index, float(order)), (dtype or tensor.dtype).to_real()
    if isinstance(norm, torch.Tensor):
        result = norm.to(dtype, copy=True)
    else:
        result = torch.tensor(norm, dtype=dtype, device="cpu")
        if tensor.device.type != "cpu":  # A copy would make the host wait.
            result = torch.full((), result.item(), dtype=dtype, device=tensor.device)
    return result.view([1] * tensor.dim()) if keepdim else result


def _add(target: Any, other: Any, *, alpha: float = 1) -> Any:
    """Autograd adds each new gradient to `p.grad`. The hook that follows picks it up."""
    if not isinstance(target, Placeholder) or not is_accumulating():
        return NotImplemented
    if not isinstance(other, torch.Tensor) or isinstance(other, Placeholder) or alpha != 1:
        return NotImplemented
    target.live_owner().stash(target.param_index, other)
    return target


def _add_out_of_place(target: Any, other: Any, **options: Any) -> Any:
    # Under create_graph, autograd gives the result a history, which the placeholder itself must not get.
    return NotImplemented if _add(target, other, **options) is NotImplemented else target.alias()


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, Placeholder) or isinstance(source, Placeholder) or target.is_copy:
        return NotImplemented
    values = source.to(target.device, target.dtype, copy=True).expand(target.shape)
    target.live_owner().assign(target.param_index, values)
    return target


def _convert(tensor: Placeholder, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    is_conversion = dtype not in (None, tensor.dtype) and device in (None, tensor.device)
    return tensor.alias(dtype) if is_conversion else NotImplemented


def _unscale(tensors: list[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    """GradScaler's check. The sum holds any rank's overflow, so all ranks see it."""
    ours = [tensor for tensor in tensors if isinstance(tensor, Placeholder)]
    if plain := [tensor for tensor in tensors if not isinstance(tensor, Placeholder)]:
        operators.unscale_(plain, found_inf, inverse_scale)
    if not all([owner.all_finite() for owner in dict.fromkeys(tensor.live_owner() for tensor in ours)]):  # noqa: C419
        found_inf.fill_(1.0)
    factor = float(inverse_scale)
    for tensor in ours:
        _multiply(tensor, factor)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.add_: _add,
    aten.add: _add_out_of_place,
    aten.detach: Placeholder.alias,
    aten.alias: Placeholder.alias,
    operators.to_copy: _convert,
    aten.copy_: _copy,
    operators.has_compatible_shallow_copy_type: lambda *_: False,
    aten.linalg_vector_norm: _norm,
    operators.foreach_norm: lambda each, order=2, dtype=None: [_norm(tensor, order, dtype=dtype) for tensor in each],
    operators.unscale_: _unscale,
    aten.zero_: _zero,
    aten.fill_: lambda target, value: _zero(target) if _number(value) == 0 else NotImplemented,
    aten.neg_: lambda target: _multiply(target, -1.0),
    aten.mul_: _multiply,
    aten.div_: _divide,
    aten.clamp_: _clamp,
    aten.clamp_min_: _at_least,
    aten.clamp_max_: _at_most,
    operators.foreach_zero_: _for_each(_zero, torch.Tensor.zero_),
    operators.foreach_mul_: _for_each(_multiply, torch.Tensor.mul_),
    operators.foreach_div_: _for_each(_divide, torch.Tensor.div_),
    operators.foreach_clamp_min_: _for_each(_at_least, torch.Tensor.clamp_min_),
    operators.foreach_clamp_max_: _for_each(_at_most, torch.Tensor.clamp_max_),
}
