"""The learning-rate schedules that torch lacks, as ordinary schedulers for any optimizer.

Steps count from 0, and each group's `lr` is its peak. A warm-up of W steps runs at 1/(W+1), ..., W/(W+1) of the
peak, so that no step is wasted at rate 0 and step W is the first at the peak. Past `total_steps` the rate stays
at its floor. Every attribute is a plain number or string, so the state loads with `weights_only=True`.
"""

import math
import numbers
from collections.abc import Callable
from typing import Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# How much of the way from the floor to the peak is left, by the fraction of the decay that has passed.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "sqrt": lambda passed: 1 - math.sqrt(passed),
}


def _count(name: str, value: int, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} is not an integer. Pass a whole number, not a fraction or a float.")
    if value < least:
        raise ValueError(f"{name}={value} is too small. Pass at least {least}.")
    return int(value)


def _ratio(value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"min_ratio={value!r} is not a number. Pass the last rate as a fraction of the peak.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"min_ratio={value} is not between 0 and 1. Pass the last rate as a fraction of the peak.")
    return float(value)


class _Warmup(LRScheduler):
    """A linear warm-up, then `_after_warmup`. The rate depends on the step alone, so errors never build up."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, last_epoch: int) -> None:
        self.warmup_steps = _count("warmup_steps", warmup_steps)
        super().__init__(optimizer, _count("last_epoch", last_epoch, -1))

    def _after_warmup(self, step: int) -> float:
        return 1.0

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        factor = (step + 1) / (self.warmup_steps + 1) if step < self.warmup_steps else self._after_warmup(step)
        return [peak * factor for peak in self.base_lrs]


class _WarmupDecay(_Warmup):
    """A warm-up, the peak, and a decay over the last `decay_steps`: all that the warm-up leaves, if None."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        decay_steps: int | None,
        decay: str,
        min_ratio: float,
        last_epoch: int,
    ) -> None:
        self.total_steps = _count("total_steps", total_steps, 1)
        left = self.total_steps - _count("warmup_steps", warmup_steps)
        if left < 0:
            raise ValueError(
                f"warmup_steps={warmup_steps} exceeds total_steps={total_steps}, which includes the warm-up. "
                "Shorten the warm-up."
            )
        self.decay_steps = int(left) if decay_steps is None else _count("decay_steps", decay_steps)
        if self.decay_steps > left:
            raise ValueError(
                f"warmup_steps={warmup_steps} and decay_steps={decay_steps} don't fit in total_steps={total_steps}. "
                f"Decay for at most {left} steps."
            )
        if decay not in _DECAYS:
            raise ValueError(f"decay={decay!r} is unknown. Choose from {', '.join(map(repr, _DECAYS))}.")
        self.decay = str(decay)
        self.min_ratio = _ratio(min_ratio)
        super().__init__(optimizer, warmup_steps, last_epoch)

    def _after_warmup(self, step: int) -> float:
        if step >= self.total_steps:
            return self.min_ratio
        decayed_steps = step - (self.total_steps - self.decay_steps)
        if decayed_steps <= 0:
            return 1.0
        return self.min_ratio + (1 - self.min_ratio) * _DECAYS[self.decay](decayed_steps / self.decay_steps)


class WarmupConstantLR(_Warmup):
    """A schedule that rises linearly for `warmup_steps`, then stays at the peak."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, *, last_epoch: int = -1) -> None:
        super().__init__(optimizer, warmup_steps, last_epoch)


class WarmupCosineLR(_WarmupDecay):
    """A linear rise for `warmup_steps`, then half a cosine down to `min_ratio` of the peak at `total_steps`."""

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, *, min_ratio: float = 0.0, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, warmup_steps, total_steps, None, "cosine", min_ratio, last_epoch)


class WarmupLinearLR(_WarmupDecay):
    """A linear rise for `warmup_steps`, then a straight line down to `min_ratio` of the peak at `total_steps`."""

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, *, min_ratio: float = 0.0, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, warmup_steps, total_steps, None, "linear", min_ratio, last_epoch)


class WarmupStableDecayLR(_WarmupDecay):
    """A rise for `warmup_steps`, the peak, then a fall to `min_ratio` of it over the last `decay_steps`.

    `decay` is the shape of the fall: "linear", "cosine" or "sqrt" (one minus the square root).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        *,
        decay_steps: int,
        decay: Literal["linear", "cosine", "sqrt"] = "linear",
        min_ratio: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        decay_steps = _count("decay_steps", decay_steps)
        super().__init__(optimizer, warmup_steps, total_steps, decay_steps, decay, min_ratio, last_epoch)


class NoamLR(LRScheduler):
    """The Transformer's schedule: rise linearly for `warmup_steps`, then fall as the inverse square root of the step.

    The peak comes at the last step of the warm-up, and is each group's `lr`. With `model_size`, `lr` is instead the
    multiplier (usually 1) of the original formula, `min(n**-0.5, n * warmup_steps**-1.5) / sqrt(model_size)`,
    where n counts steps from 1.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, *, model_size: int | None = None, last_epoch: int = -1
    ) -> None:
        self.warmup_steps = _count("warmup_steps", warmup_steps, 1)
        self.model_size = None if model_size is None else _count("model_size", model_size, 1)
        super().__init__(optimizer, _count("last_epoch", last_epoch, -1))

    def get_lr(self) -> list[float | Tensor]:
        warmups = (max(self.last_epoch, 0) + 1) / self.warmup_steps
        factor = min(warmups, warmups**-0.5)
        if self.model_size is not None:
            factor /= math.sqrt(self.model_size * self.warmup_steps)
        return [base * factor for base in self.base_lrs]
