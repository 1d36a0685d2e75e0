"""Checking at each step that the ranks of a tensor group are about to update their replicated parameters alike."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng._errors import RankMismatchError
from zerorng._grads.params import SPLIT
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._messages import warn
from zerorng._ops import Total
from zerorng._plan.masks import where
from zerorng.rng import _hooks as rng_hooks

NORM = "the gradient's norm"
_ROUNDING = 0.02  # How far kernels that are not deterministic may put 16-bit copies of one gradient apart.
_NOISE = 1e-5  # Of the whole norm. A gradient that should be zero, such as a key bias's, is nothing but rounding.
_APART = (
    "{} has different gradients within the tensor group of ranks {}. Give its ranks the same batch and the same edits "
    'of p.grad, clip with max_grad_norm=, and mark groups whose gradients must be summed "tensor_parallel": "partial".'
)


class Share(NamedTuple):
    """The squares of one model rank's part of the gradient, over all its replicas, and what its peers must match."""

    replicated: Total
    split: Total
    generators: str  # A digest of the replicas' random states.
    present: str  # A digest of which replicated parameters have a gradient.
    hyperparameters: str  # A digest too.


def fingerprints(grads: ShardedGrads, hyperparameters: Any) -> tuple[str, str, str]:
    """This rank's part of the last three fields of a `Share`."""
    if grads.comms.tensor is None:
        return "", "", ""
    return rng_hooks.fingerprint() if rng_hooks.is_seeded() else "", digest(_replicated(grads)), digest(hyperparameters)


def reconcile(grads: ShardedGrads, shares: list[Share]) -> bool:
    """Make replicated gradients equal within each tensor group, or raise. Returns whether any rank's have changed."""
    topology = grads.comms.topology
    width, own = len(topology.tensor), topology.model.index(topology.layout.rank) // len(topology.tensor)
    stages = [shares[start : start + width] for start in range(0, len(shares), width)]
    has_drifted = [_check_stage(stage, topology.model[n * width : (n + 1) * width]) for n, stage in enumerate(stages)]
    is_apart = [len({share.replicated for share in stage}) > 1 for stage in stages]
    if any(is_apart):
        problem = _average_replicated(grads, is_excused=has_drifted[own]) if is_apart[own] else None
        if problem := grads.comms.first_in_model(problem, NORM):
            raise RankMismatchError(problem)
    return any(is_apart)


def _check_stage(stage: list[Share], ranks: tuple[int, ...]) -> bool:
    """Raise if a tensor group's ranks are set to take different steps, and say whether their generators drifted."""
    if len({share.hyperparameters for share in stage}) > 1:
        raise RankMismatchError(
            f"The tensor group of ranks {list(ranks)} disagrees on a learning rate or another hyperparameter. "
            "Step the scheduler on every rank, with a metric that is equal on all."
        )
    if len({share.present for share in stage}) > 1:
        raise RankMismatchError(_APART.format("A replicated parameter", list(ranks)))
    has_drifted = len({share.generators for share in stage}) > 1
    if has_drifted:
        warn(
            "The random streams of a tensor group drifted apart during this step, so its ranks may have used "
            "different dropout masks. Some rank drew numbers that the others did not, as making a DataLoader iterator "
            "does. Put such draws inside rng.fork(), and call rng.check() to find the stream."
        )
    return has_drifted


def _average_replicated(grads: ShardedGrads, *, is_excused: bool) -> str | None:
    """Make the replicated gradient equal across the tensor group, whose ranks own the same shards of it.

    That mends rounding, and other dropout masks if those are the excuse. For any larger gap, return what is wrong.
    """
    comms, indices = grads.comms, _replicated(grads)
    if comms.tensor is None or comms.tensor_group is None:
        return None
    shards = [grads.shards.values(index) for index in indices]
    means = [own.clone() for own in shards]
    for mean in means:
        comms.tensor_group.all_reduce(mean, "avg")
    if not is_excused:
        norms = [
            torch.stack([(own - mean).norm(), mean.norm()]).double() for own, mean in zip(shards, means, strict=True)
        ]
        squares = torch.stack(norms).square().tolist()
        for channel in (comms.data, comms.tensor):
            squares = channel.reduce(squares, lambda rows: np.sum(rows, axis=0).tolist(), NORM)
        gaps, sizes = np.sqrt(squares).T
        for index, gap, size in zip(indices, gaps, sizes, strict=True):
            if gap > _ROUNDING * size and gap > _NOISE * np.linalg.norm(sizes):
                return _APART.format(grads.params[index].name, list(comms.tensor.ranks))
    for index, mean in zip(indices, means, strict=True):
        grads.shards.overwrite(index, mean)
    grads.settle()
    return None


def _replicated(grads: ShardedGrads) -> list[int]:
    return [index for index in where(grads.shards.present) if grads.params[index].placement != SPLIT]


def digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
