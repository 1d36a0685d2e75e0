"""Tensors' insides: wrapper subclasses, storages, version counters and DTensors."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import Any

import torch


def storageless(cls: type, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` that owns no memory."""
    return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def storageless_like(cls: type, layout: torch.Tensor, device: torch.device) -> Any:
    """As `storageless`, with all that `layout` has but its device."""
    tensor: torch.Tensor = torch.Tensor._make_wrapper_subclass(
        cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )
    torch._C._set_conj(tensor, layout.is_conj())
    torch._C._set_neg(tensor, layout.is_neg())
    return tensor


def take_layout(tensor: torch.Tensor, layout: torch.Tensor) -> None:
    """Give a `storageless` tensor another shape, strides and dtype."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableTorchDispatch():
        torch._C.TensorBase.data.__set__(tensor, storageless_like(Inert, layout, tensor.device))  # type: ignore[attr-defined]


def take_storage(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Give a `storageless` tensor the memory of a plain one, for code that goes round the dispatcher."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableTorchDispatch():
        torch._C.TensorBase.data.__set__(tensor, values)  # type: ignore[attr-defined]


no_torch_function: Any = torch._C._disabled_torch_function_impl
without_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
post_accumulate_hooks = operator.attrgetter("_post_accumulate_grad_hooks")
_HAS_GRAD_DTYPE = hasattr(torch.Tensor, "grad_dtype")  # torch 2.8 has none.


def grad_dtype_of(tensor: torch.Tensor) -> torch.dtype:
    """The dtype that has been set for a leaf's gradient, or else its own."""
    return (tensor.grad_dtype if _HAS_GRAD_DTYPE else None) or tensor.dtype


def takes_any_grad(tensor: torch.Tensor) -> bool:
    """Whether a leaf's `grad_dtype` is None."""
    return _HAS_GRAD_DTYPE and tensor.grad_dtype is None


def zero_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros that `tensor.grad` accepts."""
    return torch.zeros_like(tensor, dtype=grad_dtype_of(tensor))


def set_grad_dtype(tensor: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Say which dtype a leaf's gradient must have; None allows any. An older torch needs `assign_grad` in its place."""
    if _HAS_GRAD_DTYPE:
        tensor.grad_dtype = dtype


@contextlib.contextmanager
def any_grad_dtype(tensor: torch.Tensor) -> Iterator[None]:
    """A stretch in which a leaf takes a gradient of its own dtype, even if another has been set for it."""
    dtype = tensor.grad_dtype if _HAS_GRAD_DTYPE and tensor.grad_dtype != tensor.dtype else None
    if dtype is not None:
        tensor.grad_dtype = None
    try:
        yield
    finally:
        if dtype is not None:
            tensor.grad_dtype = dtype


def assign_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    """`tensor.grad = grad`, for a `storageless` gradient that may have another dtype."""
    if _HAS_GRAD_DTYPE or grad is None or grad.dtype == tensor.dtype:
        tensor.grad = grad
        return
    # Only the assignment compares the dtypes, so the gradient has the tensor's for that long.
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        own, passing = (storageless(Inert, grad.shape, each.dtype, grad.device) for each in (grad, tensor))
        set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
        set_data(grad, passing)
        tensor.grad = grad
        set_data(grad, own)


class Inert(torch.Tensor):
    """A wrapper subclass that supports no operation."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether the CPU's allocator gave this tensor all of its storage, and no other tensor shares it."""
    storage = tensor.untyped_storage()
    return tensor.is_cpu and storage.resizable() and storage.nbytes() == tensor.nbytes and has_no_alias(tensor)


def has_no_alias(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is known to share this one's memory."""
    local = local_tensor(tensor)
    if type(local) is not torch.Tensor or local.layout is not torch.strided:
        return False
    storage = local.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)  # The second user is `storage`.


def alias_count(tensor: torch.Tensor) -> int:
    """How many other tensors, or arrays made from them, share a plain one's memory."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 2  # The second user is `storage`.


def is_surely_private(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor's memory is known not to be an array's, a file's or another process's."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (tensor.is_cpu and storage.is_shared())  # A `numpy()` ends the first too.


def shares_memory(tensor: torch.Tensor, plain: torch.Tensor) -> bool:
    """Whether `tensor` may share the memory of a dense, plain one."""
    local = local_tensor(tensor)
    return local.layout is not torch.strided or torch._C._is_alias_of(local, plain)  # type: ignore[attr-defined]


def is_held_elsewhere(holder: list[Any], index: int) -> bool:
    """Whether anything but `holder` refers to its item."""
    return sys.getrefcount(holder[index]) > 2  # The second reference is the argument.


def version_of(tensor: torch.Tensor) -> int:
    """A number that grows with each write to `tensor`."""
    return 0 if tensor.is_inference() else tensor._version


def versions_of(values: list[Any]) -> list[int | None]:
    """`version_of` for many values at once, with None for those that are no tensors."""
    with without_subclass_functions():
        try:
            return [value._version if isinstance(value, torch.Tensor) else None for value in values]
        except RuntimeError:  # An inference tensor has none.
            return [version_of(value) if isinstance(value, torch.Tensor) else None for value in values]


def detached(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.detach()`, which shares the tensor's version even inside `__torch_dispatch__`."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def is_dtensor(tensor: object) -> bool:
    """`isinstance(tensor, DTensor)`, without paying for the import in programs that have none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own part, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def managed_by_fsdp(params: list[torch.Tensor]) -> bool:
    """Whether either generation of FSDP has taken one of `params`."""
    if any(hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param") for param in params):
        return True
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    sharded = {id(p) for module in _module_state_mapping if isinstance(module, FSDPModule) for p in module.parameters()}
    return any(id(param) in sharded for param in params)
