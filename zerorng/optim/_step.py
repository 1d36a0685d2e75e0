"""One step: agree, measure, clip, update and gather."""

from __future__ import annotations

import math
import weakref
from typing import Any

from zerorng._compat.autograd import profiled
from zerorng._errors import NonFiniteGradientError
from zerorng._messages import warn
from zerorng._sharding.agreement import STEP
from zerorng._sharding.masks import where
from zerorng._sharding.traffic import Traffic
from zerorng.optim import _drift, _heap, _hyperparameters
from zerorng.optim._core import Core
from zerorng.optim._norm import norm_of_sum
from zerorng.optim._options import check_group
from zerorng.optim._report import StepReport
from zerorng.rng import _hooks as rng_hooks
from zerorng.rng import current_stream

MOST_SKIPS_IN_A_ROW = 20


def step(core: Core) -> None:
    core.require_training()
    values = core.store.follower.hyperparameters()
    problem = _problem(core)
    args = {"error": problem} if problem else {"optimizer": core.store.key, "hyperparameters": values}
    core.exchange.meet(STEP, args, core.store.peers.timeout_s)
    core.require_training()
    _advance(core)


class Follower:
    """Steps on a rank that has joined. Its scheduler has stopped, so it takes the others' hyperparameters."""

    def __init__(self, core: Core) -> None:
        self._core = weakref.proxy(core)

    def hyperparameters(self) -> Any:
        return _hyperparameters.describe(self._core.groups, self._core.inner.defaults)

    def adopt(self, hyperparameters: Any) -> None:
        _hyperparameters.adopt(self._core.groups, hyperparameters)

    def step(self, hyperparameters: Any) -> None:
        self.adopt(hyperparameters)
        _advance(self._core)


def _advance(core: Core) -> None:
    store, options = core.store, core.options
    if problem := store.gradients.problem():
        raise RuntimeError(problem)
    if options.check_every and (core.steps + 1) % options.check_every == 0:
        _drift.require_no_drift(core.members, store.peers)
    if store.peers.data.size > 1 and rng_hooks.is_seeded() and current_stream() == "init":
        warn(
            "This step drew from the `init` stream, so all replicas had the same dropout masks. Call zerorng.init() "
            "before building the optimizer, and not again after."
        )
    divisor = store.gradients.common_divisor()
    with profiled("zerorng.norm"):
        norm = norm_of_sum(store, core.topology) / divisor
    clip, culprit = 1.0, None
    if math.isfinite(norm):
        clip = min(1.0, (options.max_grad_norm or math.inf) / (norm + 1e-6))
        with profiled("zerorng.update_and_gather"), core.changing_state(STEP):
            _update_and_gather(core, divisor, clip)
    else:
        store.reads.serve("norms", 2.0)
        culprit = store.reads.first_nonfinite() or "the norm"
    _conclude(core, norm, clip, culprit)


def _problem(core: Core) -> str | None:
    """Anything that the program has changed since the last step and that can't be followed."""
    params = [param for group in core.groups for param in group["params"]]
    if list(map(id, params)) != [id(member.param) for member in core.members]:
        return (
            "The parameter lists in param_groups were edited. Add parameters with add_param_group(), "
            "freeze them with requires_grad_(False), or build a new optimizer."
        )
    try:
        for number, group in enumerate(core.groups):
            check_group(group, f"group {number}", core.inner.defaults)
    except ValueError as error:
        return str(error)
    return next(filter(None, [core.members[index].change() for index in core.weights.moved()]), None)


def _update_and_gather(core: Core, divisor: float, clip: float) -> None:
    store, weights, state = core.store, core.weights, core.slices.state
    present = where(store.gradients.present)
    with weights.writable(present):
        update, rest = None, [index for index in present if core.members[index].holds_state]
        if core.fused is not None:
            update, rest = core.fused.prepare(rest, core.groups, state, divisor, clip)
        if rest:
            core.inner.step(rest, core.groups, state, weights, store.gradients, divisor, clip)
        chunks = [chunk for chunk in store.schedule.chunks_for(store.gradients.present) if chunk.numel]
        store.peers.transport.all_gather(chunks, weights.params, update)
    store.traffic.gathered(chunks)


def _conclude(core: Core, norm: float, clip: float, culprit: str | None) -> None:
    """Record the step, move the clock on, and apply the policy for inf and NaN."""
    sent, core.store.traffic = core.store.traffic, Traffic(core.store.traffic.position)
    counts = (sent.gradient_bytes, sent.parameter_bytes, sent.chunks, sent.largest_chunk_bytes)
    core.last_step = StepReport(norm, clip < 1, culprit is not None, culprit, *counts)
    core.steps += 1
    core.skips_in_a_row = 0 if culprit is None else core.skips_in_a_row + 1
    rng_hooks.step_finished()
    if core.store.peers.device.type == "cpu" and (heap := _heap.watch()) is not None:
        heap.step_finished()
    if culprit is None:
        return
    found = (
        f"Step {core.steps} has a non-finite gradient: the norm is {norm}, and the first inf or NaN is in {culprit}."
    )
    advice = "Lower the learning rate, check the data, or use GradScaler with float16."
    if core.options.nonfinite == "raise":
        raise NonFiniteGradientError(f"{found} Nothing was changed. {advice}")
    if core.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
        raise NonFiniteGradientError(f"{found} That makes {core.skips_in_a_row} skipped steps in a row. {advice}")
    warn(f"{found} All ranks skipped the step.", speaker=core.topology.is_first)
