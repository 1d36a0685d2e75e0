"""The class of `p.grad`, and the methods of a tensor that go round torch's operators."""

from __future__ import annotations

import copy
from typing import Any

import torch

from zerorng._compat.autograd import in_backward
from zerorng._compat.compiler import outside_compiler
from zerorng._compat.operators import before_sharing_memory
from zerorng._compat.tensors import is_dtensor, local_tensor, take_storage
from zerorng._grads.placeholder import dispatch, whole
from zerorng._grads.placeholder.views import View


class Placeholder(View):
    """A tensor with no storage, on which every operation gives what it would on the whole averaged gradient."""

    @classmethod
    @outside_compiler
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch.dispatch(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.alias()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        with torch.no_grad():
            dispatch.replace(self, values)

    def values_to_keep(self) -> torch.Tensor:
        """A plain tensor. That of a live gradient is a copy; any other's is its own memory."""
        return whole.values_of(self, is_kept=True)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """A debugger or a traceback may ask, so for a gradient this waits for no other rank."""
        if self.source.values is not None or (self.source.formula is not None and not in_backward()):
            return repr(whole.values_of(self))
        return f"ShardedGradient(shape={tuple(self.shape)}, dtype={self.dtype}; print() shows its values)"

    def __str__(self) -> str:
        return str(whole.values_of(self)) if self.source.can_be_read() else repr(self)

    def __format__(self, spec: str) -> str:
        return format(whole.values_of(self), spec) if spec else str(self)

    def tolist(self) -> Any:
        return whole.values_of(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """A live gradient's array is a copy, and so read-only: a write to it would be lost."""
        array = self.values_to_keep().numpy(force=force)
        if whole.own_values(self.source) is None:
            array.setflags(write=False)
        return array

    def data_ptr(self) -> int:
        return 0 if (values := whole.own_values(self.source)) is None else self.of(values).data_ptr()

    def share_memory_(self) -> Placeholder:
        """`model.share_memory()` calls this, but there is no memory to share."""
        return self

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        if (values := whole.own_values(self.source)) is None:
            raise BufferError("p.grad has no memory to share. Pass p.grad.clone(), and copy_() any changes back.")
        return self.of(values).__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_to_keep().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(whole.values_of(self).clone(), memo)

    def __getattr__(self, name: str) -> Any:
        """What a DTensor has, if the parameter is one."""
        if name in ("full_tensor", "redistribute", "to_local") and is_dtensor(self.source.param.tensor):
            if name != "to_local":
                return getattr(self.values_to_keep(), name)
            layout = torch.empty(self.source.param.shape, dtype=self.dtype, device="meta")
            return lambda: self.follow(local_tensor, layout if self.is_plain else self._local_layout())
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    def _local_layout(self) -> torch.Tensor:
        return torch.empty_like(local_tensor(whole.values_of(self)), device="meta")


def guard_sharing() -> None:
    """Keep `tensor.data = placeholder` from making a tensor that has no memory."""
    before_sharing_memory(_lend_memory)


def _lend_memory(tensor: torch.Tensor, other: torch.Tensor) -> None:
    if isinstance(other, Placeholder) and not isinstance(tensor, Placeholder):
        if (values := whole.own_values(other.source)) is None:
            raise RuntimeError(
                f"The gradient of {other.source.param.name} is spread over the ranks, and has no memory for another "
                "tensor's .data to share. Assign p.grad.clone()."
            )
        take_storage(other, other.of(values))
