"""Where autograd hands zerorng a new gradient."""

import functools
import weakref
from collections.abc import Callable

import torch

from zerorng._compat.autograd import after_node
from zerorng._compat.compiler import never_compile
from zerorng._compat.tensors import assign_grad, post_accumulate_hooks
from zerorng._engine.access import GradAccess
from zerorng._engine.engine import Engine
from zerorng._engine.loops import before_gradient
from zerorng._engine.shortcut import Shortcut
from zerorng._grads.comms import Comms
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.params import PARTIAL, ParamTable
from zerorng._grads.placeholder import Placeholder, guard_sharing
from zerorng._protocol.decide import GradientConflict


class GradHooks:
    """One optimizer's hooks on its parameters. torch holds it only weakly."""

    _looks: list[Callable[[], "GradHooks | None"]] | None = None

    def __init__(self, engine: Engine, comms: Comms, lifecycle: Lifecycle) -> None:
        self._engine = engine
        self.access = GradAccess(engine, comms, lifecycle)
        self.grads = self.access.grads
        self._partial: set[int] = set()  # The tensor group must sum these gradients as they arrive.
        self._shortcut = Shortcut(engine.lock, functools.partial(_on_accumulated, weakref.ref(self)))

    def attach(self, new: ParamTable) -> None:
        """Take on parameters. Frozen ones get a hook too, for the day they are unfrozen."""
        guard_sharing()
        never_compile(Shortcut.on_accumulated)
        never_compile(_after_other_hooks)
        handles = []
        for param in new:
            tensor, trainable = param.tensor, param.tensor.requires_grad
            if (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference():
                hook = functools.partial(Shortcut.on_accumulated, self._shortcut, param.index)
                handles.append(tensor.requires_grad_().register_post_accumulate_grad_hook(hook))
                tensor.requires_grad_(trainable)
        self._partial |= {param.index for param in new if param.placement == PARTIAL}
        self.grads.extend(new, handles)

    def take_gradient(self, index: int, tensor: torch.Tensor) -> None:
        """Move a gradient that autograd has just accumulated out of `tensor.grad`."""
        with self._engine.lock:
            self._take_gradient(index, tensor)

    def _take_gradient(self, index: int, tensor: torch.Tensor) -> None:
        grads = self.grads
        gradient, installed = tensor.grad, grads.slots.installed[index]
        stashed = self.access.take_stashed(index)
        if gradient is None or (installed is not None and grads.slots.restore(index, gradient)):
            if stashed is not None and gradient is not None:
                self._hand_over(index, stashed, is_given_up=False)
            return
        if isinstance(gradient, Placeholder):
            gradient = gradient.values_to_keep()
        if stashed is not None:  # A hook of the program's has assigned what is to count in its place.
            assign_grad(tensor, installed)
            self._hand_over(index, gradient, is_given_up=False)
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
        self._engine.open_shortcut(self.grads, self._shortcut, self._partial)


def _on_accumulated(reference: weakref.ref[GradHooks], index: int, tensor: torch.Tensor) -> None:
    if (hooks := reference()) is None or index in hooks.grads.ceded:
        return
    if len(post_accumulate_hooks(tensor)) == 1:
        hooks.take_gradient(index, tensor)
    else:  # The program's hooks see and change this rank's own gradient first, as under DDP.
        after_node(functools.partial(_after_other_hooks, reference, index, tensor))


def _after_other_hooks(reference: weakref.ref[GradHooks], index: int, tensor: torch.Tensor) -> None:
    if (hooks := reference()) is not None:
        hooks.take_gradient(index, tensor)
