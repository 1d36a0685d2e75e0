"""A step of a class that needs the closure itself, to see the loss or to evaluate it at other weights."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._grads.queries import gather_values
from zerorng._plan.masks import where
from zerorng._protocol.requests import Barrier
from zerorng.optim._runtime import Runtime
from zerorng.optim._scale import HostScale
from zerorng.optim._sharing import borrowed_gradients
from zerorng.optim._updaters.foreign import ForeignUpdater

_CALL = "the closure of optimizer.step()"


class _NotFinite(Exception):
    """What stops the class's step at a gradient with an inf or a NaN."""


def wants_closure(runtime: Runtime) -> bool:
    return isinstance(updater := runtime.parts().updater, ForeignUpdater) and updater.uses_closure


class ClosureStep:
    """The class's whole update, under partition="none". The usual step must follow, and only gathers and counts.

    The class has its loans only between calls of the closure. After each it sees the whole averaged gradient, clipped,
    and the mean of the replicas' losses, so all replicas take the same branches.
    """

    def __init__(self, runtime: Runtime, closure: Callable[[], Any]) -> None:
        self._runtime, self._closure, self._parts = runtime, closure, runtime.parts()
        self._updater: Any = self._parts.updater
        self._loans = contextlib.ExitStack()
        self._losses: list[Any] = []

    def run(self) -> Any:
        """Returns this rank's first loss. Collective."""
        weights = [local_tensor(param.tensor).detach() for param in self._parts.grads.params]
        masters = [each for each in self._runtime.state.masters.tensors if each is not None]
        before = [(each, each.clone()) for each in weights + masters]
        try:
            with self._loans:
                self._lend(must_be_finite=False)  # What is left from the last step may be cleared yet.
                self._updater.step_with(self._evaluate)
        except _NotFinite:  # The usual step finds the same gradient, and skips.
            for tensor, values in before:
                tensor.copy_(values)
        return self._losses[0] if self._losses else None

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._loans.close()
        with torch.enable_grad():
            self._losses.append(loss := self._closure(*args, **kwargs))
        self._lend(must_be_finite=True)
        is_number = isinstance(loss, int | float) or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
        data = self._parts.comms.data
        if data.size == 1:
            return loss
        own = float(loss.detach() if isinstance(loss, torch.Tensor) else loss) if is_number else None
        if (mean := data.reduce(own, _mean, _CALL)) is None:
            return loss
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean

    def _lend(self, *, must_be_finite: bool) -> None:
        wholes, is_finite = whole_gradients(self._runtime, _CALL)
        if must_be_finite and not is_finite:
            raise _NotFinite
        self._loans.enter_context(self._updater.lent_whole(self._runtime.param_groups, self._runtime.state, wholes))


def whole_gradients(runtime: Runtime, call: str) -> tuple[dict[torch.Tensor, torch.Tensor], bool]:
    """Copies of the averaged gradients, clipped, and whether they are finite. Collective."""
    parts = runtime.parts()
    grads, comms = parts.grads, parts.comms
    parts.engine.barrier(Barrier(call), comms.data)
    if problem := grads.shards.problem():
        raise RuntimeError(problem)
    with borrowed_gradients(grads, parts.engine):
        verdict = HostScale(grads, runtime.hyperparameters(), runtime.config.options.max_grad_norm).resolve()
        present = [grads.params[index] for index in where(grads.shards.present)]
        wholes = {each.tensor: gather_values(grads.shards, comms, each).mul_(verdict.clip) for each in present}
    return wholes, verdict.culprit is None


def _mean(losses: list[float | None]) -> float | None:
    known = [loss for loss in losses if loss is not None]
    return sum(known) / len(known) if known else None
