"""Full gradients that this rank has made and not sent yet."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from zerorng._compat.tensors import owns_its_memory
from zerorng._sharding.members import PARTIAL, Member, as_real
from zerorng.comm._bounded import Collectives


class Held:
    """`tensors[i]` is real, dense and contiguous, and is ready for the kernels."""

    def __init__(self, members: list[Member], tensor_group: Collectives | None) -> None:
        self._members, self._tensor_group = members, tensor_group
        self.tensors: dict[int, torch.Tensor] = {}
        self._ours: set[int] = set()  # The others may be autograd's or the program's, and are never written to.

    def add(self, index: int, gradient: torch.Tensor, *, for_long: bool, was_field: bool) -> None:
        """Take a gradient. One that outlasts its backward pass is copied if its maker may reuse the memory.

        If it `was_field`, autograd had put it in `p.grad`, where plain torch would add to it in place.
        """
        member = self._members[index]
        if (
            type(gradient) is not torch.Tensor
            or gradient.requires_grad
            or gradient.layout is not torch.strided
            or gradient.dtype is not member.real_dtype
            or member.role == PARTIAL
            or not gradient.is_contiguous()
            or gradient.is_neg()
        ):
            gradient = self.make_plain(member, gradient.detach())
        earlier = self.tensors.get(index)
        if earlier is None and not for_long:
            self.tensors[index] = gradient
        elif earlier is None and was_field and gradient.dtype is member.sum_dtype and owns_its_memory(gradient):
            self.tensors[index] = gradient
            self._ours.add(index)
        elif earlier is not None and index in self._ours:
            earlier.add_(gradient)
        else:
            first = gradient if earlier is None else earlier
            total = self.tensors[index] = first.to(member.sum_dtype, copy=True)
            self._ours.add(index)
            if earlier is not None:
                total.add_(gradient)

    def pop(self, index: int) -> torch.Tensor:
        self._ours.discard(index)
        return self.tensors.pop(index)

    def drop(self, indices: Iterable[int]) -> bool:
        """Forget these gradients, and say whether there was any."""
        dropped = self.tensors.keys() & indices if self.tensors else ()
        for index in dropped:
            self.pop(index)
        return bool(dropped)

    def make_plain(self, member: Member, gradient: Any) -> torch.Tensor:
        """The gradient in the form of `tensors`. For one that the tensor group must sum, this is collective."""
        is_partial = member.role == PARTIAL
        if hasattr(gradient, "placements"):
            wanted = member.param.placements  # type: ignore[attr-defined]
            is_partial = len(wanted) == 1 and wanted[0].is_replicate() and gradient.placements[0].is_partial("sum")
            is_partial &= self._tensor_group is not None
            if not is_partial and gradient.placements != wanted:
                gradient = gradient.redistribute(placements=wanted)
            gradient = gradient.to_local()
            gradient = gradient.wait() if hasattr(gradient, "wait") else gradient
        dense: torch.Tensor = as_real(gradient.to_dense().resolve_conj().resolve_neg()).contiguous()
        if is_partial and self._tensor_group is not None:
            dense = dense.to(member.sum_dtype, copy=True)
            self._tensor_group.all_reduce(dense.view(-1), "sum")
        return dense if dense.dtype == member.real_dtype else dense.to(member.sum_dtype)
