"""What the operations on one optimizer's placeholders come to: reads, and entries in the log of edits."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch

from zerorng._compat.autograd import accumulating_into, backward_id, in_backward
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._engine.engine import Engine
from zerorng._engine.norms import NormCache
from zerorng._grads import formulas
from zerorng._grads.checksums import checksum
from zerorng._grads.comms import Comms
from zerorng._grads.formulas import Operands
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.maps import Map
from zerorng._grads.params import PARTIAL, as_real
from zerorng._grads.placeholder import Source
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._grads.summaries import NORM, NOTHING, Summary
from zerorng._messages import warn_once
from zerorng._protocol import edits
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import Read
from zerorng.comm._device_values import Download
from zerorng.comm._devices import require_no_capture

_IN_BACKWARD = (
    "Something used the gradient of {} during backward, while it was on its way to other ranks: most likely "
    "DistributedDataParallel. zerorng takes its place, so use the bare model. A hook can use only its own parameter's "
    "gradient; for the others, wait until backward() has returned."
)
_CLEARED = (
    "This gradient of {} has been cleared, and not every rank has kept it. To keep a gradient past zero_grad() on "
    "some ranks only, or past the optimizer's end, take a copy first with p.grad.clone()."
)
_PARTLY_SEEN = (
    "A post-accumulate hook used p.grad in a backward pass that adds to an earlier one. The earlier gradient has been "
    "sent to the other ranks, so the hook sees only what this rank has made since, where under DDP it sees the sum. "
    "For the sum, accumulate under optimizer.no_sync(). For each pass's gradient alone, use p.register_hook()."
)


class _Stashed(NamedTuple):
    """A gradient that autograd has added to a placeholder, until the parameter's hooks are done."""

    backward_id: int  # Its pass, which may have raised since.
    gradient: torch.Tensor
    is_shown: bool = False  # It is a copy, on which a hook of the program's works.
    has_pending: bool = False  # The copy includes the parameter's pending gradient.


