"""Every kernel in plain torch: the definition of its bits (a NaN's payload aside), and the fallback on any device.

Each operation here rounds once, correctly. That rules out `lerp`, `addcmul` and `add(alpha=)`, which may fuse a
multiply with an add; division by a Python number, which CUDA turns into a multiplication; and torch's CPU `sqrt`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerorng._ops import launch_args
from zerorng._ops.rules import AdamRow, Rule, SgdRow
from zerorng._ops.squares import BLOCK_NUMEL, INF_WORD, NAN_WORD
from zerorng._ops.tables import Scale

_PART_NUMEL = 2048 * BLOCK_NUMEL  # Temporaries are this long at most, however large a piece is.


def _parts(views: Iterable[Any]) -> Iterator[list[Any]]:
    """Tensors of one length, or None, in parts that bound the memory of temporaries."""
    tensors = list(views)
    for start in range(0, len(tensors[0]), _PART_NUMEL):
        yield [None if tensor is None else tensor[start : start + _PART_NUMEL] for tensor in tensors]


def _buffer_views(args: launch_args.Move) -> Iterator[Tensor]:
    flat = args.buffer.data.view(-1)
    for start, numel in zip(args.buffer_starts.tolist(), args.spans.pieces[:, launch_args.NUMEL].tolist(), strict=True):
        yield flat[start : start + numel]


def pack(args: launch_args.Move) -> None:
    for source, target in zip(args.spans.views(), _buffer_views(args), strict=True):
        if source is None:
            target.fill_(-0.0)
        else:
            target.copy_(source)


def unpack(args: launch_args.Move) -> None:
    for target, source in zip(args.spans.views(), _buffer_views(args), strict=True):
        if target is not None:
            target.copy_(source)


def ordered_sum(args: launch_args.Sum) -> None:
    flat, row_starts = args.buffer.data.view(-1), args.row_starts.tolist()
    offsets = args.shards.pieces[:, launch_args.OFFSET].tolist()
    shard: Any
    for k, (shard, own) in enumerate(zip(args.shards.views(), args.own.views(), strict=True)):
        if args.fresh[k]:
            shard.fill_(-0.0)
        for start in row_starts:
            row = own if start < 0 else flat[start + offsets[k] : start + offsets[k] + len(shard)]
            if row is not None:
                shard.add_(row)
        if args.squares is not None and args.square_rows[k] >= 0:
            _add_squares(shard, args.squares.words[int(args.square_rows[k])])


def sum_squares(args: launch_args.Norm) -> None:
    for values, row in zip(args.spans.views(), args.square_rows.tolist(), strict=True):
        if values is not None:
            _add_squares(values, args.squares.words[row])


def _add_squares(values: Tensor, words: Tensor) -> None:
    for part in values.split(_PART_NUMEL):
        blocks = torch.nn.functional.pad(part.double(), (0, -len(part) % BLOCK_NUMEL)).view(-1, BLOCK_NUMEL)
        sums = blocks * blocks
        while half := sums.shape[1] // 2:
            sums = sums[:, :half] + sums[:, half:]
        _add_exactly(sums.view(-1), words)


def _add_exactly(sums: Tensor, words: Tensor) -> None:
    """Add non-negative doubles to a row of limbs: a mantissa, moved to its place, covers three of them."""
    words[INF_WORD] += sums.isinf().sum()
    words[NAN_WORD] += sums.isnan().sum()
    bits = sums.nan_to_num(nan=0.0, posinf=0.0).view(torch.int64)
    position = ((bits >> 52) - 1).clamp(min=0)
    mantissa, limb, shift = bits - (position << 52), position >> 5, position & 31
    upper = mantissa >> (32 - shift)
    words.index_add_(0, limb, (mantissa - (upper << (32 - shift))) << shift)
    words.index_add_(0, limb + 1, upper & 0xFFFFFFFF)
    words.index_add_(0, limb + 2, upper >> 32)


def _sqrt(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return values.sqrt()
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.sqrt(values.numpy()))


# A rule's step takes the weights, the gradients (already scaled, signed and decayed), and the values of the state that
# its row uses. It returns the new weights, and then the new state. `update` finds it by the rule's name.


def adam_step(row: AdamRow, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    gap = grad - mean
    mean = mean + gap * row.blend if row.blend < 0.5 else grad + gap * (row.blend - 1)  # As torch.lerp does.
    square = square * row.beta2 + (grad * row.one_minus_beta2) * grad
    if row.step_size != 0:
        weight = weight * row.keep - (mean * row.step_size) / (_sqrt(square) * row.correction + row.eps)
    return weight, mean, square


def sgd_step(row: SgdRow, weight: Tensor, grad: Tensor, velocity: Tensor | None = None) -> tuple[Tensor, ...]:
    if velocity is not None:
        velocity = grad if row.first_step else velocity * row.momentum + grad * row.one_minus_dampening
        grad = grad + velocity * row.momentum if row.nesterov else velocity
    if row.lr != 0:
        weight = weight - grad * row.lr
    return (weight,) if velocity is None else (weight, velocity)


def _step_with_state(rule: Rule, row: Any, weight: Tensor, grad: Tensor, state: list[Tensor | None]) -> Tensor:
    """Run a rule's step. This alone knows how the state's elements are stored: as the gradient's are."""
    used = [table for table in state if table is not None]
    weight, *values = globals()[f"{rule.name}_step"](row, weight, grad, *used)
    for table, value in zip(used, values, strict=True):
        table.copy_(value)
    return weight


def update(args: launch_args.Update, scale: Scale) -> None:
    all_views = (spans.views() for spans in (args.params, args.grads, args.masters, *args.state))
    for row_index, *views in zip(args.rows, *all_views, strict=True):
        dtype, device = views[1].dtype, views[1].device
        rounded = torch.tensor([*scale, *args.coefficients[row_index]], dtype=dtype, device="cpu")
        divisor, clip, *numbers = rounded.tolist()
        divisor_tensor, row = torch.full((1,), divisor, dtype=dtype, device=device), args.rule.row_type(*numbers)
        for param, grad, master, *state in _parts(views):
            weight = param
            if master is not None:
                untouched = master.to(param.dtype).view(torch.int16) == param.view(torch.int16)
                weight = torch.where(untouched, master, param.float())
            grad = (grad / divisor_tensor) * (clip * row.sign)
            if row.l2 != 0:
                grad = grad + weight * row.l2
            weight = _step_with_state(args.rule, row, weight, grad, state)
            if master is not None:
                master.copy_(weight)
            param.copy_(weight)
