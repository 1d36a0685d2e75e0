"""One optimizer's gradients on this rank."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch.utils.hooks import RemovableHandle

from zerorng._compat.interrupts import to_the_end
from zerorng._grads.comms import Comms
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng._grads.loose import LooseGrads
from zerorng._grads.params import PARTIAL, ParamTable, evenly_sliced
from zerorng._grads.pending import PendingGrads
from zerorng._grads.placeholder import Owner
from zerorng._grads.shards import GradShards
from zerorng._grads.slots import Changes, GradSlots
from zerorng._ops import fast_paths
from zerorng._plan.masks import to_flags, to_mask, where
from zerorng._plan.order import ReduceOrder
from zerorng._protocol import edits
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import Progress
from zerorng.comm._streams import SideStream

_MIDWAY = (
    "A gradient was cleared or edited in the middle of the microbatches() loop that makes it, which would give "
    "another result on another number of replicas. Call zero_grad() before the loop, and clip after it."
)


class ShardedGrads:
    """One optimizer's gradients on this rank: its summed shards, the edits not yet made, and what is not yet sent.

    The gradient is those three in that order: `shards`, changed by `log`, plus every rank's `pending`. `slots` is how
    the program sees it. No method communicates with the replicas, and one that sees a misuse returns it as a fault.

    Any method may be left by an exception. A pending gradient counts once its placeholder is installed, and a clear is
    logged before its placeholder is forgotten, so the next scan does again what the last one left half done.
    """

    def __init__(self, optimizer_id: str, comms: Comms, lifecycle: Lifecycle, owner: weakref.ref[Owner]) -> None:
        self.optimizer_id, self.comms, self.lifecycle = optimizer_id, comms, lifecycle
        self.params: ParamTable = ()
        self.shards = GradShards(comms.device, comms.data.size)
        self.log: list[Edit] = []
        self.pending = PendingGrads(comms.tensor_group)
        self.slots = GradSlots(owner)
        self.loose = LooseGrads(comms)  # Those of the rest of its model, which the engine exchanges with these.
        self.order = ReduceOrder(comms.transport.chunk_bytes)
        self.is_syncing = True  # False inside no_sync().
        self.is_attached = True
        # For the state server's thread: the last version of the shards that is complete, and a stream that sees it.
        self.settled_version, self.settled_stream = 0, SideStream(comms.device)
        self._hooks: list[RemovableHandle] = []
        self._ids: set[int] = set()

    def extend(self, new: ParamTable, hooks: list[RemovableHandle]) -> None:
        """Take on parameters, and the hooks that have been put on them."""
        self.params += new
        self._hooks += hooks
        self._ids.update(id(param.tensor) for param in new)
        self.slots.extend(new)
        # A step takes each tensor's slices to its owner, or to all ranks.
        if fast_paths.RELAY in self.comms.fast_paths or any(param.partition.everywhere for param in new):
            new = evenly_sliced(new, self.shards.params, self.comms.data.group_rank, self.comms.data.size)
        self.shards.extend(new)
        self.order.extend([(param.partition, param.real_dtype, param.tensor.requires_grad) for param in new])
        self.settle()

    def holds(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._ids

    def detach(self, reason: str) -> None:
        """Let go of the parameters. The garbage collector may call this at any time, so it waits for nothing."""
        if self.is_attached:
            self.is_attached = False
            self.lifecycle.advance(Status.DETACHED, reason)
            for hook in self._hooks:
                hook.remove()
            self.slots.release()
            self.loose.release()

    def zeroed(self) -> list[torch.Tensor]:
        """The parameters whose gradient this rank knows by itself to be all zeros, and not None."""
        flags = to_flags(edits.left_as_zeros(self.log), len(self.params))
        known = (index for index in where(flags) if self.slots.is_installed(index) and index not in self.pending)
        return [self.params[index].tensor for index in known]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.is_syncing = self.is_syncing, False
        try:
            yield
        finally:
            self.is_syncing = before

    def add_pending(self, index: int, gradient: torch.Tensor, *, is_given_up: bool = False) -> None:
        """Keep a gradient until it can be sent. `is_given_up` says that autograd had made it `p.grad` itself."""
        self.pending.add(self.params[index], gradient, outlasts_pass=not self.is_syncing, is_given_up=is_given_up)
        if self.slots.installed[index] is None:
            self.slots.install(index)

    def drop_uncommitted(self) -> None:
        """Forget pending gradients that an exception has kept from getting a placeholder. They are still in `.grad`."""
        self.pending.drop([index for index in self.pending if self.slots.installed[index] is None])

    def take_clears(self, changes: Changes, progress: Progress, pending_since: Progress) -> str | None:
        """Log what the program has cleared."""
        size, fault = len(self.params), None
        # A rank that is ahead may not know yet of every parameter that has a gradient; "all" covers those too.
        cleared = range(size) if changes.cleared_all else changes.cleared
        mask = (1 << size) - 1 if changes.cleared_all else to_mask(cleared, size)
        for param in (self.params[index] for index in changes.assigned.keys() & changes.cleared):
            if param.placement == PARTIAL and self.comms.tensor is not None:
                fault = (
                    f'The gradient of {param.name}, which is marked "partial", was replaced by a tensor that may be '
                    "the tensor group's sum or this rank's part of it. Clip or scale p.grad in place, or change "
                    "this rank's part in a hook from p.register_hook()."
                )
        if self.pending.drop(cleared) and progress.in_loop and progress.is_beside(pending_since):
            fault = _MIDWAY
        if (to_flags(mask & ~edits.touched(self.log, edits.CLEAR), size) & self.shards.present).any():
            fault = self.log_edit(Edit(edits.CLEAR, "", mask), progress) or fault
        self.slots.remove(cleared)
        return fault

    def log_edit(self, edit: Edit, progress: Progress) -> str | None:
        """Note an edit, to be made when the ranks next agree. No gradient that it touches may be pending."""
        edits.append(self.log, edit)
        return _MIDWAY if progress.in_loop and self.shards.is_from_loop(edit.mask, progress.loop_id) else None

    def apply(self, agreed: list[Edit]) -> None:
        """Make the edits that all ranks have agreed on. A joined rank takes them in place of its own."""
        if agreed:
            to_the_end(self._apply, [(edit, []) for edit in reversed(agreed)], edits.after(agreed, self.log) or [])

    def _apply(self, stack: list[tuple[Edit, list[torch.Tensor]]], later: list[Edit]) -> None:
        while stack:
            self.shards.apply(*stack[-1])
            del stack[-1]
        self.log = later
        self.settle()

    def settle(self) -> None:
        """Note that a change of the shards is complete, so that a peer that reads alone may see it."""
        self.settled_stream.wait_for_current()
        self.settled_version = self.shards.version

    def show_present(self) -> None:
        """Install a placeholder wherever any rank has made a gradient, unless this rank has cleared it since."""
        cleared = to_flags(edits.touched(self.log, edits.CLEAR), len(self.params))
        if self.is_attached:
            self.slots.install_if_empty(where(self.shards.present & ~cleared))

    def forget_edits(self) -> None:
        """Show the gradient as the other ranks have left it, on a rank that has joined."""
        self.log = []
        self.loose.follow()
        self.slots.remove(range(len(self.params)))
        self.show_present()

    def discard(self) -> None:
        """Drop the whole gradient. All ranks do so together."""
        self.shards.apply(Edit(edits.CLEAR, "", (1 << len(self.params)) - 1))
        self.settle()
        self.pending.clear()
        self.loose.discard()
        self.forget_edits()
