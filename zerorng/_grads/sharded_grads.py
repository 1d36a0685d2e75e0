"""One optimizer's gradients on this rank."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from zerorng._compat.interrupts import to_the_end
from zerorng._grads.cleared import ClearedGrads
from zerorng._grads.comms import Comms
from zerorng._grads.formulas import Operands
from zerorng._grads.lifecycle import Lifecycle, Status
from zerorng._grads.loose import LooseGrads
from zerorng._grads.params import PARTIAL, ParamTable, ShardedParam, evenly_sliced
from zerorng._grads.pending import PendingGrads
from zerorng._grads.placeholder import Owner, Source
from zerorng._grads.shards import GradShards
from zerorng._grads.slots import Changes, GradSlots
from zerorng._grads.widths import GradWidths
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
_LOST = (
    "The gradient of {} went with another optimizer that had this parameter too, and that has been closed or dropped. "
    "Keep that one until this one has stepped, or call zero_grad() and make the gradient again."
)
_ceding: list["ShardedGrads"] = []  # The attached ones that have left some gradient to another optimizer.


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
        is_transient = fast_paths.TRANSIENT in comms.fast_paths
        self.shards = GradShards(comms.device, comms.data.size, offloads=comms.offloads, is_transient=is_transient)
        self.log: list[Edit] = []
        self.operands: dict[tuple[str, int], Operands] = {}  # This rank's parts of the tensors in `log`'s formulas.
        self.cleared = ClearedGrads()
        self._deferred: dict[int, weakref.WeakSet[Source]] = {}
        self.gathered: tuple[int, torch.Tensor] | None = None  # The last gradient gathered, by index, if still right.
        self._was_read = self._has_stepped = False  # since the last reduction
        self.pending = PendingGrads(comms.tensor_group)
        self.widths = GradWidths(comms.data.size)
        self.slots = GradSlots(owner)
        self.loose = LooseGrads(comms)  # Those of the rest of its model, which the engine exchanges with these.
        self.order = ReduceOrder(comms.transport.chunk_bytes)
        self.is_syncing = True  # False inside no_sync(), and while a loop holds the gradients of a run.
        self._is_in_no_sync = self._is_held = False
        self.is_attached = True
        # For the state server's thread: the last version of the shards that is complete, and a stream that sees it.
        self.settled_version, self.settled_stream = 0, SideStream(comms.device)
        self._hooks: list[RemovableHandle] = []
        self._by_id: dict[int, ShardedParam] = {}
        self.ceded: set[int] = set()  # The parameters whose gradients a newer optimizer keeps. See optim/_sharing.py.
        self._lost: set[int] = set()  # Those that have come back without the gradient that they had.

    def extend(self, new: ParamTable, hooks: list[RemovableHandle]) -> None:
        """Take on parameters, and the hooks that have been put on them."""
        self.params += new
        self._hooks += hooks
        self._by_id |= {id(param.tensor): param for param in new}
        self.slots.extend(new)
        self.widths.extend(new)
        self.cleared.extend(len(new))
        # A step takes each tensor's slices to its owner, or to all ranks.
        if fast_paths.RELAY in self.comms.fast_paths or any(param.partition.everywhere for param in new):
            new = evenly_sliced(new, self.shards.params, self.comms.data.group_rank, self.comms.data.size)
        self.shards.extend(new)
        self.order.extend([(param.partition, param.real_dtype, param.tensor.requires_grad) for param in new])
        self.settle()

    def holds(self, tensor: torch.Tensor) -> bool:
        return self.find(tensor) is not None

    def find(self, tensor: torch.Tensor) -> ShardedParam | None:
        """The parameter, if this optimizer keeps its gradient."""
        param = self._by_id.get(id(tensor))
        return None if param is None or param.index in self.ceded else param

    def cede(self, indices: list[int]) -> None:
        """Drop these parameters' gradients, and leave their later ones to another optimizer. All ranks do so."""
        self.ceded.update(indices)
        self.drop_borrowed()
        self.slots.cede(indices)
        self.order.drop(indices)
        if self.is_attached and self not in _ceding:
            _ceding.append(self)

    def drop_borrowed(self) -> None:
        self.shards.apply(Edit(edits.CLEAR, "", to_mask(self.ceded, len(self.params))))
        self.settle()

    def has_ceded(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._by_id and not self.holds(tensor)

    def is_cleared_in_parts(self, shards: GradShards) -> bool:
        """Whether gradients with different divisors are to be expected, as another optimizer clears some of them."""
        is_shared = any(each.has_ceded(param.tensor) for each in _ceding if each is not self for param in self.params)
        return is_shared and not any(math.isnan(shards.divisor(index)) for index in where(shards.present))

    def reclaim(self, tensor: torch.Tensor, *, had_gradient: bool) -> None:
        """Keep the gradients of a parameter again, which this optimizer had ceded."""
        param = self._by_id[id(tensor)]
        self.ceded.remove(param.index)
        self.slots.reclaim(param.index)
        if had_gradient:  # A placeholder shows whether the program clears it.
            self._lost.add(param.index)
            self.slots.install(param.index)

    def lost_gradient(self) -> str | None:
        """What to tell the user if a step would lack a gradient that went with another optimizer."""
        return next((_LOST.format(self.params[i].name) for i in self._lost if self.slots.is_installed(i)), None)

    def detach(self, reason: str) -> None:
        """Let go of the parameters. The garbage collector may call this at any time, so it waits for nothing."""
        if self.is_attached:
            self.is_attached = False
            self.lifecycle.advance(Status.DETACHED, reason)
            for hook in self._hooks:
                hook.remove()
            if _ceding:
                self._bequeath()
            self.slots.release()
            self.gathered = None
            self.loose.release()

    def _bequeath(self) -> None:
        """Give each parameter back to the newest of the optimizers that have ceded it."""
        if self in _ceding:
            _ceding.remove(self)
        heirs, zeros = sorted(_ceding, key=lambda grads: -int(grads.optimizer_id)), edits.left_as_zeros(self.log)
        for param in self.params:
            heir = next((each for each in heirs if each.has_ceded(param.tensor)), None)
            if heir is not None and param.index not in self.ceded:
                had_gradient = self.slots.is_installed(param.index) and not zeros >> param.index & 1
                self.slots.cede([param.index])
                heir.reclaim(param.tensor, had_gradient=had_gradient)

    def zeroed(self) -> list[torch.Tensor]:
        """The parameters whose gradient this rank knows by itself to be all zeros, and not None."""
        flags = to_flags(edits.left_as_zeros(self.log), len(self.params))
        known = (index for index in where(flags) if self.slots.is_installed(index) and index not in self.pending)
        return [self.params[index].tensor for index in known]

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self._is_in_no_sync
        try:
            self._is_in_no_sync, self.is_syncing = True, False
            yield
        finally:
            self._is_in_no_sync, self.is_syncing = before, not (before or self._is_held)

    def hold(self, is_held: bool) -> None:
        self._is_held, self.is_syncing = is_held, not (is_held or self._is_in_no_sync)

    def add_pending(self, index: int, gradient: torch.Tensor, *, is_given_up: bool = False) -> None:
        """Keep a gradient until it can be sent. `is_given_up` says that autograd had made it `p.grad` itself."""
        self.pending.add(self.params[index], gradient, outlasts_pass=not self.is_syncing, is_given_up=is_given_up)
        if self.slots.installed[index] is None:
            self.slots.install_for(index, gradient)

    def adopt(self, index: int, gradient: torch.Tensor) -> None:
        """Take a tensor that the program has assigned, as this rank's gradient."""
        is_alone = index not in self.pending
        self.add_pending(index, gradient)
        self.slots.watch(index, gradient)
        if is_alone:
            self.pending.note_assigned(index)

    @property
    def may_have_been_rewritten(self) -> bool:
        """Whether what is pending may be the gradient itself, edited by the program, rather than this rank's share."""
        return self.pending.are_assigned and (self._was_read or self.shards.has_loops_gradient())

    def take_as_means(self) -> None:
        """Make what is pending the gradient, since every rank has the same."""
        self.shards.put_means({index: each.tensor for index, each in self.pending.items()})
        self.pending.clear()
        self.settle()

    def note_read(self) -> None:
        self._was_read |= not self._has_stepped

    def note_reduction(self) -> None:
        self._has_stepped, self.gathered = False, None

    def before_step(self) -> None:
        """Leave the shards as an update reads them. All ranks do so together."""
        self._was_read, self._has_stepped = False, True
        self.slots.narrow()
        version = self.shards.version
        self.shards.before_step()
        if self.shards.version != version:
            self.settle()

    def keep_gathered(self, gathered: tuple[int, torch.Tensor] | None) -> None:
        self.gathered = gathered

    def defer(self, source: Source) -> None:
        self._deferred.setdefault(source.param.index, weakref.WeakSet()).add(source)

    def take_deferred(self, indices: Iterable[int] | None = None) -> Iterator[tuple[int, list[Source]]]:
        """The deferred results that the program still has, of these gradients or of all. Each is void until fetched."""
        for index in sorted(self._deferred if indices is None else filter(self._deferred.__contains__, indices)):
            if sources := [source for source in self._deferred.pop(index, ()) if source.values is None]:
                for source in sources:
                    source.clear()
                yield index, sources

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
        unsent = {index: self.pending[index].tensor for index in self.pending.keys() & cleared} if self.pending else {}
        if self.pending.drop(cleared) and progress.in_loop and progress.is_beside(pending_since):
            fault = _MIDWAY
        mask &= ~edits.touched(self.log, edits.CLEAR)
        losing = to_flags(mask, size) & self.shards.present
        if losing.any():
            fault = self.log_edit(Edit(edits.CLEAR, "", mask), progress) or fault
        self._lost.difference_update(cleared if self._lost else ())
        for source in self.slots.remove(cleared):
            param = source.param
            if source.values is None and losing[param.index] and param.index not in unsent:
                self.cleared.keep(source)
            elif source.values is None and not losing[param.index] and param.index in unsent:
                source.fetch(param.typed(unsent[param.index].view(-1)).view(param.shape))
        return fault

    def log_edit(self, edit: Edit, progress: Progress, operands: Operands | None = None) -> str | None:
        """Note an edit, to be made when the ranks next agree. No gradient that it touches may be pending."""
        if self.gathered is not None and edit.mask >> self.gathered[0] & 1:
            self.gathered = None
        if operands:
            self.operands[edit.value, edit.mask.bit_length() - 1] = operands
        edits.append(self.log, edit)
        if self._lost and edit.op == edits.ZERO:
            self._lost = {index for index in self._lost if not edit.mask >> index & 1}
        return _MIDWAY if progress.in_loop and self.shards.is_from_loop(edit.mask, progress.loop_id) else None

    def apply(self, agreed: list[Edit]) -> None:
        """Make the edits that all ranks have agreed on. A joined rank takes them in place of its own."""
        if agreed:
            later, everything = edits.after(agreed, self.log) or [], (1 << len(self.params)) - 1
            # A rank that is behind may have seen the first few of the clears. The last will make it clear all.
            if 0 < (left := edits.touched(later, edits.CLEAR)) < everything == edits.touched(self.log, edits.CLEAR):
                edits.append(later, Edit(edits.CLEAR, "", everything & ~left))
            to_the_end(self._apply, [(edit, {}) for edit in reversed(agreed)], later)

    def _apply(self, stack: list[tuple[Edit, dict[Any, Any]]], later: list[Edit]) -> None:
        while stack:
            edit, staged = stack[-1]
            if edit.op == edits.CLEAR:
                self.cleared.before_clear(self.shards, to_flags(edit.mask, len(self.params)) & self.shards.present)
            self.shards.apply(edit, self.operands, staged)
            del stack[-1]
        self.log = later
        if self.operands:
            needed = {edit.value for edit in later}
            self.operands = {key: parts for key, parts in self.operands.items() if key[0] in needed}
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
        self.log, self.operands, self.gathered = [], {}, None
        self.cleared.forget_awaited()
        list(self.take_deferred())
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
