"""Where torch calls zerorng: autograd with a new gradient, and a placeholder with an operation on `p.grad`."""

import functools
import weakref
from collections.abc import Callable

import torch

from zerorng._compat.autograd import backward_id
from zerorng._compat.callers import is_clipping
from zerorng._compat.compiler import never_compile
from zerorng._compat.tensors import assign_grad
from zerorng._engine.engine import Engine
from zerorng._engine.lone_reads import UnsentNorms
from zerorng._engine.loops import before_gradient
from zerorng._grads.comms import Comms
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.params import PARTIAL, ParamTable
from zerorng._grads.placeholder import Placeholder
from zerorng._grads.queries import DeviceNorms, Norms
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._protocol import edits
from zerorng._protocol.decide import GradientConflict
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import Read
from zerorng.comm._device_values import Download


class GradHooks:
    """One optimizer's entry points, and the owner of its placeholders. torch holds it only weakly.

    Stock tools ask for one norm after another, so the first question fetches all of them. Each is given out once,
    and not after an edit or another read: a peer may have made another backward pass since.
    """

    _looks: list[Callable[[], "GradHooks | None"]] | None = None

    def __init__(self, engine: Engine, comms: Comms, lifecycle: Lifecycle) -> None:
        self._engine = engine
        self.grads = ShardedGrads(engine.new_id(), comms, lifecycle, weakref.ref(self))
        self._partial: set[int] = set()  # The tensor group must sum these gradients as they arrive.
        self._stashed: dict[int, tuple[int, torch.Tensor]] = {}  # With its pass, which may have raised since.
        self._last_edited = 0
        self._norms: Norms | DeviceNorms | UnsentNorms  # The last answer. Its key has all that must not change.
        self._norms_key: tuple[Read, int, int] | None = None
        self._stale_norms = 0  # A mask.
        self.has_shown_norms = False  # to the program, and not just to stock clipping

    def attach(self, new: ParamTable) -> None:
        """Take on parameters. Frozen ones get a hook too, for the day they are unfrozen."""
        never_compile(_on_accumulated)
        handles = []
        for param in new:
            tensor, trainable = param.tensor, param.tensor.requires_grad
            if (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference():
                hook = functools.partial(_on_accumulated, weakref.ref(self), param.index)
                handles.append(tensor.requires_grad_().register_post_accumulate_grad_hook(hook))
                tensor.requires_grad_(trainable)
        self._partial |= {param.index for param in new if param.placement == PARTIAL}
        self.grads.extend(new, handles)

    def take_gradient(self, index: int, tensor: torch.Tensor) -> None:
        """Move a gradient that autograd has just accumulated out of `tensor.grad`."""
        grads = self.grads
        gradient, installed = tensor.grad, grads.slots.installed[index]
        is_usual = installed is None and grads.is_syncing and index not in self._partial
        if is_usual and type(gradient) is torch.Tensor and self._engine.take_at_once(grads, index, gradient):
            return
        if gradient is None or isinstance(gradient, Placeholder):
            if gradient is not None and gradient is not installed:
                assign_grad(tensor, installed)
            if (stashed := self._stashed.pop(index, None)) is not None and stashed[0] == backward_id():
                self._hand_over(index, stashed[1], is_given_up=False)
            return
        try:
            tensor.grad = None
            self._hand_over(index, gradient, is_given_up=True)
        except BaseException as error:
            # Autograd may have added it to a tensor that the program had assigned, which must not be lost.
            if tensor.grad is None and grads.comms.data.size == 1 and not isinstance(error, GradientConflict):
                tensor.grad = gradient
            raise

    def call_before_first_gradient(self, look: Callable[[], "GradHooks | None"]) -> None:
        """`look` may return other hooks, which have taken the place of these and get that gradient."""
        self._looks = [look]

    def _hand_over(self, index: int, gradient: torch.Tensor, *, is_given_up: bool) -> None:
        if self._looks and (successor := self._looks.pop()()) and successor is not self:
            return successor._hand_over(index, gradient, is_given_up=is_given_up)  # noqa: SLF001
        self.grads.params[index].require_unchanged(gradient)
        before_gradient(self._engine)
        self._engine.gradient_arrived(self.grads, index, gradient, is_given_up)

    def require_installed(self, index: int, placeholder: Placeholder) -> None:
        param = self.grads.params[index]
        if self.grads.slots.installed[index] is not placeholder or param.tensor.grad is None:
            raise RuntimeError(
                f"This gradient of {param.name} has been cleared. To keep a gradient past zero_grad(), "
                "take a copy with optimizer.full_grad(p)."
            )

    def stash(self, index: int, gradient: torch.Tensor) -> None:
        self._stashed[index] = backward_id(), gradient

    def assign(self, index: int, gradient: torch.Tensor) -> None:
        self.grads.params[index].tensor.grad = gradient

    def edit(self, index: int, op: str, value: float | None) -> None:
        grads, coordinator = self.grads, self._engine.coordinator
        edit = Edit(op, "" if value is None else repr(value), 1 << index)
        # Scanning every slot for each edit would take quadratic time, so a run of like edits looks at its last.
        is_in_a_run = edits.can_merge(grads.log, edit) and grads.slots.is_installed(self._last_edited)
        self._last_edited = index
        if grads.pending or not is_in_a_run:
            self._engine.flush(adopts=False)
        self._stale_norms |= edit.mask
        coordinator.report(grads.log_edit(edit, coordinator.progress))

    def norm(self, index: int, order: float) -> float | torch.Tensor:
        grads, request = self.grads, Read(self.grads.optimizer_id, norm_order=order, to_edit=is_clipping())
        self.has_shown_norms |= not request.to_edit
        is_live = self._norms_key is not None and isinstance(self._norms, UnsentNorms)
        is_stale = (grads.pending and not is_live) or self._stale_norms >> index & 1
        if is_stale or self._norms_key != (request, grads.shards.version, self._engine.norm_reads):
            self._norms_key, self._stale_norms = None, 0  # In case the read raises.
            self._norms = self._engine.read(grads, request, adopts=False)
            self._norms_key = request, grads.shards.version, self._engine.norm_reads
        self._stale_norms |= 1 << index
        return self._norms.of(grads.params[index])

    def read_number(self, value: torch.Tensor) -> float:
        comms = self.grads.comms
        return float(Download(value.detach(), [comms.data, comms.tensor], "a factor for the gradient").result())

    def all_finite(self) -> bool:
        norms = self._engine.read(self.grads, Read(self.grads.optimizer_id, to_edit=True), adopts=False)
        return norms.first_nonfinite() is None


def _on_accumulated(reference: weakref.ref[GradHooks], index: int, tensor: torch.Tensor) -> None:
    if (hooks := reference()) is not None:
        hooks.take_gradient(index, tensor)
