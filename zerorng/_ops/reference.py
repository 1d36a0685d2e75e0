"""Every kernel in plain torch: the definition of its bits (a NaN's payload aside), and the fallback on any device.

Each operation here rounds once, correctly. That rules out `lerp`, `addcmul` and `add(alpha=)`, which may fuse a
multiply with an add; division by a Python number, which CUDA turns into a multiplication; and torch's CPU `sqrt`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerorng._ops import compact, launch_args
from zerorng._ops.rules import AdamRow, Rule, SgdRow
from zerorng._ops.squares import BLOCK_NUMEL, INF_WORD, LIMBS, NAN_WORD
from zerorng._ops.tables import UINT8, Scale, upload
from zerorng._ops.verdict import BEHIND, CLIP, DIVISOR, SKIPPED, SKIPS, ScaleOnDevice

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


def prepare_moves(unpacks: list[launch_args.Move], packs: list[launch_args.Move]) -> Callable[[], None]:
    def run() -> None:
        for args in unpacks:
            unpack(args)
        for args in packs:
            pack(args)

    return run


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


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


def _digits(limbs: Tensor) -> Tensor:
    """Rows of limbs as plain digits of 32 bits, lowest first, with four zeros below them."""
    digits = torch.nn.functional.pad(limbs, (4, 2))
    for _ in range(2):
        digits = (digits & 0xFFFFFFFF) + ((digits >> 32) & 0xFFFFFFFF).roll(1, 1)
    # A digit is now 2**32 at most. Its carry runs up through those that are all ones.
    places = torch.arange(digits.shape[1], device=digits.device)
    source = torch.where(digits == 0xFFFFFFFF, 0, places).cummax(1).values
    return (digits + (digits >> 32).gather(1, source).roll(1, 1)) & 0xFFFFFFFF


def norms(words: Tensor, divisors: Tensor) -> Tensor:
    """`sqrt_total` of each row, divided. The root is the integer one of the leading 109 or 110 bits, rounded once."""
    digits = _digits(words[:, :LIMBS])
    places = torch.arange(digits.shape[1], device=digits.device)
    top = torch.where(digits != 0, places, 4).amax(1, keepdim=True)
    d0, d1, d2, d3, d4 = digits.gather(1, top + places[:5] - 4).unbind(1)
    is_zero, d4 = d4 == 0, d4.clamp(min=1)
    shift = ((d4.double().view(torch.int64) >> 52) - 1022 + 19) & ~1
    lower, one = d0 | (d1 << 32), torch.ones_like(shift)
    is_inexact = ((digits != 0) & (places < top - 4)).any(1) | ((lower & ((one << shift) - 1)) != 0)
    # The low 64 bits of the leading ones are enough, because the guess leaves a remainder that fits.
    leading = ((lower >> shift) & ((one << (64 - shift)) - 1)) | ((d2 | (d3 << 32)) << (64 - shift))
    rough = (d4.double() * 2.0**32 + d3.double()) * 2.0**32 + d2.double()
    root = _sqrt(rough * _power_of_two(64 - shift)).long() + 32  # too large, by less than 64
    root = root - (root * root - leading) // (2 * root)
    for _ in range(2):
        root = root - (leading - root * root < 0).long()
    root = root | (is_inexact | (leading != root * root)).long()
    exact = root.double() * _power_of_two(16 * (top[:, 0] - 8) + (shift >> 1) - 537)
    exact = torch.where(words[:, INF_WORD] != 0, math.inf, torch.where(is_zero, 0.0, exact))
    return torch.where(words[:, NAN_WORD] != 0, math.nan, exact) / divisors


def decide(words: Tensor, numbers: Tensor, previous: Tensor, verdict: Tensor) -> None:
    divisor, max_norm, epsilon, known_skips = numbers.unbind()
    norm = norms(words[None], divisor)[0]
    is_finite = norm.isfinite()
    clip, skipped = torch.where(is_finite, (max_norm / (norm + epsilon)).clamp(max=1.0), 1.0), (~is_finite).double()
    verdict.copy_(torch.stack([divisor, clip, skipped, previous[SKIPS] + skipped, previous[SKIPS] - known_skips, norm]))


# A rule's step takes the weights, the gradients (already scaled, signed and decayed), and the values of the state that
# its row uses. It returns the new weights, and then the new state. `_update` finds it by the rule's name.
# A field of the row that depends on the count of steps may be a tensor, on which the host must not branch.


def adam_step(row: AdamRow, weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    gap = grad - mean
    mean = mean + gap * row.blend if row.blend < 0.5 else grad + gap * (row.blend - 1)  # As torch.lerp does.
    square = square * row.beta2 + (grad * row.one_minus_beta2) * grad
    stepped = weight * row.keep - (mean * row.step_size) / (_sqrt(square) * row.correction + row.eps)
    return _either(row.step_size != 0, stepped, weight), mean, square


def sgd_step(row: SgdRow, weight: Tensor, grad: Tensor, velocity: Tensor | None = None) -> tuple[Tensor, ...]:
    if velocity is not None:
        velocity = _either(row.first_step != 0, grad, velocity * row.momentum + grad * row.one_minus_dampening)
        grad = grad + velocity * row.momentum if row.nesterov else velocity
    if row.lr != 0:
        weight = weight - grad * row.lr
    return (weight,) if velocity is None else (weight, velocity)


def _either(condition: bool | Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def _step_with_state(
    rule: Rule, row: Any, weight: Tensor, grad: Tensor, state: list[Any], skips: bool | Tensor, noise: Any
) -> Tensor:
    """Run a rule's step. This alone knows how the state is stored: as a tensor, or as a pair of codes and bases."""
    used = [(table, k not in rule.unsigned) for k, table in enumerate(state) if table is not None]
    old = [compact.decode(x[0], x[1], signed) if type(x) is tuple else x.to(grad.dtype) for x, signed in used]
    weight, *values = globals()[f"{rule.name}_step"](row, weight, grad, *old)
    for k, ((table, signed), value) in enumerate(zip(used, values, strict=True)):
        if type(table) is tuple:
            writes: Any = zip(table, compact.encode(value, signed, noise[k % 2]), strict=True)
        else:
            writes = [(table, value if table.dtype == value.dtype else compact.to_bfloat16(value, noise[k % 2]))]
        for place, new in writes:
            place.copy_(_either(skips, place, new))
    return weight


