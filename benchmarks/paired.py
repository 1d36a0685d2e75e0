"""Comparing contenders round by round, so that a slow spell of the machine cancels out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.race import Result

_RESAMPLES = 2000
Rounds = NDArray[np.float64]  # Milliseconds a step, with rounds along the last axis.


@dataclass(frozen=True)
class Estimate:
    """A value, and the interval that holds 95% of its values when the rounds are drawn again with replacement."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def ratio(result: Result, other: Result) -> Estimate:
    """The median of one's step over the other's."""
    return _estimate(lambda ours, theirs: np.median(ours / theirs, axis=-1), [result, other])


def overhead_ms(result: Result, alone: Result) -> Estimate:
    """The median of one's step less that of forward and backward alone."""
    return _estimate(_overhead, [result, alone])


def overhead_share(result: Result, peers: Sequence[Result], alone: Result) -> Estimate:
    """One's overhead over the least of the peers'. It is infinite if a peer shows none."""

    def share(ours: Rounds, base: Rounds, *others: Rounds) -> Rounds:
        least = np.min([_overhead(other, base) for other in others], axis=0)
        return np.divide(_overhead(ours, base), least, out=np.full_like(least, np.inf), where=least > 0)

    return _estimate(share, [result, alone, *peers])


def _overhead(step: Rounds, alone: Rounds) -> Rounds:
    return np.median(step - alone, axis=-1)


def _estimate(statistic: Callable[..., Rounds], results: Sequence[Result]) -> Estimate:
    times = np.array([result.round_ms for result in results])
    rounds = times.shape[1]
    resampled = statistic(*times[:, np.random.default_rng(0).integers(rounds, size=(_RESAMPLES, rounds))])
    low, high = np.quantile(resampled, [0.025, 0.975], method="nearest")
    return Estimate(float(statistic(*times[:, None])[0]), float(low), float(high))
