"""Every kernel in plain torch: the definition of its bits (a NaN's payload aside), and the fallback on any device.

Each operation here rounds once, correctly. That rules out `lerp`, `addcmul` and `add(alpha=)`, which may fuse a
multiply with an add; division by a Python number, which CUDA turns into a multiplication; and torch's CPU `sqrt`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from zerorng._ops import plans
from zerorng._ops.coefficients import AdamRow, SgdRow
from zerorng._ops.squares import BLOCK_NUMEL, INF_WORD, NAN_WORD

_STEP_NUMEL = 2048 * BLOCK_NUMEL  # Temporaries are this long at most, however large a piece is.


def _steps(views: Iterable[Any]) -> Iterator[list[Any]]:
    """Tensors of one length, or None, in steps that bound the memory of temporaries."""
    tensors = list(views)
    for start in range(0, len(tensors[0]), _STEP_NUMEL):
        yield [None if tensor is None else tensor[start : start + _STEP_NUMEL] for tensor in tensors]


def _buffer_views(plan: plans.Move) -> Iterator[torch.Tensor]:
    flat = plan.buffer.data.view(-1)
    for position, numel in zip(plan.positions.tolist(), plan.spans.pieces[:, plans.NUMEL].tolist(), strict=True):
        yield flat[position : position + numel]


def pack(plan: plans.Move) -> None:
    for source, target in zip(plan.spans.views(), _buffer_views(plan), strict=True):
        if source is None:
            target.fill_(-0.0)
        else:
            target.copy_(source)


def unpack(plan: plans.Move) -> None:
    for target, source in zip(plan.spans.views(), _buffer_views(plan), strict=True):
        if target is not None:
            target.copy_(source)


def ordered_sum(plan: plans.Sum) -> None:
    flat, row_starts = plan.buffer.data.view(-1), plan.row_starts.tolist()
    offsets = plan.shards.pieces[:, plans.OFFSET].tolist()
    shard: Any
    for k, (shard, own) in enumerate(zip(plan.shards.views(), plan.own.views(), strict=True)):
        if plan.fresh[k]:
            shard.fill_(-0.0)
        for start in row_starts:
            row = own if start < 0 else flat[start + offsets[k] : start + offsets[k] + len(shard)]
            if row is not None:
                shard.add_(row)
        if plan.squares is not None and plan.square_rows[k] >= 0:
            _add_squares(shard, plan.squares.words[int(plan.square_rows[k])])


def sum_squares(plan: plans.Norm) -> None:
    for values, row in zip(plan.spans.views(), plan.square_rows.tolist(), strict=True):
        if values is not None:
            _add_squares(values, plan.squares.words[row])


def _add_squares(values: torch.Tensor, words: torch.Tensor) -> None:
    for part in values.split(_STEP_NUMEL):
        blocks = torch.nn.functional.pad(part.double(), (0, -len(part) % BLOCK_NUMEL)).view(-1, BLOCK_NUMEL)
        sums = blocks * blocks
        while half := sums.shape[1] // 2:
            sums = sums[:, :half] + sums[:, half:]
        _add_exactly(sums.view(-1), words)


def _add_exactly(sums: torch.Tensor, words: torch.Tensor) -> None:
    """Add non-negative doubles to a row of limbs: a mantissa, moved to its place, spans three of them."""
    words[INF_WORD] += sums.isinf().sum()
    words[NAN_WORD] += sums.isnan().sum()
    bits = sums.nan_to_num(nan=0.0, posinf=0.0).view(torch.int64)
    position = ((bits >> 52) - 1).clamp(min=0)
    mantissa, limb, shift = bits - (position << 52), position >> 5, position & 31
    upper = mantissa >> (32 - shift)
    words.index_add_(0, limb, (mantissa - (upper << (32 - shift))) << shift)
    words.index_add_(0, limb + 1, upper & 0xFFFFFFFF)
    words.index_add_(0, limb + 2, upper >> 32)


def _sqrt(values: torch.Tensor) -> torch.Tensor:
    if not values.is_cpu:
        return values.sqrt()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.sqrt(values.numpy()))


def _adam(row: AdamRow, weight: torch.Tensor, grad: torch.Tensor, mean: Any, square: Any) -> torch.Tensor:
    gap = grad - mean
    mean.copy_(mean + gap * row.blend if row.blend < 0.5 else grad + gap * (row.blend - 1))  # As torch.lerp does.
    square.copy_(square * row.beta2 + (grad * row.one_minus_beta2) * grad)
    if row.step_size == 0:
        return weight
    return weight * row.keep - (mean * row.step_size) / (_sqrt(square) * row.correction + row.eps)


def _sgd(row: SgdRow, weight: torch.Tensor, grad: torch.Tensor, velocity: Any, _: Any) -> torch.Tensor:
    if velocity is not None:
        velocity.copy_(grad if row.first_step else velocity * row.momentum + grad * row.one_minus_dampening)
        grad = grad + velocity * row.momentum if row.nesterov else velocity
    return weight if row.lr == 0 else weight - grad * row.lr


_RULES: dict[str, Any] = {"adam": (AdamRow, _adam), "sgd": (SgdRow, _sgd)}


def update(plan: plans.Update, divisor: float, clip: float) -> None:
    row_type, rule = _RULES[plan.kind]
    all_views = (spans.views() for spans in (plan.params, plan.grads, plan.masters, plan.first, plan.second))
    for row_index, *views in zip(plan.rows, *all_views, strict=True):
        dtype, device = views[1].dtype, views[1].device
        numbers = torch.tensor([divisor, clip, *plan.coefficients[row_index]], dtype=dtype, device="cpu").tolist()
        divisor_tensor, row = torch.full((1,), numbers[0], dtype=dtype, device=device), row_type(*numbers[2:])
        for param, grad, master, first, second in _steps(views):
            weight = param
            if master is not None:
                untouched = master.to(param.dtype).view(torch.int16) == param.view(torch.int16)
                weight = torch.where(untouched, master, param.float())
            grad = (grad / divisor_tensor) * (numbers[1] * row.sign)
            if row.l2 != 0:
                grad = grad + weight * row.l2
            weight = rule(row, weight, grad, first, second)
            if master is not None:
                master.copy_(weight)
            param.copy_(weight)