class GradAccess:
    """The owner of one optimizer's placeholders, which hold it only weakly.

    Programs go through all parameters one by one, so no call here scans all of them unless there is something to send.
    """

    def __init__(self, engine: Engine, comms: Comms, lifecycle: Lifecycle) -> None:
        self._engine = engine
        self.grads = ShardedGrads(engine.new_id(), comms, lifecycle, weakref.ref(self))
        self._norms = NormCache(engine, self.grads)
        self._stashed: dict[int, _Stashed] = {}
        self._serial_numbers = itertools.count()
        self._last_read = 0
        self._assigned, self._assigned_bytes = set[int](), 0  # Where a loop has left whole tensors in slots.
        self._counted_after = 0  # reductions
        self._operand_bytes = 0  # in the log, on all ranks together

    @property
    def has_shown_norms(self) -> bool:
        """To the program, and not just to stock clipping."""
        return self._norms.has_shown

    def stash(self, index: int, gradient: torch.Tensor) -> bool:
        """Take what autograd adds to a placeholder. A second addition is a hook's, and is left to the caller."""
        if is_first := self._stashed_now(index) is None:
            self._stashed[index] = _Stashed(backward_id(), gradient)
        return is_first

    def take_stashed(self, index: int) -> torch.Tensor | None:
        stashed = self._stashed_now(index)
        self._stashed.pop(index, None)
        if stashed is not None and stashed.has_pending:
            self.grads.pending.drop([index])
        return None if stashed is None else stashed.gradient

    def can_read(self) -> bool:
        return not in_backward() and not self._engine.coordinator.progress.in_loop

    def local_values(self, source: Source) -> torch.Tensor | None:
        """A source's values if they are not, or no longer, the live gradient: in a hook, or after a clear."""
        grads, index = self.grads, source.param.index
        if not source.is_cleared:
            is_in_its_hook = source.formula is None and accumulating_into() is source.param.tensor
            if is_in_its_hook and (stashed := self._stashed_now(index)) is not None:
                return self._show(index, stashed)
            if not grads.slots.is_installed(index) and not in_backward() and not self._engine.is_scanning:
                self._engine.scan(lambda _: False, is_for_a_read=True)
        if source.values is not None or not source.is_cleared:
            return source.values
        if source.generation is not None and grads.is_attached:
            self._require_no_reduction(index)
            request = Read(grads.optimizer_id, index, generation=source.generation)
            if (mean := self._engine.read_as_it_is(grads, request)) is not None:
                return source.fetch(mean)
        raise RuntimeError(_CLEARED.format(source.param.name))

    def gather(self, index: int, *, will_return: bool = False) -> torch.Tensor:
        """The whole mean gradient, not to be written to. A large one is kept only if the caller `will_return` to it."""
        grads = self.grads
        if grads.gathered is not None and grads.gathered[0] == index and not in_backward() and self._engine.is_quiet:
            return grads.gathered[1]
        grads.keep_gathered(None)
        mean: torch.Tensor = self._read(index, None)
        if (will_return or mean.nbytes <= grads.comms.chunk_bytes) and not in_backward():
            grads.keep_gathered((index, mean))
        return mean

    def forget_gathered(self) -> None:
        self.grads.keep_gathered(None)

    def summarize(self, index: int, summary: Summary) -> Any:
        return self._read(index, summary.to_text())

    def norm(self, index: int, order: float) -> float | torch.Tensor:
        if in_backward():
            raise RuntimeError(_IN_BACKWARD.format(self.grads.params[index].name))
        norm = self._norms.of(index, order)
        return self.summarize(index, Summary(NORM, order)) if norm is None else norm

    def all_finite(self) -> bool:
        norms = self._engine.read(self.grads, Read(self.grads.optimizer_id, to_edit=True), adopts=False)
        return norms.first_nonfinite() is None

    def defer(self, source: Source) -> bool:
        """Promise to work a result out before its gradient changes, unless that is changing now."""
        if is_possible := self.can_read() and self._engine.is_quiet:
            self.grads.defer(source)
        return is_possible

    def read_number(self, value: torch.Tensor) -> float:
        comms = self.grads.comms
        return float(Download(value.detach(), [comms.data, comms.tensor], "a factor for the gradient").result())

    def checksum(self, operand: torch.Tensor) -> str:
        comms = self.grads.comms
        return str(next(self._serial_numbers)) if comms.data.size == 1 else checksum([operand], comms)

    def takes_operands(self) -> bool:
        """Whether every rank will have an edit's tensors. One that has joined does not run the program."""
        return not self._engine.may_have_joined

    def edit(self, index: int, op: str, value: float | None) -> None:
        self._log(index, op, "" if value is None else repr(value))

    def map(self, index: int, edit: Map, operands: Operands, shape: torch.Size) -> None:
        """Log an elementwise edit, with this rank's parts of its operands. Those are bounded by making the edits."""
        grads = self.grads
        param, earlier = grads.shards.params[index], self._operand_bytes * bool(grads.operands)
        parts = {key: edit.own_part(param, operand.expand(shape)) for key, operand in operands.items()}
        self._log(index, edits.MAP, edit.to_text(), parts)
        self._operand_bytes = earlier + sum(shape.numel() * operand.itemsize for operand in operands.values())
        if self._operand_bytes > grads.comms.chunk_bytes and self.can_read():
            self._operand_bytes = 0
            self.summarize(index, Summary(NOTHING))

    def write(self, index: int, mean: torch.Tensor) -> None:
        """Make this the whole gradient. All ranks raise unless each gives the same."""
        grads, key = self.grads, self.checksum(mean)
        param = grads.params[index]
        if self.takes_operands():
            copy = formulas.call(torch.ops.aten.copy_.default, formulas.GRADIENT, formulas.operand(key))
            self.map(index, Map(copy), {key: mean}, mean.shape)
            if mean.nbytes <= grads.comms.chunk_bytes:
                grads.keep_gathered((index, mean))
        else:
            self._log(index, edits.MAP, Map(f"a write with checksum {key}").to_text())
            self.assign(index, param.as_param(mean.to(param.shown_dtype)))

    def assign(self, index: int, gradient: torch.Tensor) -> None:
        if in_backward():
            raise RuntimeError(_IN_BACKWARD.format(self.grads.params[index].name))
        self.grads.slots.overwrite(index, gradient)
        self._note_assigned(index)

    def _log(self, index: int, op: str, value: str, operands: Operands | None = None) -> None:
        grads, engine = self.grads, self._engine
        if in_backward():
            raise RuntimeError(_IN_BACKWARD.format(grads.params[index].name))
        require_no_capture(grads.comms.device)
        engine.fetch_deferred(grads, [index])
        if not engine.is_quiet:
            engine.flush(adopts=False)
        self._norms.forget(index)
        engine.coordinator.report(grads.log_edit(Edit(op, value, 1 << index), engine.coordinator.progress, operands))

    def _read(self, index: int, summary: str | None) -> Any:
        grads, engine = self.grads, self._engine
        if in_backward() or engine.is_scanning:
            self._require_no_reduction(index)
            answer = engine.read_as_it_is(grads, Read(grads.optimizer_id, index, summary=summary))
        else:
            if free := self._assigned_to_adopt(index):
                engine.adopt_together(grads, free)
            request = Read(grads.optimizer_id, index, summary=summary, is_scanned=not grads.slots.is_installed(index))
            answer = engine.read(grads, request, adopts=False)
        if answer is None and summary != Summary(NOTHING).to_text():
            raise RuntimeError(_CLEARED.format(grads.params[index].name))
        return answer

    def _assigned_to_adopt(self, reading: int) -> list[int]:
        """The parameters behind a loop to which it has assigned tensors, once those take up a chunk."""
        grads, last, self._last_read = self.grads, self._last_read, reading
        if reading == last:
            return []
        if not grads.slots.is_installed(last) and grads.params[last].tensor.grad is not None:
            self._note_assigned(last)
        if self._assigned_bytes <= grads.comms.chunk_bytes:
            return []
        indices, self._assigned, self._assigned_bytes = self._assigned, set(), 0
        unchanged = (index for index in sorted(indices) if not grads.params[index].change())  # by `model.to()`
        return list(filter(grads.slots.is_only_in_its_slot, unchanged))

    def _note_assigned(self, index: int) -> None:
        if self._counted_after != self._engine.reductions:  # One rank's reads may have put its count out of step.
            self._assigned, self._assigned_bytes, self._counted_after = set(), 0, self._engine.reductions
        if index not in self._assigned:
            self._assigned.add(index)
            self._assigned_bytes += local_tensor(self.grads.params[index].tensor).nbytes

    def _require_no_reduction(self, index: int) -> None:
        """Before a read with no flush."""
        is_sending = in_backward() and self._engine.has_met_this_pass and not self._engine.is_scanning
        if is_sending or index in self.grads.pending or not (self._engine.is_scanning or self._engine.is_quiet):
            if in_backward() or self._engine.is_scanning:
                raise RuntimeError(_IN_BACKWARD.format(self.grads.params[index].name))
            self._engine.flush(adopts=False, is_for_a_read=True)

    def _stashed_now(self, index: int) -> _Stashed | None:
        stashed = self._stashed.get(index)
        return stashed if stashed is not None and stashed.backward_id == backward_id() else None

    def _show(self, index: int, stashed: _Stashed) -> torch.Tensor:
        """All of a gradient that this rank has not sent, for a hook to read and change."""
        if stashed.is_shown:
            return stashed.gradient
        grads, param = self.grads, self.grads.params[index]
        own = stashed.gradient.detach().to_dense().to(param.shown_dtype, copy=True).contiguous()
        is_plain = param.placement != PARTIAL and not is_dtensor(own) and not self._engine.has_moved
        if has_pending := index in grads.pending and is_plain:
            as_real(own).add_(grads.pending[index].tensor)
        is_emptied = (edits.left_as_zeros(grads.log) | edits.touched(grads.log, edits.CLEAR)) >> index & 1
        if not (is_emptied or grads.shards.is_zero(index)) or (index in grads.pending and not has_pending):
            warn_once(_PARTLY_SEEN)
        self._stashed[index] = _Stashed(stashed.backward_id, own, is_shown=True, has_pending=has_pending)
        return own
