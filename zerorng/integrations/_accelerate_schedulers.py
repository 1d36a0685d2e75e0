"""Accelerate's schedulers, which take one step for each rank at every step of their optimizer."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

from zerorng import _layout
from zerorng.integrations import _conditions
from zerorng.integrations._conditions import Conditions

_LENGTHS = ("step_size", "T_max", "T_0", "total_steps", "total_iters", "total_size", "milestones", "_milestones")


class _Scheduler(AcceleratedScheduler):
    """A prepared scheduler that can keep the `stride` of the run whose state it has loaded."""

    stride: int  # its steps at each of the optimizer's
    conditions: Conditions | None  # None if its lengths seem to have been multiplied by the number of ranks

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not self.gradient_state.sync_gradients:
            super().step(*args, **kwargs)
            return
        before = self.conditions and self._rates()
        if self.stride == _layout.world()[1]:
            super().step(*args, **kwargs)
        elif not any(optimizer.step_was_skipped for optimizer in self.optimizers):
            for _ in range(self.stride):
                if getattr(self.scheduler, "_step_count", 0) <= getattr(self.scheduler, "total_steps", math.inf):
                    self.scheduler.step(*args, **kwargs)
        if self.conditions is not None and before != self._rates():
            self.conditions.tell(_conditions.SCHEDULER)
            self.conditions = None

    def _rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for optimizer in self.optimizers for group in optimizer.param_groups]


def adopt_scheduler(prepared: Any, conditions: Conditions) -> None:
    """Change a scheduler that Accelerate has just prepared, if it steps once for each rank."""
    if type(prepared) is AcceleratedScheduler and prepared.step_with_optimizer and not prepared.split_batches:
        ranks, lengths = _layout.world()[1], list(_lengths(prepared.scheduler))
        is_scaled = ranks == 1 or (any(lengths) and all(length % ranks == 0 for length in lengths))
        prepared.__class__ = _Scheduler
        prepared.stride, prepared.conditions = ranks, None if is_scaled else conditions


def strides(schedulers: list[Any]) -> list[int | None]:
    return [each.stride if isinstance(each, _Scheduler) else None for each in schedulers]


def follow_strides(schedulers: list[Any], saved: list[int | None]) -> None:
    """Have schedulers that have loaded their states go on as they would have in the run that saved them.

    Most keep their lengths in their state, and so need that run's stride. A `LambdaLR` has this script's lengths.
    """
    for prepared, stride in zip(schedulers, saved, strict=False):
        if isinstance(prepared, _Scheduler) and stride is not None:
            ranks, inner = _layout.world()[1], prepared.scheduler
            if isinstance(inner, LambdaLR) and _has_its_rates_at(inner, step := inner.last_epoch * ranks // stride):
                inner.last_epoch, prepared.stride = step, ranks
            else:
                prepared.stride = stride


def _has_its_rates_at(scheduler: LambdaLR, step: int) -> bool:
    rows = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=True)
    return all(math.isclose(base * schedule(step), rate) for base, schedule, rate in rows)


def _lengths(scheduler: Any) -> Iterator[int]:
    """The numbers of steps that a scheduler is seen to have been given."""
    values = [getattr(scheduler, name, None) for name in _LENGTHS]
    for schedule in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(schedule, functools.partial):
            values += [value for name, value in schedule.keywords.items() if name.endswith("steps")]
        elif code := getattr(schedule, "__code__", None):
            named = [schedule.__globals__.get(name) for name in code.co_names]
            with contextlib.suppress(ValueError):  # A variable that the script has yet to assign.
                named += [cell.cell_contents for cell in schedule.__closure__ or ()]
            values += [getattr(each, "num_processes", each) for each in named if not isinstance(each, list | dict)]
    for value in values:
        found = value if isinstance(value, list | dict) else [value]
        yield from (int(each) for each in found if type(each) is int or (type(each) is float and each > 1))
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _lengths(inner)
