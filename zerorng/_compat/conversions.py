"""Giving a parameter back the default `grad_dtype`, which follows the parameter's own through `model.float()`.

torch can set that attribute but not unset it. So it is pinned to the present dtype, and pinned anew at each conversion.
A pin is noted on the parameter's table of hooks: an attribute would be pickled, and a weak reference stops a swap.
"""

import functools
from typing import Any

import torch

from zerorng._compat.tensors import grad_dtype_of, post_accumulate_hooks, set_grad_dtype, takes_any_grad


def restore_grad_dtype(tensor: torch.Tensor) -> None:
    """Undo `set_grad_dtype(tensor, None)`, unless the program has set another since, or the gradient needs it."""
    if tensor.is_leaf and takes_any_grad(tensor):
        _pin(tensor)


def follow_conversion(tensor: torch.Tensor) -> None:
    """Move zerorng's pin to the dtype that the parameter now has."""
    pinned = getattr(post_accumulate_hooks(tensor), "pinned_dtype", tensor.dtype)
    if pinned != tensor.dtype and grad_dtype_of(tensor) == pinned:
        _pin(tensor)


def _pin(tensor: torch.Tensor) -> None:
    if tensor.grad is None or tensor.grad.dtype == tensor.dtype:
        if (hooks := post_accumulate_hooks(tensor)) is not None:
            _watch_conversions()
            hooks.pinned_dtype = tensor.dtype
        set_grad_dtype(tensor, tensor.dtype)


@functools.cache  # once
def _watch_conversions() -> None:
    apply: Any = torch.nn.Module._apply

    @functools.wraps(apply)
    def apply_and_follow(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        converted = apply(module, *args, **kwargs)
        for param in module._parameters.values():
            if param is not None:
                follow_conversion(param)
        return converted

    torch.nn.Module._apply = apply_and_follow  # type: ignore[assignment,method-assign]
