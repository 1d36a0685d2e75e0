"""The kernels that decide a step on the device, against the host's integers and Python's floats."""

import math
import random

import numpy as np
import torch

from tests.ops.scenarios import CPU, assert_same_bits, int64s, row_for, table_of, whole_pieces
from zerorng import _ops as ops
from zerorng._ops.squares import INF_WORD, LIMBS, NAN_WORD
from zerorng._ops.verdict import CLIP, NORM, VERDICT_WORDS


def awkward_totals(count, draw):
    """Squares of doubles and of the midpoints between them, their neighbours, and long runs of ones."""
    totals = [0, 1, 2, 3, 2**32 - 1, 2**32, 2**2143 - 1]
    while len(totals) < count:
        square = (draw.getrandbits(draw.choice([20, 53, 54, 54, 55])) | 1) ** 2 << 2 * draw.randrange(1010)
        plain, ones = draw.getrandbits(draw.randrange(1, 2140)), 1 << draw.randrange(2140)
        totals += [square - 1, square, square + 1, plain, ones - 1, ones]
    return totals


def as_words(total, draw):
    """One of the many rows of limbs that have this sum: limbs may borrow up to 32 bits from the next."""
    limbs = [total >> 32 * place & 0xFFFFFFFF for place in range(LIMBS - 1)] + [total >> 32 * (LIMBS - 1)]
    most = draw.choice([0, 1, 2**32 - 1])
    for place in reversed(range(LIMBS - 1)):
        borrowed = min(limbs[place + 1], draw.choice([most, draw.randint(0, most)]))
        limbs[place + 1] -= borrowed
        limbs[place] += borrowed << 32
    return np.array([*limbs, 0, 0], dtype=np.uint64).view(np.int64)


def check_norms(count, device=CPU):
    draw = random.Random(0)
    totals = awkward_totals(count, draw)
    words = np.stack([as_words(total, draw) for total in [*totals, 5, 5, 5]])
    words[-3:-1, INF_WORD], words[-2:, NAN_WORD] = 2, 1
    assert ops.totals_of(words)[:-3] == totals
    divisors = np.array([draw.choice([1.0, 3.0, 1234.567]) for _ in words])
    expected = np.array([ops.sqrt_total(total) for total in ops.totals_of(words)]) / divisors
    assert_same_bits([ops.norms(torch.from_numpy(words).to(device), divisors)], [torch.from_numpy(expected)])


def check_steps(rule, dtype, device=CPU):
    """Six steps whose skips the host never hears of, from one cached launch, beside those that the host decides."""
    kind, numel, max_norm = rule.optimizers[0], 1500, 20.0
    options = {"lr": 0.1} | ({"momentum": 0.5, "dampening": 0.3} if rule is ops.SGD else {})
    pieces, zero, draw = whole_pieces(numel), int64s([0]), torch.Generator().manual_seed(0)
    master = torch.randn(numel, generator=draw)

    def operands(device):
        zeros = torch.zeros(1 + rule.state_count, numel, device=device)
        tensors = [master.to(device, dtype, copy=True), zeros[0], master.to(device, copy=True), *zeros[1:]]
        params, grads, masters, *state = (table_of(tensor, device=device) for tensor in tensors)
        return tensors, ops.UpdateTables(params, grads, masters, tuple(state))

    (ours, our_tables), (plain, plain_tables) = operands(device), operands(CPU)
    verdict, cache, count = torch.zeros(VERDICT_WORDS, dtype=torch.float64, device=device), ops.LaunchCache(), 0
    for step, factor in enumerate([math.nan, 1.0, math.inf, 7.0, math.nan, 0.1]):
        ours[1].copy_(plain[1].copy_(torch.randn(numel, generator=draw) * factor))
        squares, previous, verdict = ops.Squares(1, device), verdict, torch.empty_like(verdict)
        ops.sum_squares(our_tables.grads, pieces, squares)
        ops.decide(squares.words[0], 3.0, max_norm, 0, previous, verdict)
        sets = np.array([row_for(kind, step + 1 - skips, **options) for skips in range(step + 1)])
        ops.Update(rule, our_tables, sets, zero, ops.ScaleOnDevice(verdict, step), cache).apply(pieces)
        if math.isfinite(norm := ops.sqrt_total(squares.totals()[0]) / 3.0):
            count, clip = count + 1, min(1.0, max_norm / (norm + 1e-6))
            assert verdict[[NORM, CLIP]].tolist() == [norm, clip]
            row = np.array([row_for(kind, count, **options)])
            ops.Update(rule, plain_tables, row, zero, ops.Scale(3.0, clip)).apply(pieces)
        assert_same_bits(ours, plain)
    assert count == 3
