"""Following the steps of plain torch optimizers, which may hold parameters whose gradients zerorng averages."""

import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from zerorng._compat.compiler import outside_compiler
from zerorng._grads.lifecycle import Status
from zerorng._protocol.requests import Step
from zerorng.optim._runtime import Parts, runtimes

PLAIN = "a plain optimizer"  # The fact that marks such a step's request.


@functools.cache  # once a process
def follow_plain_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)


def averaging_for(optimizer: torch.optim.Optimizer) -> list[Parts]:
    """The sharded optimizers that average any of this one's gradients over several ranks, in one order on all."""
    tensors = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    shared = [parts for parts in _active() if parts.comms.data.size > 1 and parts.grads.loose.tensors]
    found = [parts for parts in shared if any(map(parts.replica.averages, filter(parts.grads.loose.holds, tensors)))]
    return sorted(found, key=lambda parts: (parts.comms.data.ranks, parts.grads.optimizer_id))


def _active() -> list[Parts]:
    return [runtime.parts(Status.BROKEN) for runtime in list(runtimes) if runtime.lifecycle.status is Status.ACTIVE]


@outside_compiler
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """As in a sharded step, wait until every rank has finished its backward passes."""
    if hasattr(optimizer, "_runtime"):
        return
    for parts in _active():
        parts.watch.plain_step(optimizer)
    for parts in averaging_for(optimizer):
        facts = {PLAIN: type(optimizer).__name__, "optimizer": parts.grads.optimizer_id}
        parts.engine.barrier(Step(facts), parts.comms.data)
        parts.replica.share_buffers()
