"""The `.grad` attributes of one optimizer's parameters."""

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from zerorng._compat.interrupts import to_the_end
from zerorng._compat.tensors import assign_grad, is_held_elsewhere, set_grad_dtype, version_of
from zerorng._grads.params import ParamTable
from zerorng._grads.placeholder import Owner, Placeholder

_grad_of = operator.attrgetter("grad")


class Changes(NamedTuple):
    """What the program has put in `.grad` slots since the last scan."""

    cleared: list[int]  # A placeholder was removed or replaced.
    cleared_all: bool
    assigned: dict[int, torch.Tensor]


class GradSlots:
    """The `.grad` slots of one optimizer's parameters: what zerorng has put in them, and what the program has since.

    `installed[i]` is what zerorng last left in parameter i's slot: its placeholder, or None.
    """

    def __init__(self, owner: weakref.ref[Owner]) -> None:
        self._owner = owner
        self._params: ParamTable = ()
        self._tensors: list[torch.Tensor] = []
        self._made: list[Placeholder | None] = []
        self._adopted: dict[int, tuple[torch.Tensor, int]] = {}
        self.installed: list[Placeholder | None] = []
        self._is_released = False  # The garbage collector may do that in the middle of a scan.

    def extend(self, new: ParamTable) -> None:
        self._params += new
        for param in new:
            self._tensors.append(param.tensor)
            self._made.append(None)
            self.installed.append(None)
            if param.dtype == torch.float16 and param.tensor.is_leaf:
                set_grad_dtype(param.tensor, None)  # GradScaler refuses to unscale a float16 gradient.

    def install(self, index: int) -> None:
        """Put the placeholder in a parameter's slot."""
        placeholder, tensor = self._made[index], self._tensors[index]
        if placeholder is None:
            dtype = torch.float32 if tensor.dtype == torch.float16 else tensor.dtype
            placeholder = self._made[index] = Placeholder(tensor, dtype, self._owner, index)
        if tensor.dtype is torch.float16:
            to_the_end(self._install_wider, index, placeholder)
        else:
            tensor.grad = self.installed[index] = placeholder  # Both or neither, whatever interrupts.

    def _install_wider(self, index: int, placeholder: Placeholder) -> None:
        assign_grad(self._tensors[index], placeholder)
        self.installed[index] = placeholder

    def install_if_empty(self, indices: Iterable[int]) -> None:
        """Install placeholders, except where the program has made a change that is yet to be scanned."""
        for index in indices:
            if self.installed[index] is None and self._tensors[index].grad is None:
                self.install(index)

    def is_installed(self, index: int) -> bool:
        return self.installed[index] is not None and self._tensors[index].grad is self.installed[index]

    def has_assigned(self) -> bool:
        return any(not isinstance(tensor.grad, Placeholder | None) for tensor in self._tensors)

    def installed_count(self) -> int:
        return sum(placeholder is not None for placeholder in self.installed)

    def watch(self, index: int, assigned: torch.Tensor) -> None:
        """Remember a tensor that a placeholder has replaced. In plain torch it would still be the gradient."""
        self._adopted[index] = (assigned, version_of(assigned))

    def lost_edit(self) -> str | None:
        """What to tell the user if a watched tensor has been written to."""
        for index, (assigned, version) in self._adopted.items():
            if version_of(assigned) != version:
                return (
                    f"The tensor that was assigned to the .grad of {self._params[index].name} was changed after "
                    "zerorng had taken its values. Assign it again after each change, or edit p.grad itself."
                )
        return None

    def remove(self, indices: Iterable[int]) -> None:
        """Take placeholders out of their slots."""
        for index in indices:
            if self.installed[index] is not None:
                if self._tensors[index].grad is self.installed[index]:
                    self._tensors[index].grad = None
                self._adopted.pop(index, None)
                self.installed[index] = None
                # Placeholders are reused, for speed. One that the program kept must not come back to life.
                if is_held_elsewhere(self._made, index):
                    self._made[index] = None

    def scan(self) -> Changes | None:
        """Compare the slots with what was left in them."""
        grads = list(map(_grad_of, self._tensors))
        if all(map(operator.is_, grads, self.installed)):
            return None
        if all(map(operator.is_, grads, itertools.repeat(None))):  # as after zero_grad()
            return Changes([index for index, installed in enumerate(self.installed) if installed is not None], True, {})
        cleared, assigned, kept = [], {}, False
        for index, (grad, installed) in enumerate(zip(grads, self.installed, strict=True)):
            if grad is not None and isinstance(grad, Placeholder):
                self._restore(index, grad)
                kept = True
                continue
            if installed is not None:
                cleared.append(index)
            if grad is not None:
                assigned[index] = grad
        return Changes(cleared, bool(cleared) and not kept, assigned)

    def release(self) -> None:
        """Leave the parameters as plain torch expects them."""
        self._is_released = True
        self.remove(range(len(self.installed)))
        for tensor in self._tensors:
            is_half = tensor.dtype == torch.float16 and tensor.is_leaf
            if is_half and (tensor.grad is None or tensor.grad.dtype == tensor.dtype):
                set_grad_dtype(tensor, tensor.dtype)

    def _restore(self, index: int, grad: Placeholder) -> None:
        if grad is self.installed[index] or self._is_released:
            return
        assign_grad(self._tensors[index], self.installed[index])
        if grad.base is not self.installed[index]:
            raise RuntimeError(
                f"The .grad of {self._params[index].name} was set to a gradient that has been cleared, or to another "
                "parameter's. To keep or move a gradient, take a copy with optimizer.full_grad(p)."
            )
