"""The `.grad` attributes of one optimizer's parameters."""

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch

from zerorng._compat.conversions import restore_grad_dtype
from zerorng._compat.interrupts import to_the_end
from zerorng._compat.tensors import (
    assign_grad,
    detached,
    grad_dtype_of,
    has_no_alias,
    is_held_elsewhere,
    set_grad_dtype,
    takes_any_grad,
    version_of,
)
from zerorng._grads.params import ParamTable
from zerorng._grads.placeholder import Owner, Placeholder, Source

_grad_of = operator.attrgetter("grad")


class Changes(NamedTuple):
    """What the program has put in `.grad` slots since the last scan."""

    cleared: list[int]  # A placeholder was removed or replaced.
    cleared_all: bool
    assigned: dict[int, torch.Tensor]

    def replace(self, index: int, param: torch.Tensor, gradient: torch.Tensor) -> None:
        param.grad = self.assigned[index] = gradient


class _Watched(NamedTuple):
    """A tensor that the program had assigned, and may still write to."""

    original: weakref.ref[torch.Tensor]
    alias: torch.Tensor
    version: int


class GradSlots:
    """The `.grad` slots of one optimizer's parameters: what zerorng has put in them, and what the program has since.

    `installed[i]` is what zerorng last left in parameter i's slot: its placeholder, or None.
    """

    def __init__(self, owner: weakref.ref[Owner]) -> None:
        self._owner = owner
        self._params: ParamTable = ()
        self._tensors: list[torch.Tensor] = []
        self._made: list[Placeholder | None] = []
        self._adopted: dict[int, _Watched] = {}
        self.overwritten: dict[int, weakref.ref[Placeholder]] = {}  # Those that show an assigned tensor for now.
        self._widened: set[int] = set()
        self._halves: set[int] = set()  # The float16 parameters whose `grad_dtype` is ours to set.
        self.installed: list[Placeholder | None] = []
        self._is_released = False  # The garbage collector may do that in the middle of a scan.

    def extend(self, new: ParamTable) -> None:
        self._params += new
        self._halves |= {param.index for param in new if param.dtype == torch.float16 and not param.has_fp32_grad}
        for param in new:
            self._tensors.append(param.tensor)
            self._made.append(None)
            self.installed.append(None)
            if param.index in self._halves and param.tensor.is_leaf:
                set_grad_dtype(param.tensor, None)  # GradScaler refuses to unscale a float16 gradient.

    def install(self, index: int) -> None:
        """Put the placeholder in a parameter's slot."""
        placeholder, tensor = self._made[index], self._tensors[index]
        if placeholder is None:
            placeholder = self._made[index] = Placeholder(Source(self._owner, self._params[index]))
        if index in self._halves:
            to_the_end(self._install_wider, index, placeholder)
            return
        try:
            tensor.grad = self.installed[index] = placeholder  # Both or neither, whatever interrupts.
        except RuntimeError:
            self._params[index].require_grad_dtype()
            raise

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

    def overwrite(self, index: int, values: torch.Tensor) -> None:
        """Assign a gradient on the program's behalf. Its placeholder shows those values until they are adopted."""
        if (placeholder := self.installed[index]) is not None:
            self.overwritten[index] = weakref.ref(placeholder)
            self._tensors[index].grad = values
            placeholder.source.overwrite(values)

    def watch(self, index: int, assigned: torch.Tensor) -> None:
        """Remember a tensor that a placeholder has replaced. In plain torch it would still be the gradient."""
        self._adopted[index] = _Watched(weakref.ref(assigned), detached(assigned), version_of(assigned))

    def install_for(self, index: int, gradient: torch.Tensor) -> None:
        """As `install`, in place of `gradient`. If an earlier placeholder was overwritten with that, it comes back."""
        earlier = self.overwritten.pop(index)() if index in self.overwritten else None
        if earlier is not None and earlier.source.values is gradient:
            self._made[index] = earlier
            earlier.source.revive()
        self.install(index)

    def is_only_in_its_slot(self, index: int) -> bool:
        """Whether the program has assigned a gradient, and has no way to it but `p.grad`."""
        tensor = self._tensors[index]
        if tensor.grad is None or isinstance(tensor.grad, Placeholder):
            return False
        earlier = self.overwritten[index]() if index in self.overwritten else None
        if earlier is not None and earlier.source.values is tensor.grad:
            return has_no_alias(tensor.grad)
        original, tensor.grad = weakref.ref(tensor.grad), detached(tensor.grad)
        if (held := original()) is not None:
            tensor.grad = held
        return held is None and has_no_alias(tensor.grad)

    def lost_edit(self) -> str | None:
        """What to tell the user if an adopted tensor has been written to. Those that nobody else has are let go."""
        for index, (original, alias, version) in list(self._adopted.items()):
            if version_of(alias) != version:
                return (
                    f"The tensor that was assigned to the .grad of {self._params[index].name} was changed after "
                    "zerorng had taken its values. Assign it again after each change, or edit p.grad itself."
                )
            if original() is None and has_no_alias(alias):
                del self._adopted[index]
        return None

    def widen(self, index: int) -> None:
        """Let the program assign a bfloat16 parameter an FP32 gradient, until `narrow`."""
        tensor = self._tensors[index]
        if tensor.is_leaf and tensor.dtype == grad_dtype_of(tensor) == torch.bfloat16 and not takes_any_grad(tensor):
            self._widened.add(index)
            set_grad_dtype(tensor, None)

    def narrow(self) -> None:
        for index in list(self._widened):
            restore_grad_dtype(tensor := self._tensors[index])
            if not takes_any_grad(tensor):
                self._widened.discard(index)

    def remove(self, indices: Iterable[int]) -> list[Source]:
        """Take placeholders out of their slots. It returns the gradients that the program may have kept."""
        kept = []
        for index in indices:
            if (placeholder := self.installed[index]) is not None:
                source = placeholder.source
                if self._tensors[index].grad is placeholder:
                    self._tensors[index].grad = None
                self._adopted.pop(index, None)
                self.installed[index] = placeholder = None
                # Placeholders are reused, for speed. One that the program kept must not come back to life.
                if source.is_used or source.values is not None or is_held_elsewhere(self._made, index):
                    source.clear()
                    self._made[index] = None
                    kept.append(source)
        return kept

    def scan(self) -> Changes | None:
        """Compare the slots with what was left in them."""
        grads = list(map(_grad_of, self._tensors))
        if all(map(operator.is_, grads, self.installed)):
            return None
        if all(map(operator.is_, grads, itertools.repeat(None))):  # as after zero_grad()
            return Changes([index for index, installed in enumerate(self.installed) if installed is not None], True, {})
        cleared, assigned, kept = [], {}, False
        for index, (grad, installed) in enumerate(zip(grads, self.installed, strict=True)):
            if grad is not None and self.restore(index, grad):
                kept = True
                continue
            if installed is not None:
                cleared.append(index)
            if grad is not None:
                assigned[index] = grad
        return Changes(cleared, bool(cleared) and not kept, assigned)

    def cede(self, indices: list[int]) -> None:
        """Leave these slots to another optimizer. Until `reclaim`, an empty one of no parameter stands in for each."""
        self.remove(indices)
        self.narrow()
        for index in indices:
            self.overwritten.pop(index, None)
            self._tensors[index] = torch.empty(0, device="cpu")

    def reclaim(self, index: int) -> None:
        tensor = self._tensors[index] = self._params[index].tensor
        if index in self._halves and grad_dtype_of(tensor) != torch.float32:
            set_grad_dtype(tensor, None)

    def release(self) -> None:
        """Leave the parameters as plain torch expects them."""
        self._is_released = True
        self.remove(range(len(self.installed)))
        self.narrow()
        for index in self._halves:
            restore_grad_dtype(self._tensors[index])

    def restore(self, index: int, grad: torch.Tensor) -> bool:
        """Whether `grad` is the slot's own placeholder or an alias of it, which then gives way to that."""
        installed = self.installed[index]
        if grad is installed or (self._is_released and isinstance(grad, Placeholder)):
            return True
        if installed is None or not isinstance(grad, Placeholder) or grad.source is not installed.source:
            return False
        if is_alias := grad.is_plain and grad.source.values is None:
            grad.give_way_to_base()
            assign_grad(self._tensors[index], installed)
        return is_alias
