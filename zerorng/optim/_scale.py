"""The number by which a step scales the summed gradient, and the norm that it comes from."""

import math
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from zerorng import _ops
from zerorng._grads.powers import merge_powers
from zerorng._grads.queries import Norms
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._ops.verdict import CLIP_EPSILON
from zerorng._protocol.coordinator import Rider
from zerorng.comm._device_values import Download
from zerorng.optim import _tensor_parallel
from zerorng.optim._tensor_parallel import NORM, Share


class Verdict(NamedTuple):
    """What a step found in its gradient. It is equal on all ranks."""

    norm: float  # of the mean gradient, before clipping
    divisor: float  # What makes the summed gradient a mean.
    clip: float  # The factor that clipping applied; 1 for none.
    culprit: str | None  # If the step was skipped: the first parameter with inf or NaN in its gradient.


def verdict_on(total: _ops.Total, divisor: float, max_norm: float | None, culprit: Callable[[], str | None]) -> Verdict:
    """The verdict on a summed gradient with this sum of squares. `culprit` is asked only if the step is skipped."""
    norm = _ops.sqrt_total(total) / divisor
    if math.isfinite(norm):
        return Verdict(norm, divisor, min(1.0, (max_norm or math.inf) / (norm + CLIP_EPSILON)), None)
    return Verdict(norm, divisor, 1.0, culprit() or "the norm")


class StepScale(Protocol):
    """The divisor and the clip factor of one step. The update takes them from here, wherever they are kept."""

    signals: int  # The mask of those that any rank with a part of the model has caught.

    def kernel_args(self) -> _ops.Scale | _ops.ScaleOnDevice:
        """What the kernels read."""

    def is_known_to_skip(self) -> bool:
        """Whether all replicas' hosts know already that there is no update to make. It never waits."""

    def is_ready(self) -> bool:
        """Whether `resolve` would not wait."""

    def if_skipped(self, take_back: Callable[[], None]) -> None:
        """For an updater that has counted the step unheard: call `take_back` once it turns out to be skipped."""

    def resolve_earlier(self) -> None:
        """Hear the outcomes of the steps before this one, so that their counts are right. It may wait."""

    def resolve(self) -> Verdict:
        """The outcome, on the host, after those of all earlier steps. It may wait, but is not collective."""


class HostScale:
    """A step's scale as Python numbers. Making one is collective, and waits for the device.

    The norm counts each element once, and is exact up to its last square root, so any layout gives the same bits.
    Replicated gradients that differ within a tensor group are reconciled on the way. The replicas' mask of `signals`
    rides along, to save a round trip. `merged` is the result of `norm_rider`, which saves another.
    """

    def __init__(
        self, grads: ShardedGrads, hyperparameters: Any, max_norm: float | None, signals: int = 0, merged: Any = None
    ) -> None:
        divisor = grads.shards.common_divisor()
        shares, self.signals = _measure(grads, hyperparameters, signals, merged)
        total = reduce(_ops.add_totals, [part for share in shares for part in (share.replicated, share.split)])
        if grads.comms.model is not None and not isinstance(total, float):  # A float is inf or NaN.
            if _tensor_parallel.reconcile(grads, shares):
                shares, _ = _measure(grads, hyperparameters, signals)
            once = [share.replicated for share in shares[:: len(grads.comms.topology.tensor)]]
            total = reduce(_ops.add_totals, once + [share.split for share in shares])
        self._verdict = verdict_on(
            total, divisor, max_norm, lambda: Norms(grads.shards, grads.comms, 2.0).first_nonfinite()
        )

    def kernel_args(self) -> _ops.Scale:
        return _ops.Scale(self._verdict.divisor, self._verdict.clip)

    def is_known_to_skip(self) -> bool:
        return self._verdict.culprit is not None

    def is_ready(self) -> bool:
        return True

    def if_skipped(self, take_back: Callable[[], None]) -> None:
        """No updater sees a step that the host has skipped."""

    def resolve_earlier(self) -> None:
        """Each was heard in its own step."""

    def resolve(self) -> Verdict:
        return self._verdict


def norm_rider(grads: ShardedGrads, hyperparameters: Any) -> Rider:
    """The replicas' part of a `HostScale`, to go with the request to step. A device would have to be waited for."""

    def make() -> list[Any] | None:
        is_wanted = grads.comms.data.size > 1 and grads.comms.device.type == "cpu"
        if not is_wanted or (squares := grads.shards.squares_after(grads.log)) is None:
            return None
        return [squares.totals(), _tensor_parallel.fingerprints(grads, hyperparameters)[0]]

    return Rider(make, _merge)


def _merge(rows: list[Any]) -> list[Any]:
    totals, digests = map(list, zip(*rows, strict=True))
    return [*merge_powers(totals, 2), _tensor_parallel.digest(digests)]


def _measure(grads: ShardedGrads, hyperparameters: Any, signals: int, merged: Any = None) -> tuple[list[Share], int]:
    """The share of every rank that holds a part of the model, each summed over its replicas; and all their signals."""
    comms = grads.comms
    generators, *facts = _tensor_parallel.fingerprints(grads, hyperparameters)
    if merged is None:
        words = Download(grads.shards.squares().words, [comms.data], NORM).result()
        merged = comms.data.reduce([_ops.totals_of(words.numpy()), generators], _merge, NORM)
    share: list[Any] = [*merged, *facts, signals]
    rows = [share] if comms.model is None else comms.model.reduce(share, list, NORM)
    return [Share(*row[:-1]) for row in rows], reduce(or_, [row[-1] for row in rows])
