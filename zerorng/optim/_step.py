"""One step: agree, measure, update and gather."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from zerorng._compat.autograd import profiled
from zerorng._messages import warn
from zerorng._plan.masks import where
from zerorng._protocol import edits
from zerorng._protocol.decide import GradientConflict
from zerorng._protocol.requests import Step
from zerorng.optim import _drift, _heap, _stop
from zerorng.optim._late_weights import mend_late_weights
from zerorng.optim._param_groups import check_group
from zerorng.optim._runtime import Parts, Runtime
from zerorng.optim._scale import StepScale, norm_rider
from zerorng.optim._sharing import borrowed_gradients
from zerorng.optim._updaters.base import Operands
from zerorng.optim._updaters.foreign import ForeignUpdater
from zerorng.optim._validation import group_bits
from zerorng.rng import _hooks as rng_hooks

_NEWS = 1  # No signal has the number 0, so its bit says that a replica's `Watch` has news.


def step(runtime: Runtime) -> None:
    """Wait until every rank has finished its backward passes, and take the step."""
    parts, values = runtime.parts(), runtime.hyperparameters()
    problem = _problem(runtime, parts) or parts.grads.lost_gradient()
    facts = {"error": problem} if problem else {"optimizer": parts.grads.optimizer_id, "hyperparameters": values}
    signals = _stop.caught() | (_NEWS if parts.watch.has_news else 0)
    norm = norm_rider(parts.grads, values)
    try:
        granted = cast(Step, parts.engine.barrier(Step(facts, signals), parts.comms.data, norm))
    except GradientConflict as conflict:
        if f"{edits.MULTIPLY}(" in str(conflict) and (cause := parts.watch.explain_unequal_scaling()):
            raise GradientConflict(cause) from conflict
        raise
    take_agreed_step(runtime, values, signals=granted.signals, norm=norm.result)


def take_agreed_step(
    runtime: Runtime, hyperparameters: Any, *, has_joined: bool = False, signals: int = 0, norm: Any = None
) -> None:
    """All that comes after the agreement. A rank that has joined starts here."""
    parts, options = runtime.parts(), runtime.config.options
    parts.gather.finish()
    _check(runtime, parts)
    parts.grads.before_step()
    with borrowed_gradients(parts.grads, parts.engine):
        with profiled("zerorng.norm"):
            merged = None if parts.grads.ceded else norm  # That came before the borrowing.
            scale = parts.scales.make(parts.grads, hyperparameters, signals & ~_NEWS, merged)
        _stop.announce(scale.signals, parts.comms.topology)
        parts.replica.meet(has_joined=has_joined)  # Before the gather, which its copies would have to wait for.
        if not scale.is_known_to_skip():
            with profiled("zerorng.update_and_gather"):
                plan = partial(_plan_update, runtime, parts, scale)
                runtime.state.changes.make(parts.comms.data, Step.call, plan, parts.updater.reset)
                runtime.state.count_step(parts.grads.shards.present, scale, parts.comms.data)
    runtime.history.record(scale, parts.comms.traffic.take())
    rng_hooks.step_finished()
    if parts.comms.device.type == "cpu" and (heap := _heap.watch()) is not None:
        heap.step_finished()
    parts.watch.step(runtime.history.steps, bool(signals & _NEWS), has_shown_norms=parts.hooks.access.has_shown_norms)
    runtime.history.announce_skip(options.nonfinite, speaker=parts.comms.topology.is_first)


def _problem(runtime: Runtime, parts: Parts) -> str | None:
    """Anything that the program has changed since the last step and that can't be followed."""
    listed, params = [tensor for group in runtime.param_groups for tensor in group["params"]], parts.grads.params
    if list(map(id, listed)) != [id(param.tensor) for param in params]:
        return (
            "The parameter lists in param_groups were edited. Add parameters with add_param_group(), "
            "freeze them with requires_grad_(False), or build a new optimizer."
        )
    try:
        for number, group in enumerate(runtime.param_groups):
            check_group(group, f"group {number}", parts.torch_updater.defaults)
    except ValueError as error:
        return str(error)
    format, first = runtime.state.format, 0
    for number, group in enumerate(runtime.param_groups):
        if problem := format.group_problem(group, f"group {number}", parts.torch_updater.defaults):
            return problem
        if group["params"] and (bits := group_bits(group, format)) != params[first].group_bits:
            return f"state_bits={bits} in group {number} was set after the build. Load the state into a new optimizer."
        first += len(group["params"])
    if isinstance(updater := parts.updater, ForeignUpdater) and (problem := updater.problem(runtime.param_groups)):
        return problem
    return next(filter(None, [params[index].change() for index in parts.gather.moved()]), None)


def _check(runtime: Runtime, parts: Parts) -> None:
    if problem := parts.grads.shards.problem():
        raise RuntimeError(problem)
    if (every := runtime.config.options.check_every) and (runtime.history.steps + 1) % every == 0:
        _drift.require_no_drift(parts.grads.params, parts.comms)
    if runtime.history.steps == 0:
        mend_late_weights(parts)
    if parts.comms.data.size > 1 and rng_hooks.has_equal_masks():
        warn(
            "This step drew from the `init` stream, so all replicas had the same dropout masks. Call zerorng.init() "
            "before building the optimizer, and not again after."
        )


def _plan_update(runtime: Runtime, parts: Parts, scale: StepScale) -> Callable[[], None]:
    """Allocate all that the update needs, and return the call that makes it and gathers the parameters."""
    grads, gather = parts.grads, parts.gather
    present = where(grads.shards.present)
    gather.open(present)
    own = [param for param in map(grads.params.__getitem__, present) if param.holds_state]
    sums = gather.gradients(grads.shards)
    operands = Operands(
        own, runtime.param_groups, gather.table, sums, runtime.state, scale, sums is not grads.shards.table
    )
    chunks, update = grads.order.chunks_for(grads.shards.present), parts.updater.prepare(operands)

    def update_and_gather() -> None:
        parts.updater.commit()
        gather.run(chunks, update)

    return update_and_gather
