"""The gradient's 2-norm over all ranks, with each element counted once."""

from __future__ import annotations

import hashlib
import math
from functools import reduce
from typing import Any, NamedTuple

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
_ROUNDING = 1e-3  # How far kernels that are not deterministic may put a replicated gradient's norm apart.


class _Share(NamedTuple):
    """One model rank's part of the gradient, over all its replicas."""

    replicated: Total
    split: Total
    generators: str  # A digest of the replicas' random states.
    present: str  # A digest of which replicated parameters have a gradient.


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
    apart = [
        _check_stage(stage, model.ranks[number * width : (number + 1) * width]) for number, stage in enumerate(stages)
    ]
    if any(apart):
        if apart[model.position // width]:
            _average_replicated(store)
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
    return _Share(merged[0], merged[1], merged[2], _digest(_replicated(store)) if in_tensor_group else "")


def _check_stage(stage: list[_Share], ranks: tuple[int, ...]) -> bool:
    """Whether a tensor group's copies of the replicated gradient differ, for a reason that averaging can mend."""
    norms = [_ops.root(share.replicated) for share in stage]
    has_drifted = len({share.generators for share in stage}) > 1
    if has_drifted:
        warn(
            "The random streams of a tensor group drifted apart during this step, so its ranks may have used "
            "different dropout masks. Some rank drew numbers that the others did not, as making a DataLoader iterator "
            "does. Put such draws inside rng.fork(), and call rng.check() to find the stream."
        )
    is_close = math.isclose(min(norms), max(norms), rel_tol=_ROUNDING)
    if len({share.present for share in stage}) > 1 or not (is_close or has_drifted):
        raise RankMismatchError(
            f"Replicated parameters have different gradients within the tensor group of ranks {list(ranks)}: the norms "
            f"of their sums are {norms}. Give its ranks the same batch and the same edits of p.grad, clip with "
            'max_grad_norm=, and mark groups whose gradients must be summed "tensor_parallel": "partial".'
        )
    return len({share.replicated for share in stage}) > 1


def _average_replicated(store: Store) -> None:
    """Keep replicated weights equal bit for bit across the tensor group, whose ranks own the same slices of them."""
    tensor_group = store.peers.tensor_group
    for index in _replicated(store) if tensor_group is not None else ():
        tensor_group.all_reduce(store.gradients.slice(index), "avg")  # type: ignore[union-attr]
    store.gradients.squares_are_current = False
    store.reads.forget()


def _replicated(store: Store) -> list[int]:
    return [index for index in where(store.gradients.present) if store.members[index].role != SPLIT]


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()
