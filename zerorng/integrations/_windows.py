"""A trainer's micro-batches, on the footing of `zerorng.microbatches`, so that no bit depends on the number of ranks.

A *window* is the micro-batches that one rank accumulates for one step.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerorng import _layout
from zerorng._compat.compiler import outside_compiler
from zerorng._compat.graphs import mark_hooked_nodes
from zerorng._engine.loops import is_in_loop
from zerorng._engine.trainer_passes import TrainerPasses
from zerorng.integrations import _conditions
from zerorng.integrations._conditions import Conditions
from zerorng.optim import _access
from zerorng.rng import _hooks as rng_hooks

_WINDOWS_TO_BE_SURE = 3  # Draws before fewer in a row may be an evaluation's, or an epoch's shuffle.


def run_order(size: int, per_exchange: int) -> list[int]:
    """The order in which a rank takes the `size` batches that it was dealt for a step, one in turn with the others.

    With R runs in a step on all ranks, run r has the step's batches r, r + R, r + 2R, ... So a run is the same on any
    number of ranks, and yet every batch stays on its rank.
    """
    runs = size // per_exchange if size % per_exchange == 0 else 1
    return [position for run in range(runs) for position in range(run, size, runs)]


@dataclass
class _Microbatch:
    """The latest micro-batch of this rank."""

    position: int
    size: int  # of its window, by which the trainer divides the loss
    factor: float
    is_last: bool
    passes_before: int
    finish_draws: Callable[[], None]
    is_open: bool = True
    stamp: Any = None  # The gradient's, after the trainer's backward pass.


class Windows:
    """One trainer's windows. It keys each micro-batch's draws, and scales and holds its backward pass."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.per_exchange: int = int(options.get("per_exchange", 1))
        self.has_same_bits: bool = options.get("same_bits", True)
        self._is_linear: bool = options.get("linear_backward", False)
        self.conditions = Conditions(is_wanted=self.has_same_bits)
        self._latest: _Microbatch | None = None
        self._held = 0  # passes in a row
        self._bare_pass_at: tuple[int, int] | None = None  # The seed and the clock at the last outside a micro-batch.
        self._may_hold = self._has_microbatches = self._has_own_no_sync = False
        self._has_drawn, self._windows_with_draws = False, 0

    @property
    def is_in_microbatch(self) -> bool:
        return self._latest is not None and self._latest.is_open

    @property
    def is_holding(self) -> bool:
        """Whether the last pass was not the last of its run."""
        return self._latest is not None and self._held > 0

    @property
    def may_hold(self) -> bool:
        """Whether DDP would keep the gradients of a pass on this rank."""
        return self._may_hold

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """What stands for DDP's. Up to `per_exchange` passes are then sent as one."""
        before, self._may_hold = self._may_hold, True
        try:
            yield
        finally:
            self._may_hold = before

    @outside_compiler
    def start_microbatch(
        self,
        position: int,
        size: int,
        *,
        is_last: bool,
        is_float16: bool,
        optimizers: Iterable[Any],
        models: Iterable[torch.nn.Module],
    ) -> None:
        """Until its backward pass has ended, or `finish_microbatch`, all draws depend on its index in the step."""
        self.finish_microbatch()
        self._has_microbatches = True
        earlier, self._latest, passes = self._latest, None, _passes_of(optimizers)
        if passes.may_have_joined:  # A rank that has joined would miss the ticks of the clock.
            self.conditions.tell(_conditions.JOINED)
        if not self.has_same_bits or passes.may_have_joined or is_in_loop() or not rng_hooks.is_seeded():
            return
        starts_window = earlier is None or position <= earlier.position
        if earlier is None:
            self._check_models(models)
        else:
            self._check_after(earlier, passes, starts_window=starts_window)
        if (factor := _factor(size, is_float16=is_float16 or passes.has_float16)) != 1:
            mark_hooked_nodes()
        if earlier is not None and not starts_window and passes.count == earlier.passes_before:
            passes.expect(1.0 if self._has_own_no_sync else factor)
        if is_last and (position + 1) % self.per_exchange:
            self.conditions.tell(_conditions.UNEVEN_RUNS, size=position + 1, per_exchange=self.per_exchange)
        if starts_window:
            rng_hooks.loop_started()
        (rank, ranks), (lap, place) = _layout.world(), divmod(position, self.per_exchange)
        finish_draws = rng_hooks.trainers_microbatch_started((lap * ranks + rank) * self.per_exchange + place)
        self._latest = _Microbatch(position, size, factor, is_last, passes.count, finish_draws)

    @outside_compiler
    def finish_microbatch(self) -> None:
        self.finish_draws()
        if self._latest is not None:
            self._latest.is_open = False

    @outside_compiler
    def finish_draws(self) -> None:
        """Have the generators go on as they were before the micro-batch."""
        if (batch := self._latest) is not None:
            finish, batch.finish_draws = batch.finish_draws, _do_nothing
            finish()

    def stop(self, optimizers: Iterable[Any]) -> None:
        """Forget the windows so far, at a point that every rank comes to."""
        self.finish_microbatch()
        self._latest, self._held = None, 0
        _passes_of(optimizers).stop_scaling()

    @contextlib.contextmanager
    def backward(self, loss: torch.Tensor, optimizers: Iterable[Any], *, may_scale: bool = True) -> Iterator[float]:
        """Enclose the trainer's backward pass of `loss`, which must start from the factor that this yields."""
        batch = self._latest if self.is_in_microbatch else None
        if is_in_loop() or (batch is None and self.per_exchange == 1):
            yield 1.0
            return
        passes, wanted = _passes_of(optimizers), 1.0
        if batch is None:
            is_held = self._may_hold and self._held + 1 < self.per_exchange
        else:
            is_held = not batch.is_last and (batch.position + 1) % self.per_exchange > 0
            wanted = batch.factor
            if wanted != 1 and not loss.is_cpu and np.float32(batch.size) * (1 / np.float32(batch.size)) != 1:
                self.conditions.tell(_conditions.RECIPROCAL, even_alone=True, size=batch.size)
            self._check_pass(passes, batch, is_rounded=wanted != 1 and not may_scale)
            self._has_own_no_sync |= passes.is_in_no_sync  # One rank may then read what it has not sent, as it is.
            may_scale &= not self._has_own_no_sync
        self._held = self._held + 1 if is_held else 0
        wanted, is_new_lap = wanted if may_scale else 1.0, batch is not None and batch.stamp is None
        with passes.backward(loss, wanted, is_held=is_held, is_new_lap=is_new_lap, is_linear=self._is_linear) as start:
            if start.doubt and batch is not None:
                self.conditions.tell(_conditions.NOT_LINEAR, even_alone=True, what=start.doubt, size=batch.size)
            yield start.seed
        if batch is not None:
            batch.stamp = passes.stamp()
            self.finish_draws()
        if start.factor != wanted and passes.loose_name() is None:
            self.conditions.tell(_conditions.UNCLEARED, even_alone=True)

    def check_bare_pass(self, *, accumulates: bool, has_steps: bool) -> None:
        """Tell if a script without micro-batches accumulates. If it `has_steps`, each has moved the clock."""
        last, self._bare_pass_at = self._bare_pass_at, rng_hooks.seed_and_clock()
        is_another = has_steps and last is not None and last == self._bare_pass_at
        if (accumulates or self._may_hold or is_another) and not self._has_microbatches and not is_in_loop():
            self.conditions.tell(_conditions.BY_HAND)

    def _check_models(self, models: Iterable[torch.nn.Module]) -> None:
        models = list(models)
        if (param := next((param for model in models for param in model.parameters()), None)) is not None:
            _conditions.log_arithmetic(param.device)
        for name, module in (pair for model in models for pair in model.named_modules()):
            if module.training and getattr(module, "track_running_stats", False):
                self.conditions.tell(_conditions.STATISTICS, name=name)

    def _check_after(self, earlier: _Microbatch, passes: TrainerPasses, *, starts_window: bool) -> None:
        """Tell of what the script has done since the micro-batch before this one began."""
        made = passes.count - earlier.passes_before
        if made > 1:
            self.conditions.tell(_conditions.PASSES)
        elif made and earlier.stamp is None and _factor(earlier.size, is_float16=False) != 1:
            self.conditions.tell(_conditions.OWN_BACKWARD, even_alone=True, size=earlier.size)
        elif not starts_window and earlier.stamp not in (None, passes.stamp()):
            self.conditions.tell(_conditions.MIDWAY, even_alone=True)
        self._has_drawn |= rng_hooks.has_drawn_between_microbatches()
        if starts_window:
            self._windows_with_draws, self._has_drawn = (self._windows_with_draws + 1) * self._has_drawn, False
        if self._windows_with_draws >= _WINDOWS_TO_BE_SURE:
            self.conditions.tell(_conditions.DRAWS)

    def _check_pass(self, passes: TrainerPasses, batch: _Microbatch, *, is_rounded: bool) -> None:
        if name := passes.loose_name():
            self.conditions.tell(_conditions.LOOSE, name=name)
        if passes.is_in_no_sync:
            self.conditions.tell(_conditions.NO_SYNC, even_alone=True)
        if is_rounded:
            self.conditions.tell(_conditions.OWN_BACKWARD, even_alone=True, size=batch.size)


def _factor(size: int, *, is_float16: bool) -> float:
    """The factor nearest to 1 that turns a division by `size` into one by a power of two, which changes no rounding.

    In float16 it may change what underflows or overflows, so there the factor undoes the whole division.
    """
    return float(size) if is_float16 else size / 2 ** round(math.log2(size))


def _passes_of(optimizers: Iterable[Any]) -> TrainerPasses:
    return TrainerPasses(_access.params(each)[0].tensor for each in optimizers if _access.is_sharded(each))


def _do_nothing() -> None:
    """What is left to do for a micro-batch whose draws have ended."""
