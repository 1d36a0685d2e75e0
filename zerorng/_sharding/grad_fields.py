"""The `.grad` fields of one optimizer's parameters: what this rank shows in them, and what the program did to them."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from zerorng._compat.tensors import version_of
from zerorng._sharding.members import Member
from zerorng._sharding.placeholder import Owner, Placeholder

_grad_of = operator.attrgetter("grad")


class Changes(NamedTuple):
    """What the program has put in `.grad` fields since they were last looked at."""

    cleared: list[int]  # A placeholder was removed or replaced.
    cleared_all: bool
    assigned: dict[int, torch.Tensor]


class GradFields:
    """`shown[i]` is what zerorng last left in parameter i's `.grad`: its placeholder, or None."""

    def __init__(self, members: list[Member], owner: Owner) -> None:
        self._members, self._owner = members, weakref.ref(owner)
        self._params: list[torch.Tensor] = []
        self._made: list[Placeholder | None] = []
        self._adopted: dict[int, tuple[torch.Tensor, int]] = {}
        self.shown: list[Placeholder | None] = []

    def grow(self) -> None:
        """Take on members that were added."""
        for member in self._members[len(self._params) :]:
            self._params.append(member.param)
            self._made.append(None)
            self.shown.append(None)
            if member.dtype == torch.float16 and member.param.is_leaf:
                member.param.grad_dtype = None  # GradScaler refuses to unscale a float16 gradient.

    def show(self, index: int) -> None:
        """Put the placeholder in a parameter's field."""
        placeholder = self._made[index]
        if placeholder is None:
            param = self._params[index]
            dtype = torch.float32 if param.dtype == torch.float16 else param.dtype
            placeholder = self._made[index] = Placeholder.make(self._owner, index, param, dtype)
        self._params[index].grad = self.shown[index] = placeholder

    def show_if_empty(self, indices: Iterable[int]) -> None:
        """Show placeholders, except where the program has made a change that is yet to be noticed."""
        for index in indices:
            if self.shown[index] is None and self._params[index].grad is None:
                self.show(index)

    def is_shown(self, index: int) -> bool:
        return self.shown[index] is not None and self._params[index].grad is self.shown[index]

    def shown_count(self) -> int:
        return sum(placeholder is not None for placeholder in self.shown)

    def watch(self, index: int, assigned: torch.Tensor) -> None:
        """Remember a tensor that a placeholder has replaced. In plain torch it would still be the gradient."""
        self._adopted[index] = (assigned, version_of(assigned))

    def lost_edit(self) -> str | None:
        """What to tell the user if a watched tensor has been written to."""
        for index, (assigned, version) in self._adopted.items():
            if version_of(assigned) != version:
                return (
                    f"The tensor that was assigned to the .grad of {self._members[index].name} was changed after "
                    "zerorng had taken its values. Assign it again after each change, or edit p.grad itself."
                )
        return None

    def hide(self, indices: Iterable[int]) -> None:
        """Stop showing placeholders."""
        for index in indices:
            if self.shown[index] is not None:
                if self._params[index].grad is self.shown[index]:
                    self._params[index].grad = None
                self.shown[index] = None
                self._adopted.pop(index, None)
                # Placeholders are reused, for speed. One that the program kept must not come back to life.
                if sys.getrefcount(self._made[index]) > 2:
                    self._made[index] = None

    def find_changes(self) -> Changes | None:
        """Compare the fields with what was left in them."""
        grads = list(map(_grad_of, self._params))
        if all(map(operator.is_, grads, self.shown)):
            return None
        if all(map(operator.is_, grads, itertools.repeat(None))):  # as after zero_grad()
            return Changes([index for index, shown in enumerate(self.shown) if shown is not None], True, {})
        cleared, assigned, kept = [], {}, False
        for index, (grad, shown) in enumerate(zip(grads, self.shown, strict=True)):
            if grad is not None and isinstance(grad, Placeholder):
                self._restore(index, grad)
                kept = True
                continue
            if shown is not None:
                cleared.append(index)
            if grad is not None:
                assigned[index] = grad
        return Changes(cleared, bool(cleared) and not kept, assigned)

    def release(self) -> None:
        """Leave the parameters as plain torch expects them."""
        self.hide(range(len(self.shown)))
        for param in self._params:
            if (
                param.dtype == torch.float16
                and param.is_leaf
                and (param.grad is None or param.grad.dtype == param.dtype)
            ):
                param.grad_dtype = param.dtype

    def _restore(self, index: int, grad: Placeholder) -> None:
        if grad is self.shown[index]:
            return
        self._params[index].grad = self.shown[index]
        if grad.root is not self.shown[index]:
            raise RuntimeError(
                f"The .grad of {self._members[index].name} was set to a gradient that has been cleared, or to another "
                "parameter's. To keep or move a gradient, take a copy with optimizer.full_grad(p)."
            )
