"""The gradient's 2-norm over all ranks, with each element counted once."""

from __future__ import annotations

import hashlib
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng import _ops
from zerorng._errors import RankMismatchError
from zerorng._messages import warn
from zerorng._ops.squares import Total
from zerorng._sharding.gradients import merge_powers
from zerorng._sharding.masks import where
from zerorng._sharding.members import SPLIT
from zerorng._sharding.store import Store
from zerorng._sharding.topology import Topology
from zerorng.comm._groups import await_device
from zerorng.rng import _hooks as rng_hooks

_WHAT = "the gradient's norm"
_ROUNDING = 0.02  # How far kernels that are not deterministic may put 16-bit copies of one gradient apart.
_NOISE = 1e-5  # Of the whole norm. A gradient that should be zero, such as a key bias's, is nothing but rounding.
_APART = (
    "{} has different gradients within the tensor group of ranks {}. Give its ranks the same batch and the same edits "
    'of p.grad, clip with max_grad_norm=, and mark groups whose gradients must be summed "tensor_parallel": "partial".'
)


class _Share(NamedTuple):
    """One model rank's part of the gradient, over all its replicas."""

    replicated: Total
    split: Total
    generators: str  # A digest of the replicas' random states.
    present: str  # A digest of which replicated parameters have a gradient.
    hyperparameters: str  # A digest too.


def norm_of_sum(store: Store, topology: Topology) -> float:
    """The norm of the undivided gradient. It is exact up to the last square root, so any layout gives these bits."""
    share = _over_replicas(store, topology)
    model, width = store.peers.model, len(topology.tensor)
    if model is None:
        return _ops.root(_ops.add_totals(share.replicated, share.split))

    shares = [_Share(*row) for row in model.reduce(share, list, _WHAT, store.peers.timeout_s)]
    stages = [shares[start : start + width] for start in range(0, len(shares), width)]
    everything = reduce(_ops.add_totals, [total for share in shares for total in share[:2]])
    if isinstance(everything, float):
        return everything
    has_drifted = [_check_stage(stage, model.ranks[n * width : (n + 1) * width]) for n, stage in enumerate(stages)]
    is_apart = [len({share.replicated for share in stage}) > 1 for stage in stages]
    if any(is_apart):
        own = model.position // width
        problem = _average_replicated(store, is_excused=has_drifted[own]) if is_apart[own] else None
        if problem := model.first(problem, _WHAT, store.peers.timeout_s):
            raise RankMismatchError(problem)
        shares = [
            _Share(*row) for row in model.reduce(_over_replicas(store, topology), list, _WHAT, store.peers.timeout_s)
        ]
    totals = [share.split for share in shares] + [share.replicated for share in shares[::width]]
    return _ops.root(reduce(_ops.add_totals, totals))


def _over_replicas(store: Store, topology: Topology) -> _Share:
    peers, squares = store.peers, store.gradients.add_up_squares()
    await_device(peers.device, peers.data, _WHAT, peers.timeout_s)
    in_tensor_group = len(topology.tensor) > 1
    generators = rng_hooks.fingerprint() if in_tensor_group and rng_hooks.is_seeded() else ""

    def merge(rows: list[Any]) -> list[Any]:
        return [*merge_powers([totals for totals, _ in rows], 2), _digest([digest for _, digest in rows])]

    merged = peers.data.reduce([squares.totals(), generators], merge, _WHAT, peers.timeout_s)
    facts = (_replicated(store), store.follower.hyperparameters()) if in_tensor_group else ((), ())
    return _Share(merged[0], merged[1], merged[2], _digest(facts[0]), _digest(facts[1]))


def _check_stage(stage: list[_Share], ranks: tuple[int, ...]) -> bool:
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


def _average_replicated(store: Store, *, is_excused: bool) -> str | None:
    """Make the replicated gradient equal across the tensor group, whose ranks own the same slices of it.

    That mends rounding, and other dropout masks if those are the excuse. For any larger gap, return what is wrong.
    """
    peers, indices = store.peers, _replicated(store)
    if peers.tensor is None or peers.tensor_group is None:
        return None
    slices = [store.gradients.slice(index) for index in indices]
    means = [own.clone() for own in slices]
    for mean in means:
        peers.tensor_group.all_reduce(mean, "avg")
    if not is_excused:
        norms = [
            torch.stack([(own - mean).norm(), mean.norm()]).double() for own, mean in zip(slices, means, strict=True)
        ]
        squares = torch.stack(norms).square().tolist()
        for channel in (peers.data, peers.tensor):
            squares = channel.reduce(squares, lambda rows: np.sum(rows, axis=0).tolist(), _WHAT, peers.timeout_s)
        gaps, sizes = np.sqrt(squares).T
        for index, gap, size in zip(indices, gaps, sizes, strict=True):
            if gap > _ROUNDING * size and gap > _NOISE * np.linalg.norm(sizes):
                return _APART.format(store.members[index].name, list(peers.tensor.ranks))
    for own, mean in zip(slices, means, strict=True):
        own.copy_(mean)
    store.gradients.squares_are_current = False
    store.reads.forget()
    return None


def _replicated(store: Store) -> list[int]:
    return [index for index in where(store.gradients.present) if store.members[index].role != SPLIT]


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
