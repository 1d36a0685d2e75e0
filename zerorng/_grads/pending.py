"""Full gradients that this rank has made and not sent yet."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import owns_its_memory
from zerorng._grads.params import PARTIAL, ShardedParam, as_real
from zerorng.comm._bounded import Collectives


class PendingGrad(NamedTuple):
    """A full gradient that is real, dense and contiguous, and so ready for the kernels."""

    tensor: torch.Tensor
    is_owned: bool  # If not, it may be autograd's or the program's, and is never written to.
    is_shared: bool = False  # Its maker may still write to it.


class PendingGrads(dict[int, PendingGrad]):
    """The gradients that this rank has made and not sent, by index (FSDP2's unsharded accumulated gradients)."""

    def __init__(self, tensor_group: Collectives | None) -> None:
        self._tensor_group = tensor_group
        self._assigned: set[int] = set()  # Of those that are here: the program has assigned them, and no more came.

    @property
    def are_assigned(self) -> bool:
        return self.keys() <= self._assigned

    def note_assigned(self, index: int) -> None:
        self._assigned.add(index)

    def scale(self, params: Sequence[ShardedParam], factor: float) -> None:
        for index, each in self.items():
            self[index] = PendingGrad(each.tensor.to(params[index].sum_dtype) * factor, is_owned=True)

    def add(self, param: ShardedParam, gradient: torch.Tensor, *, outlasts_pass: bool, is_given_up: bool) -> None:
        """Take a gradient. One that outlasts its backward pass is copied if its maker may reuse the memory.

        If it `is_given_up`, autograd had put it in `p.grad`, where plain torch would add to it in place.
        """
        if (
            type(gradient) is not torch.Tensor
            or gradient.requires_grad
            or gradient.layout is not torch.strided
            or gradient.dtype is not param.real_dtype
            or param.placement == PARTIAL
            or not gradient.is_contiguous()
            or gradient.is_neg()
        ):
            gradient = self.make_plain(param, gradient.detach())
        self._assigned.discard(param.index)
        earlier = self.get(param.index)
        if earlier is None and not outlasts_pass:
            self[param.index] = PendingGrad(gradient, is_owned=False, is_shared=not is_given_up)
        elif earlier is None:
            is_ours = is_given_up and gradient.dtype is param.sum_dtype and owns_its_memory(gradient)
            self[param.index] = PendingGrad(gradient.to(param.sum_dtype, copy=not is_ours), is_owned=True)
        elif earlier.is_owned:
            earlier.tensor.add_(gradient)
        else:
            self[param.index] = PendingGrad(earlier.tensor.to(param.sum_dtype, copy=True).add_(gradient), is_owned=True)

    def outlast_pass(self, params: Sequence[ShardedParam]) -> None:
        """Copy those whose makers may reuse the memory, since they were to be sent before their pass ended."""
        for index in [index for index, each in self.items() if not each.is_owned]:
            self[index] = PendingGrad(self[index].tensor.to(params[index].sum_dtype, copy=True), is_owned=True)

    def drop(self, indices: Iterable[int]) -> bool:
        """Forget these gradients, and say whether there was any."""
        dropped = self.keys() & indices if self else ()
        for index in dropped:
            del self[index]
        return bool(dropped)

    def make_plain(self, param: ShardedParam, gradient: Any) -> torch.Tensor:
        """The gradient in the form of a `PendingGrad`. For one that the tensor group must sum, this is collective."""
        is_partial = param.placement == PARTIAL
        if hasattr(gradient, "placements"):
            wanted = param.tensor.placements  # type: ignore[attr-defined]
            is_partial = (
                len(wanted) == 1
                and wanted[0].is_replicate()
                and getattr(gradient.placements[0], "reduce_op", None) == "sum"
            )
            is_partial &= self._tensor_group is not None
            if not is_partial and gradient.placements != wanted:
                gradient = gradient.redistribute(placements=wanted)
            gradient = gradient.to_local()
            gradient = gradient.wait() if hasattr(gradient, "wait") else gradient
        dense: torch.Tensor = as_real(gradient.to_dense().resolve_conj().resolve_neg()).contiguous()
        if is_partial and self._tensor_group is not None:
            dense = dense.to(param.sum_dtype, copy=True)
            self._tensor_group.all_reduce(dense.view(-1), "sum")
        return dense if dense.dtype == param.real_dtype else dense.to(param.sum_dtype)
