"""Operators' schemas, and the private operators that torch's own tools apply to `p.grad`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_aten = torch.ops.aten

to_copy = _aten._to_copy
has_compatible_shallow_copy_type = _aten._has_compatible_shallow_copy_type
unscale_ = _aten._amp_foreach_non_finite_check_and_unscale_
_UNDECLARED_VIEWS = (_aten._unsafe_view, _aten.unsafe_split, _aten.unsafe_split_with_sizes)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def with_tensors(replace: Callable[[torch.Tensor], Any], values: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, replace, values)


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    named, declared = named_arguments(operator, args, kwargs), operator._schema.arguments
    names = [each.name for each in declared if each.alias_info is not None and each.alias_info.is_write]
    undeclared = ["running_mean", "running_var"] if named.get("training") else []  # Batch norm's schema hides them.
    return [named.get(name) for name in names + undeclared]


def is_view(operator: Any) -> bool:
    return bool(operator.is_view) or operator.overloadpacket in _UNDECLARED_VIEWS


def foreach_name(operator: Any) -> str | None:
    """For one of the operators on lists, what follows `_foreach_`."""
    name: str = operator.overloadpacket.__name__
    return name.removeprefix("_foreach_") if name.startswith("_foreach_") else None


def decompose(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator that is made of others, or return NotImplemented. Only inference mode passes those on whole."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator._op_dk(key, *args, **kwargs) if _has_only(operator, key) else NotImplemented


@functools.cache
def before_sharing_memory(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> torch.library.Library:
    """Call `callback(tensor, other)` at each `tensor.data = other` in which either has a `__torch_dispatch__`.

    torch does not pass that on to the subclass, and takes its storage even if it has none.
    """

    def kernel(tensor: torch.Tensor, other: torch.Tensor) -> Any:
        callback(tensor, other)
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, other)

    operator, library = has_compatible_shallow_copy_type.default, torch.library.Library("aten", "IMPL")
    library.impl(operator, kernel, "PythonTLSSnapshot")
    return library


@functools.cache
def _has_only(operator: Any, key: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return bool(torch._C._dispatch_has_kernel(operator.name()) and has(key) and not has(torch._C.DispatchKey.CPU))
