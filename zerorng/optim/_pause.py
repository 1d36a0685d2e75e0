"""Handing a model back to plain torch between two stretches of training, with the optimizer's state kept in place."""

import dataclasses

from zerorng._engine.hooks import GradHooks
from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng._protocol.requests import Barrier, Step
from zerorng.comm._bounded import Collectives
from zerorng.comm._control.differences import all_or_none
from zerorng.optim._late_weights import mend_late_weights
from zerorng.optim._replica import Replica
from zerorng.optim._runtime import Parts, Runtime
from zerorng.optim._sharing import settled_keepers, share_as_before
from zerorng.optim._takeover import TAKEN_OVER, average_first_gradients, take_over

_RESUME = "using the optimizer again after train() or fit()"
_PAUSED = "The train() or fit() of this optimizer has ended. Call zerorng.shard(optimizer) on every rank first."
_LATE = (
    "After train() or fit() the model is plain torch, so these gradients were each rank's own, and are averaged only "
    "now. Any clipping, or a microbatches() loop, has missed that. Call zerorng.shard(optimizer) on every rank before "
    "the backward pass."
)


def pause(runtime: Runtime, *, frees_gradient: bool) -> None:
    """Take the hooks off the parameters until `resume`, or for good if the optimizer is broken. It waits for no rank.

    It may free the gradient's memory only if every rank has made its last use of the gradient.
    """
    if runtime.lifecycle.status is not Status.ACTIVE:
        runtime.detach(_PAUSED)
        return
    parts = runtime.parts()
    runtime.pause(_PAUSED)
    if frees_gradient:
        parts.gather.free()
        parts.grads.shards.free()


def resume(runtime: Runtime, *, is_new_run: bool = False) -> Runtime:
    """Have a paused optimizer take its parameters again. Collective, if it is paused.

    A new run starts from the first replica's weights, and no gradient. Otherwise it writes only to weights that differ
    between replicas, so it may come between a forward and a backward pass.
    """
    if not runtime.is_paused:
        return runtime
    old, params = runtime.parts(Status.DETACHED), runtime.state.params
    engine, comms, tensors = old.engine, old.comms, [param.tensor for param in params]
    with all_or_none(lambda facts: engine.barrier(Barrier(_RESUME, facts), comms.data)):
        if problem := next(filter(None, (param.change() for param in params)), None):
            raise RuntimeError(problem)
    runtime.state.move_back(comms.device)
    hooks = GradHooks(engine, comms, runtime.lifecycle)
    take_over(tensors, hooks.grads, engine)
    parts = attach(runtime, hooks)
    if is_new_run:
        Collectives(comms.data, comms.chunk_bytes).broadcast(tensors, 0)
        for tensor in tensors:
            tensor.grad = None
    parts.replica.add(old.replica.model, copies=is_new_run)
    if not is_new_run:
        mend_late_weights(parts)
    if any(tensor.grad is not None for tensor in tensors):
        warn(_LATE)
    average_first_gradients(params, parts.grads, engine, _RESUME)
    return runtime


def is_superseded(runtime: Runtime) -> bool:
    """Whether it was detached because newer optimizers have all its parameters."""
    return runtime.lifecycle.status is Status.DETACHED and runtime.lifecycle.reason == TAKEN_OVER


def take_turns(runtime: Runtime, *, has_closure: bool) -> Runtime:
    """Let a superseded optimizer step after all, with the gradients that newer ones keep. Collective, if it is one.

    It stays detached if those have gone, or if it has trained before and there is now nothing to step on.
    """
    if not is_superseded(runtime):
        return runtime
    old, params = runtime.parts(Status.DETACHED), list(runtime.state.params)
    old.engine.barrier(Barrier(Step.call), old.comms.data)
    keepers = settled_keepers(params, old.engine)
    found = [each for each in keepers if each is not None and each.grads.comms.data.ranks == old.comms.data.ranks]
    has_work = has_closure or any(each.grads.shards.present[each.param.index] for each in found)
    if len(found) == len(params) and (has_work or not runtime.history.steps):
        parts = attach(runtime, GradHooks(old.engine, old.comms, runtime.lifecycle))
        parts.replica.add(old.replica.model, copies=False)
    return runtime


def attach(runtime: Runtime, hooks: GradHooks) -> Parts:
    """Give a paused optimizer new hooks, and a new `Replica` that has no model yet. It waits for no other rank."""
    old = runtime.parts(Status.DETACHED)
    engine, comms, params = old.engine, old.comms, runtime.state.params
    parts = dataclasses.replace(old, hooks=hooks, grads=hooks.grads, replica=Replica(engine, hooks.grads))
    runtime.resume(parts)
    hooks.attach(params)
    share_as_before(parts.grads, old.grads, engine)
    engine.register(parts.grads)
    parts.server.serve(parts.grads.optimizer_id, runtime.state.answerers(), comms.data.timeout_s)
    parts.server.release(old.grads.optimizer_id)
    return parts
