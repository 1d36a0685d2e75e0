"""Tensors whose values are still on their way. The first use of one waits for them.

A guarded tensor keeps its identity, but has another class, another dispatch key and no memory. The class catches every
use from Python, and the key every operator that C++ calls. Either waits, and puts all three back. C++ that goes round
both finds no memory, and so can't read an old value.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from zerorng._compat.compiler import never_compile
from zerorng._compat.forward_passes import unobserved
from zerorng._compat.operators import tensors_in
from zerorng._compat.tensors import Inert, local_tensor, without_subclass_functions

_set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
# It comes before autograd. Only the discontinued torchdistx has used it, also for tensors that get their values later.
_KEY = "DeferredInit"
_KEYS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(_KEY))  # type: ignore[arg-type]
# Attributes and methods that don't involve the values.
_WITHOUT_VALUES = frozenset(
    (
        *("grad", "grad_dtype", "grad_fn", "requires_grad", "requires_grad_", "is_leaf", "retains_grad", "_version"),
        *("dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_nested", "is_inference"),
        *("shape", "size", "ndim", "dim", "numel", "nelement", "stride", "is_contiguous", "__len__", "__hash__"),
        *("itemsize", "element_size", "nbytes", "is_floating_point", "is_complex", "get_device"),
        *("register_hook", "register_post_accumulate_grad_hook", "_post_accumulate_grad_hooks"),
    )
)
_TYPE_FIRST = ("__deepcopy__", "__reduce_ex__", "__repr__", "_use_count")  # `swap_tensors` begins with the last.


class _Guard(NamedTuple):
    """What a guarded parameter lacks, and how to wait for it."""

    tensors: tuple[torch.Tensor, ...]  # A parameter, and then its local tensor if it is a DTensor.
    values: torch.Tensor
    wait: Callable[[], None]


guarded: dict[int, _Guard] = {}  # By the id of each of a guard's tensors.
_lock = threading.RLock()  # It is never held during a wait.


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same layout, with the key and no memory."""
    _catch_operators()
    kind = {"dtype": tensor.dtype, "device": tensor.device, "_extra_dispatch_keys": _KEYS}
    with torch.inference_mode(False):
        made: torch.Tensor = torch.Tensor._make_wrapper_subclass(Inert, tensor.shape, tensor.stride(), **kind)  # type: ignore[arg-type]
    torch._C._set_throw_on_mutable_data_ptr(made)
    return made


def guard(param: torch.Tensor, stand_in: torch.Tensor, wait: Callable[[], None]) -> None:
    """Have the next use of `param` call `wait` first. If that raises, the guard stays."""
    local = local_tensor(param)
    made = _Guard((param,) if local is param else (param, local), local.detach(), wait)
    with _lock, unobserved(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        for tensor in made.tensors:
            guarded[id(tensor)] = made
            tensor.__class__ = _guarding(type(tensor))
        _set_data(local, stand_in)


def release(tensors: Iterable[Any]) -> None:
    """Wait for those of these tensors that are guarded, and make them plain again."""
    for tensor in tensors:
        if (found := guarded.get(id(tensor))) is not None:
            found.wait()
            _restore(found)


def release_all() -> None:
    if guarded:
        release([found.tensors[0] for found in list(guarded.values())])


def drop(tensors: Iterable[torch.Tensor]) -> None:
    """As `release`, with no wait."""
    for found in filter(None, map(guarded.get, map(id, tensors))):
        _restore(found)


def _restore(found: _Guard) -> None:
    with _lock, torch.inference_mode(False), unobserved(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        if guarded.get(id(found.tensors[0])) is found:
            _set_data(found.tensors[-1], found.values)
            for tensor in reversed(found.tensors):
                tensor.__class__ = getattr(type(tensor), "_unguarded", type(tensor))
                guarded.pop(id(tensor), None)


def _before_use(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name = function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
    if name in _WITHOUT_VALUES and not hasattr(function, "_schema"):
        with without_subclass_functions():
            return function(*args, **(kwargs or {}))
    used = [tensor for tensor in tensors_in((args, kwargs)) if hasattr(type(tensor), "_unguarded")]
    release(used) if used else release_all()  # Else it is in a container of the program's own.
    for tensor in used:  # One may have been made from a guarded one's type.
        if id(tensor) not in guarded:
            tensor.__class__ = getattr(type(tensor), "_unguarded", type(tensor))
    return function(*args, **(kwargs or {}))


@functools.cache
def _catch_operators() -> torch.library.Library:
    def fallback(operator: Any, *args: Any, **kwargs: Any) -> Any:
        used = list(tensors_in((args, kwargs)))
        release(used)
        if any(torch._C._dispatch_keys(tensor).has(_KEYS.highestPriorityTypeId()) for tensor in used):
            raise RuntimeError(
                f"With overlap_gather=True, {operator} got an alias that C++ code made of a weight that was still "
                "being gathered. Pass that code `weight.view_as(weight)`, which waits, or leave out overlap_gather."
            )
        return operator(*args, **kwargs)

    never_compile(fallback)
    library = torch.library.Library("_", "IMPL")
    library.fallback(fallback, _KEY)
    return library


def _detach(self: torch.Tensor) -> torch.Tensor:
    """`nn.Parameter(weight)` takes a guarded weight for a subclass, whose `detach` must keep its type."""
    release([self])
    detached = self.detach() if not hasattr(type(self), "_unguarded") else torch.Tensor.detach(self)
    is_wrapped = type(self) is torch.nn.Parameter and sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__
    return torch.nn.Parameter(detached, requires_grad=False) if is_wrapped else detached


def _after_release(name: str) -> Callable[..., Any]:
    """For methods that look at the tensor's type before they use it."""

    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        release([self])
        return getattr(getattr(type(self), "_unguarded", type(self)), name)(self, *args, **kwargs)

    return method


@functools.cache
def _guarding(kind: type) -> type:
    never_compile(_before_use)
    members = {name: _after_release(name) for name in _TYPE_FIRST}
    members |= {"detach": _detach, "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
    own = {"__slots__": (), "__module__": kind.__module__, "__torch_function__": classmethod(_before_use)}
    return type(kind)(kind.__name__, (kind,), {**members, **own, "_unguarded": kind})


def _before_fork() -> None:
    """A child, such as a loader's worker, would wait for a thread that it does not have."""
    release([found.tensors[0] for found in list(guarded.values()) if found.values.is_cpu])


os.register_at_fork(before=_before_fork)
