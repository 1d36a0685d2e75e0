"""Norms of any order of a sharded gradient, by way of each rank's *powers*: shares that can be merged exactly."""

import math

import numpy as np
import torch

from zerorng import _ops
from zerorng._grads.params import ShardedParam
from zerorng._grads.shards import GradShards


def own_powers(shards: GradShards, order: float) -> list[_ops.Total]:
    """This rank's share of each parameter's norm of that order, for `merge_powers`."""
    return list(extremes(shards, order).tolist()) if math.isinf(order) else power_sums(shards, order).totals()


def extremes(shards: GradShards, order: float) -> torch.Tensor:
    """The powers of the order inf or -inf, as doubles on the device."""
    found = torch.full(shards.present.shape, 0.0 if order > 0 else math.inf, dtype=torch.float64, device=shards.device)
    for index in shards.present_pieces()[:, 0].tolist():
        found[index] = torch.linalg.vector_norm(shards.params[index].typed(shards.values(index)), order)
    return found


def power_sums(shards: GradShards, order: float) -> _ops.Squares:
    """The powers of a finite order, on the device."""
    size = len(shards.present)
    squares, rows = _ops.Squares(size, shards.device), np.arange(size)
    if order == 2:
        shards.add_squares(squares, rows)
        return squares
    table = _ops.TensorTable(size, shards.device)
    for piece in shards.present_pieces():
        index = int(piece[0])
        table.put(index, roots(shards.params[index], shards.values(index), order), shards.params[index].start)
        _ops.sum_squares(table, piece[None], squares, rows)
        table.drop(index)
    return squares


def roots(param: ShardedParam, sums: torch.Tensor, order: float) -> torch.Tensor:
    """Doubles whose squares add up to a slice's share of a norm of a finite order."""
    sizes = param.typed(sums).abs().double()
    values = sizes.ne(0).double() if order == 0 else sizes.pow(order / 2)
    return torch.stack([values, torch.zeros_like(values)], dim=1) if param.dtype.is_complex else values


def norm_of(power: _ops.Total, order: float, divisor: float) -> float:
    """The norm of a mean gradient, from all ranks' merged powers."""
    if order == 0:
        return float(round(_ops.sqrt_total(power) ** 2))
    with np.errstate(all="ignore"):
        norm = power if math.isinf(order) else np.float64(_ops.sqrt_total(power)) ** (2 / order)
    return float(norm / divisor)


def merge_powers(shares: list[list[_ops.Total]], order: float) -> list[_ops.Total]:
    """Combine several ranks' powers."""
    if math.isinf(order):
        return list((np.max if order > 0 else np.min)(shares, axis=0).tolist())
    merged = shares[0]
    for share in shares[1:]:
        merged = list(map(_ops.add_totals, merged, share))
    return merged
