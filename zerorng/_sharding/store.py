"""One optimizer's gradient: its hooks, its `.grad` fields, its slices, and the edits not yet agreed on."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import torch

from zerorng._compat.callers import is_clipping
from zerorng._compat.compiler import never_compile
from zerorng._sharding import edits
from zerorng._sharding.edits import Edit
from zerorng._sharding.grad_fields import Changes, GradFields
from zerorng._sharding.gradients import Gradients
from zerorng._sharding.held import Held
from zerorng._sharding.masks import to_flags, to_mask, where
from zerorng._sharding.members import PARTIAL, Member
from zerorng._sharding.placeholder import Placeholder
from zerorng._sharding.reads import TO_EDIT, TO_LOG, WHOLE, Reads
from zerorng._sharding.schedule import Schedule
from zerorng._sharding.traffic import Traffic
from zerorng.comm._streams import exchange_stream

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

    from zerorng._sharding.exchange import Exchange
    from zerorng._sharding.peers import Peers

_MIDWAY = (
    "A gradient was cleared or edited in the middle of the microbatches() loop that makes it, which would give "
    "another result on another number of replicas. Call zero_grad() before the loop, and clip after it."
)


class Follower(Protocol):
    """The optimizer, as a rank that has joined drives it."""

    def hyperparameters(self) -> Any: ...
    def adopt(self, hyperparameters: Any) -> None: ...
    def step(self, hyperparameters: Any) -> None: ...


class Store:
    """Held gradients always come after the edits in `log`, which come after what is in the slices."""

    def __init__(self, key: str, exchange: Exchange, peers: Peers, follower: Follower) -> None:
        self.key, self.exchange, self.peers = key, exchange, peers
        self.follower = follower
        self.members: list[Member] = []
        self.gradients = Gradients(self.members, peers.device)
        self.fields = GradFields(self.members, self)
        self.held = Held(self.members, peers.tensor_group)
        self.schedule = Schedule(self.members, peers.transport.chunk_bytes)
        self.reads = Reads(self.members, self.gradients, peers)
        self.stream = exchange_stream(peers.device)
        self.traffic = Traffic(peers.data.position)
        self.log: list[Edit] = []
        self.syncing = True  # False inside no_sync().
        self.was_unexpected = False  # It once got a gradient from a backward pass that did not seem to reach it.
        self.retired: str | None = None  # Why it no longer takes gradients.
        self._partial: set[int] = set()  # The tensor group must sum these gradients as they arrive.
        self._last_edited = 0
        self._stashed: dict[int, torch.Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def add(self, members: list[Member]) -> None:
        """Take on parameters. Frozen ones get a hook too, for the day they are unfrozen."""
        never_compile(_on_accumulated)
        for member in members:
            param, trainable = member.param, member.param.requires_grad
            if (param.is_floating_point() or param.is_complex()) and not param.is_inference():
                hook = functools.partial(_on_accumulated, weakref.ref(self), len(self.members))
                self._hooks.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
                param.requires_grad_(trainable)
            if member.role == PARTIAL:
                self._partial.add(len(self.members))
            self.members.append(member)
        for part in (self.gradients, self.fields, self.schedule):
            part.grow()
        self.reads.forget()

    def retire(self, reason: str) -> None:
        """Let go of the parameters. The garbage collector may call this at any time, so it waits for nothing."""
        if self.retired is None:
            self.retired = reason
            self.exchange.stores.pop(self.key, None)
            for hook in self._hooks:
                hook.remove()
            self.fields.release()

    def take_gradient(self, index: int, param: torch.Tensor) -> None:
        """Move a gradient that autograd has just accumulated out of `param.grad`."""
        gradient, shown = param.grad, self.fields.shown[index]
        is_usual = shown is None and self.syncing and index not in self._partial
        if is_usual and type(gradient) is torch.Tensor and self.exchange.take_at_once(self, index, gradient):
            return
        if was_field := gradient is not None and not isinstance(gradient, Placeholder):
            param.grad = None
        else:
            if gradient is not None and gradient is not shown:
                param.grad = shown
            gradient = self._stashed.pop(index, None)
        if gradient is not None:
            if param.dtype is not self.members[index].dtype or gradient.device != self.peers.device:
                raise RuntimeError(self.members[index].change())
            self.exchange.gradient_arrived(self, index, gradient, was_field)

    def hold(self, index: int, gradient: torch.Tensor, was_field: bool = False) -> None:
        self.held.add(index, gradient, for_long=not self.syncing, was_field=was_field)
        if self.fields.shown[index] is None:
            self.fields.show(index)
        self.reads.forget()

    def adopt(self, index: int, gradient: torch.Tensor) -> None:
        self.hold(index, gradient)
        self.fields.watch(index, gradient)

    def take_clears(self, changes: Changes) -> None:
        """Log what the program cleared."""
        size = len(self.members)
        # A rank that is ahead may not know yet of every parameter that has a gradient; "all" covers those too.
        cleared = range(size) if changes.cleared_all else changes.cleared
        mask = (1 << size) - 1 if changes.cleared_all else to_mask(cleared, size)
        self.fields.hide(cleared)
        for member in (self.members[index] for index in changes.assigned.keys() & changes.cleared):
            if member.role == PARTIAL and self.peers.tensor is not None:
                self.exchange.fault = (
                    f'The gradient of {member.name}, which is marked "partial", was replaced by a tensor that may be '
                    "the tensor group's sum or this rank's part of it. Clip or scale p.grad in place, or change "
                    "this rank's part in a hook from p.register_hook()."
                )
        if self.held.drop(cleared) and self.exchange.holds_from_loop:
            self.exchange.fault = _MIDWAY
        if (to_flags(mask & ~edits.touched(self.log, edits.CLEAR), size) & self.gradients.present).any():
            self._log(Edit(edits.CLEAR, "", mask))

    def apply(self, agreed: list[Edit]) -> None:
        """Make the edits that all ranks have agreed on. A joined rank takes them in place of its own."""
        for edit in agreed:
            self.gradients.apply(edit)
        if agreed:
            self.log = edits.after(agreed, self.log) or []
            self.reads.forget()

    def show_present(self) -> None:
        """Show a placeholder wherever any rank has made a gradient, unless this rank has cleared it since."""
        cleared = to_flags(edits.touched(self.log, edits.CLEAR), len(self.members))
        if self.retired is None:
            self.fields.show_if_empty(where(self.gradients.present & ~cleared))

    def discard(self) -> None:
        """Drop the whole gradient. All ranks do so together."""
        everything = range(len(self.members))
        self.log = []
        self.apply([Edit(edits.CLEAR, "", (1 << len(everything)) - 1)])
        self.held.drop(everything)
        self.fields.hide(everything)

    def _log(self, edit: Edit) -> None:
        phase = self.exchange.position[0]
        if self.exchange.in_loop and (self.gradients.source[to_flags(edit.mask, len(self.members))] == phase).any():
            self.exchange.fault = _MIDWAY
        edits.append(self.log, edit)
        self.reads.spend(edit.mask)

    # What placeholders call.

    def require_shown(self, index: int, placeholder: Placeholder) -> None:
        if self.fields.shown[index] is not placeholder or self.members[index].param.grad is None:
            raise RuntimeError(
                f"This gradient of {self.members[index].name} has been cleared. To keep a gradient past zero_grad(), "
                "take a copy with optimizer.full_grad(p)."
            )

    def stash(self, index: int, gradient: torch.Tensor) -> None:
        self._stashed[index] = gradient

    def assign(self, index: int, gradient: torch.Tensor) -> None:
        self.members[index].param.grad = gradient

    def edit(self, index: int, op: str, value: float | None) -> None:
        edit = Edit(op, "" if value is None else repr(value), 1 << index)
        # Looking at every field for each edit would take quadratic time, so a run of like edits looks at its last.
        is_in_a_run = edits.can_join(self.log, edit) and self.fields.is_shown(self._last_edited)
        self._last_edited = index
        if self.held.tensors or not is_in_a_run:
            self.exchange.settle(adopts=False)
        self._log(edit)

    def norm(self, index: int, order: float) -> float:
        purpose = TO_EDIT if is_clipping() else TO_LOG
        if not self.reads.knows(order, purpose, index):
            self.read("norms", order, purpose)
            self.reads.start_walk(order, purpose)
        self.reads.spend(1 << index)
        return self.reads.norm(index, order)

    def all_finite(self) -> bool:
        self.read("norms", 2.0, TO_EDIT)
        return self.reads.first_nonfinite() is None

    def read(self, kind: str, argument: float, purpose: str = WHOLE) -> Any:
        """Ask the other ranks, which answer at their next call into zerorng."""
        result = self.exchange.read(self, kind, argument, purpose)
        if problem := self.gradients.problem():
            raise RuntimeError(problem)
        return result


def _on_accumulated(reference: weakref.ref[Store], index: int, param: torch.Tensor) -> None:
    if (store := reference()) is not None:
        store.take_gradient(index, param)
