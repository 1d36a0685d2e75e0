"""The number by which a step scales the summed gradient, and the norm that it comes from."""

import math
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol

from zerorng import _ops
from zerorng._grads.queries import Norms
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._grads.shards import merge_powers
from zerorng.comm._groups import await_device
from zerorng.optim import _tensor_parallel
from zerorng.optim._tensor_parallel import NORM, Share


class Verdict(NamedTuple):
    """What a step found in its gradient. It is equal on all ranks."""

    norm: float  # of the mean gradient, before clipping
    clip: float  # The factor that clipping applied; 1 for none.
    culprit: str | None  # If the step was skipped: the first parameter with inf or NaN in its gradient.


class StepScale(Protocol):
    """The divisor and the clip factor of one step. The update takes them from here, wherever they are kept."""

    def kernel_args(self) -> _ops.Scale:
        """What the kernels read."""

    def is_known_to_skip(self) -> bool:
        """Whether the host knows already that there is no update to make. It never waits."""

    def resolve(self) -> Verdict:
        """The outcome, on the host. It may wait."""


class HostScale:
    """A step's scale as Python numbers. Making one is collective, and waits for the device.

    The norm counts each element once, and is exact up to its last square root, so any layout gives the same bits.
    Replicated gradients that differ within a tensor group are reconciled on the way. `flag` rides along, to save a
    round trip: `any_flag` says whether any replica's was set. So does the replicas' mask of `signals`, which comes
    back as that of every rank that holds a part of the model.
    """

    def __init__(
        self, grads: ShardedGrads, hyperparameters: Any, max_norm: float | None, flag: bool = False, signals: int = 0
    ) -> None:
        self._divisor = grads.shards.common_divisor()
        shares, self.any_flag, self.signals = _measure(grads, hyperparameters, flag, signals)
        total = reduce(_ops.add_totals, [part for share in shares for part in (share.replicated, share.split)])
        if grads.comms.model is not None and not isinstance(total, float):  # A float is inf or NaN.
            if _tensor_parallel.reconcile(grads, shares):
                shares, _, _ = _measure(grads, hyperparameters, flag, signals)
            once = [share.replicated for share in shares[:: len(grads.comms.topology.tensor)]]
            total = reduce(_ops.add_totals, once + [share.split for share in shares])
        norm = _ops.sqrt_total(total) / self._divisor
        if math.isfinite(norm):
            self._verdict = Verdict(norm, min(1.0, (max_norm or math.inf) / (norm + 1e-6)), None)
        else:
            self._verdict = Verdict(norm, 1.0, Norms(grads.shards, grads.comms, 2.0).first_nonfinite() or "the norm")

    def kernel_args(self) -> _ops.Scale:
        return _ops.Scale(self._divisor, self._verdict.clip)

    def is_known_to_skip(self) -> bool:
        return self._verdict.culprit is not None

    def resolve(self) -> Verdict:
        return self._verdict


def _measure(grads: ShardedGrads, hyperparameters: Any, flag: bool, signals: int) -> tuple[list[Share], bool, int]:
    """The share of every rank that holds a part of the model, each summed over its replicas."""
    comms, squares = grads.comms, grads.shards.squares()
    await_device(comms.device, comms.data, NORM)
    generators, *facts = _tensor_parallel.fingerprints(grads, hyperparameters)

    def merge(rows: list[Any]) -> list[Any]:
        totals, digests, flags = map(list, zip(*rows, strict=True))
        return [any(flags), *merge_powers(totals, 2), _tensor_parallel.digest(digests)]

    any_flag, *share = comms.data.reduce([squares.totals(), generators, flag], merge, NORM)
    share += [*facts, signals]
    rows = [share] if comms.model is None else comms.model.reduce(share, list, NORM)
    return [Share(*row[:-1]) for row in rows], any_flag, reduce(or_, [row[-1] for row in rows])
