"""Following the steps of plain torch optimizers, which may hold parameters whose gradients zerorng averages."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zerorng._compat.compiler import outside_compiler
from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng._protocol.requests import Step
from zerorng.optim._model import Named
from zerorng.optim._replica import is_averaged, unheld
from zerorng.optim._runtime import Parts, dropped_models, runtimes

PLAIN = "a plain optimizer"  # The fact that marks such a step's request.
_DROPPED = (
    "A plain optimizer trains {!r}, but the zerorng optimizer that was given its model has been dropped, so gradients "
    "are no longer averaged. Call zerorng.shard(optimizer, model=model) on this one too. If replicas are meant to "
    "train apart from here on, close() the old optimizer first."
)
_seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
# Models that the program may believe to be in DDP: what to tell it, and the optimizers that have been looked at.
_unwrapped: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, weakref.WeakSet[torch.optim.Optimizer]]]
_unwrapped = weakref.WeakKeyDictionary()


@functools.cache  # once a process
def follow_plain_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def tell_if_trained_apart(model: torch.nn.Module, message: str) -> None:
    """Warn when a plain optimizer first steps this model on gradients that nothing has averaged."""
    _unwrapped.setdefault(model, (message, weakref.WeakSet()))


def averaging_for(optimizer: torch.optim.Optimizer) -> list[Parts]:
    """The sharded optimizers that average any of this one's gradients over several ranks, in one order on all."""
    tensors = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    shared = [parts for parts in _active() if parts.comms.data.size > 1 and parts.grads.loose.tensors]
    found = [parts for parts in shared if any(map(parts.replica.averages, filter(parts.grads.loose.holds, tensors)))]
    return sorted(found, key=lambda parts: (parts.comms.data.ranks, parts.grads.optimizer_id))


def _active() -> list[Parts]:
    return [runtime.parts(Status.BROKEN) for runtime in list(runtimes) if runtime.lifecycle.status is Status.ACTIVE]


def _tell_of_dropped_model(optimizer: torch.optim.Optimizer) -> None:
    stepped = {id(param) for group in optimizer.param_groups for param in group["params"] if param.requires_grad}
    for model in list(dropped_models):
        own = unheld({name: param for name, param in model.parameters().items() if id(param) in stepped})
        if name := next((name for name, param in own.items() if not is_averaged(param)), None):
            dropped_models.clear()
            warn(_DROPPED.format(name))
            return


def _tell_of_unwrapped_models(optimizer: torch.optim.Optimizer) -> None:
    for model, (message, seen) in list(_unwrapped.items()):
        if optimizer not in seen:
            seen.add(optimizer)
            stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
            own: Named = {name: p for name, p in model.named_parameters() if id(p) in stepped and p.requires_grad}
            if not all(map(is_averaged, unheld(own).values())):
                warn(message)


@outside_compiler
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """As in a sharded step, wait until every rank has finished its backward passes."""
    if hasattr(optimizer, "_zerorng"):
        return
    if dropped_models and optimizer not in _seen:
        _seen.add(optimizer)
        _tell_of_dropped_model(optimizer)
    if _unwrapped:
        _tell_of_unwrapped_models(optimizer)
    for parts in _active():
        parts.watch.plain_step(optimizer)
    for parts in averaging_for(optimizer):
        facts = {PLAIN: type(optimizer).__name__, "optimizer": parts.grads.optimizer_id}
        parts.engine.barrier(Step(facts), parts.comms.data)
        parts.replica.meet()