def _numbers(
    coefficients: launch_args.Float64s, row: int, scale: Scale | ScaleOnDevice, like: Tensor
) -> tuple[Tensor, Any, list[Any]]:
    """The divisor, the clip factor and a row, rounded to the dtype of `like`. What the device decides is a tensor."""
    if isinstance(scale, Scale):
        divisor, clip, *fields = torch.tensor([*scale, *coefficients[row]], dtype=like.dtype, device="cpu").tolist()
        return like.new_full((1,), divisor), clip, fields
    sets = torch.from_numpy(coefficients).view(scale.unknown + 1, -1, coefficients.shape[1])[:, row].to(like.dtype)
    fields, verdict = sets[0].tolist(), scale.verdict.to(like.dtype)
    if varying := (sets != sets[0]).any(0).nonzero().view(-1).tolist():
        chosen = upload(sets.contiguous().numpy(), like.device).index_select(0, verdict[BEHIND, None].long())
        for field in varying:
            fields[field] = chosen[:, field]
    return verdict[DIVISOR, None], verdict[CLIP, None], fields


def prepare_update(args: launch_args.Update) -> Callable[[launch_args.Float64s, Scale | ScaleOnDevice], None]:
    return partial(_update, args)


def _update(args: launch_args.Update, coefficients: launch_args.Float64s, scale: Scale | ScaleOnDevice) -> None:
    skips = isinstance(scale, ScaleOnDevice) and scale.verdict[SKIPPED] != 0
    all_views = (spans.views() for spans in (args.params, args.grads, args.masters, *args.state))
    rounded: dict[tuple[int, torch.dtype], tuple[Tensor, Any, list[Any]]] = {}
    for piece, (row_index, *views) in enumerate(zip(args.rows.tolist(), *all_views, strict=True)):
        if (case := (row_index, views[1].dtype)) not in rounded:
            rounded[case] = _numbers(coefficients, row_index, scale, views[1])
        divisor, clip, fields = rounded[case]
        row, (index, start) = args.rule.row_type(*fields), args.params.pieces[piece, :2].tolist()
        for number, (param, grad, master, *state) in enumerate(_parts(views)):
            done, noise = number * _PART_NUMEL, None
            if any(each is not None and each.dtype != grad.dtype for each in (master, *state)):
                key = row.key if isinstance(row.key, Tensor) else grad.new_full((1,), row.key)
                noise = compact.noise(key, index, start + done, len(param))
            for k, spans in enumerate(args.state):
                if spans.code[piece] == UINT8:
                    coded: Any = spans.tensors[index]
                    state[k] = compact.coded_views(coded.data, int(spans.first[piece]) + done, len(param))
            weight = _precise(param, master)
            grad = (grad / divisor) * (clip * row.sign)
            if row.l2 != 0:
                grad = grad + weight * row.l2
            _store_weight(
                param, master, _step_with_state(args.rule, row, weight, grad, state, skips, noise), skips, noise
            )


def _precise(param: Tensor, master: Tensor | None) -> Tensor:
    if master is None:
        return param
    if not master.is_floating_point():
        return compact.with_remainder(param, master)
    return torch.where(master.to(param.dtype).view(torch.int16) == param.view(torch.int16), master, param.float())


def _store_weight(param: Tensor, master: Tensor | None, weight: Tensor, skips: bool | Tensor, noise: Any) -> None:
    if master is not None and master.is_floating_point():
        master.copy_(_either(skips, master, weight))
    elif master is not None:
        weight = compact.round_master(weight, param.dtype, master.dtype, noise)
        master.copy_(_either(skips, master, compact.remainder_of(weight, param.dtype, master.dtype)))
    param.copy_(_either(skips, param, weight.to(param.dtype)))
