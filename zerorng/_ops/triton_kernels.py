"""The Triton kernels. They give the bits of reference.py if compiled with the options in triton_launch.py."""

# Triton reads annotations as its own types, so only constexpr arguments have one.
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from zerorng._ops.triton_compact import draw, load_master, load_moment, store_master, store_moment
from zerorng._ops.triton_tiles import (
    BEHIND,
    CLIP,
    DIVISOR,
    EMPTY,
    FLOAT32,
    FLOAT64,
    INF_WORD,
    JOB_WORDS,
    LIMBS,
    MAX_STATE_COUNT,
    NAN_WORD,
    NORM,
    SKIPPED,
    SKIPS,
    WORDS,
    add_squares,
    find_tile,
    load,
    narrow,
    negative_zeros,
    quartered,
    store,
    widen,
)


@triton.jit(do_not_specialize=["count"])
def copy(jobs, count, TO: tl.constexpr, FROM: tl.constexpr, TILE: tl.constexpr):
    """A job is (to, from)."""
    job, first, left, fast = find_tile(jobs, count, TILE)
    if fast:
        _copy(job, first, left, TO, FROM, TILE, True)
    else:
        _copy(job, first, left, TO, FROM, TILE, False)


@triton.jit
def _copy(job, first, left, TO: tl.constexpr, FROM: tl.constexpr, TILE: tl.constexpr, FAST: tl.constexpr):
    at, target = tl.arange(0, TILE), tl.load(job)
    if FROM == EMPTY:
        values = negative_zeros(at, TO)
    else:
        values = load(tl.load(job + 1), first, at, left, FROM, FAST)
        if FROM != TO:
            values = widen(values, FROM)
    store(target, first, at, left, values, TO, FAST)


@triton.jit(do_not_specialize=["count"])
def sum_squares(jobs, count, CODE: tl.constexpr, TILE: tl.constexpr):
    """A job is (values, row of squares)."""
    job, first, left, fast = find_tile(jobs, count, TILE)
    address, at = tl.load(job), quartered(TILE)
    values = load(address, first, at, left, CODE, True) if fast else load(address, first, at, left, CODE, False)
    add_squares(tl.load(job + 1), widen(values, CODE), TILE)


@triton.jit(do_not_specialize=["count"])
def ordered_sum(jobs, count, CODE: tl.constexpr, ROW: tl.constexpr, OWN: tl.constexpr, TILE: tl.constexpr):
    """A job is (shard, own, offset in bytes, fresh, row of squares or 0).

    The shared words are the number of rows, then each row's address, or 0 for `own`.
    """
    job, first, left, fast = find_tile(jobs, count, TILE)
    if fast:
        sums = _ordered_sum(job, jobs + count * JOB_WORDS, first, left, CODE, ROW, OWN, TILE, True)
    else:
        sums = _ordered_sum(job, jobs + count * JOB_WORDS, first, left, CODE, ROW, OWN, TILE, False)
    square_row = tl.load(job + 4)
    if square_row != 0:  # Past the end, the sums are zeros.
        add_squares(square_row, sums, TILE)


@triton.jit
def _ordered_sum(
    job,
    shared,
    first,
    left,
    CODE: tl.constexpr,
    ROW: tl.constexpr,
    OWN: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
):
    at, shard, own, offset = quartered(TILE), tl.load(job), tl.load(job + 1), tl.load(job + 2)
    sums = negative_zeros(at, CODE)
    if tl.load(job + 3) == 0:
        sums = load(shard, first, at, left, CODE, FAST)
    rows = tl.load(shared)
    row = rows * 0
    while row < rows:
        row += 1
        address = tl.load(shared + row)
        if address != 0:
            sums += widen(load(address + offset, first, at, left, ROW, FAST), ROW)
        elif OWN != EMPTY:
            sums += widen(load(own, first, at, left, OWN, FAST), OWN)
    store(shard, first, at, left, sums, CODE, FAST)
    return sums


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _root(words):
    """The root of one row of limbs, by the steps of `norms` in reference.py."""
    zero = tl.load(words) * 0
    one, digit_mask = zero + 1, ((zero + 1) << 32) - 1
    # Going up, w0 to w4 are the last five digits. d0 to d4 are those at the highest that is not zero, which is `top`.
    carry, below, lost, top = zero, zero, zero, zero
    w0, w1, w2, w3, w4 = zero, zero, zero, zero, zero
    d0, d1, d2, d3, d4 = zero, zero, zero, zero, zero
    place = zero
    while place < LIMBS + 2:
        limb = tl.load(words + place, mask=place < LIMBS, other=0)
        carry += limb & digit_mask
        below |= w0
        w0, w1, w2, w3, w4 = w1, w2, w3, w4, carry & digit_mask
        carry = (carry >> 32) + ((limb >> 32) & digit_mask)
        if w4 != 0:
            d0, d1, d2, d3, d4, lost, top = w0, w1, w2, w3, w4, below, place
        place += 1
    is_zero = d4 == 0
    d4 = tl.maximum(d4, one)
    shift = (((d4.to(tl.float64).to(tl.int64, bitcast=True) >> 52) - 1022 + 19) >> 1) << 1
    lower = d0 | (d1 << 32)
    lost |= lower & ((one << shift) - 1)
    leading = ((lower >> shift) & ((one << (64 - shift)) - 1)) | ((d2 | (d3 << 32)) << (64 - shift))
    base = _power_of_two(zero + 32)
    rough = (d4.to(tl.float64) * base + d3.to(tl.float64)) * base + d2.to(tl.float64)
    root = tl.sqrt(rough * _power_of_two(64 - shift)).to(tl.int64) + 32
    root -= (root * root - leading) // (2 * root)
    for _ in tl.static_range(2):
        root -= (leading - root * root < 0).to(tl.int64)
    root |= ((lost != 0) | (leading != root * root)).to(tl.int64)
    bits = (root.to(tl.float64) * _power_of_two(16 * (top - 4) + (shift >> 1) - 537)).to(tl.int64, bitcast=True)
    bits = tl.where(tl.load(words + INF_WORD) != 0, (zero + 0x7FF) << 52, tl.where(is_zero, zero, bits))
    return tl.where(tl.load(words + NAN_WORD) != 0, (zero + 0xFFF) << 51, bits).to(tl.float64, bitcast=True)


@triton.jit
def norms(words, divisors, out):
    """One program a row."""
    row = tl.program_id(0)
    tl.store(out + row, _root(words + row * WORDS) / tl.load(divisors + row))


@triton.jit
def decide(words, numbers, previous, verdict):
    """One program. The numbers are the divisor, the largest norm, clipping's epsilon, and the known skips."""
    divisor, skips = tl.load(numbers), tl.load(previous + SKIPS)
    norm = _root(words) / divisor
    is_finite = ((norm.to(tl.int64, bitcast=True) >> 52) & 0x7FF) != 0x7FF
    clip, skipped = tl.load(numbers + 1) / (norm + tl.load(numbers + 2)), tl.where(is_finite, 0, 1).to(tl.float64)
    tl.store(verdict + DIVISOR, divisor)
    tl.store(verdict + CLIP, tl.where(is_finite & (clip < 1), clip, 1.0))
    tl.store(verdict + SKIPPED, skipped)
    tl.store(verdict + SKIPS, skips + skipped)
    tl.store(verdict + BEHIND, skips - tl.load(numbers + 3))
    tl.store(verdict + NORM, norm)


@triton.jit(do_not_specialize=["count", "set_length"])
def update(
    jobs,
    count,
    verdict,
    coefficients,
    set_length,
    STEP: tl.constexpr,
    KEY: tl.constexpr,
    PARAM: tl.constexpr,
    MASTER: tl.constexpr,
    STATE: tl.constexpr,
    CODE: tl.constexpr,
    TILE: tl.constexpr,
):
    """A job is (param, grad, master, MAX_STATE_COUNT state tables, its row's place, its base gap, `draw`'s place).

    `set_length` is the distance between the sets of coefficients, or 0 if there is only one. STEP is a rule's step, and
    KEY the last field of its row.
    """
    job, first, left, fast = find_tile(jobs, count, TILE)
    rows = coefficients + tl.load(verdict + BEHIND).to(tl.int64) * set_length
    row = rows + tl.load(job + (3 + MAX_STATE_COUNT))
    if tl.load(verdict + SKIPPED) == 0:
        if fast:
            _update(job, verdict, row, first, left, STEP, KEY, PARAM, MASTER, STATE, CODE, TILE, True)
        else:
            _update(job, verdict, row, first, left, STEP, KEY, PARAM, MASTER, STATE, CODE, TILE, False)


@triton.jit
def _number(pointer, CODE: tl.constexpr):
    return tl.load(pointer).to(tl.float64 if CODE == FLOAT64 else tl.float32)


@triton.jit
def _divide(a, b, CODE: tl.constexpr):
    return a / b if CODE == FLOAT64 else tl.div_rn(a, b)


@triton.jit
def _sqrt(values, CODE: tl.constexpr):
    return tl.sqrt(values) if CODE == FLOAT64 else tl.sqrt_rn(values)


@triton.jit
def _update(
    job,
    verdict,
    row,
    first,
    left,
    STEP: tl.constexpr,
    KEY: tl.constexpr,
    PARAM: tl.constexpr,
    MASTER: tl.constexpr,
    STATE: tl.constexpr,
    CODE: tl.constexpr,
    TILE: tl.constexpr,
    FAST: tl.constexpr,
):
    at, param, master = tl.arange(0, TILE), tl.load(job), tl.load(job + 2)
    stored = load(param, first, at, left, PARAM, FAST)
    grad = load(tl.load(job + 1), first, at, left, CODE, FAST)
    weight = widen(stored, PARAM)
    noise = draw(tl.load(row + KEY), tl.load(job + (5 + MAX_STATE_COUNT)), first, at)  # Compiled away if unused.
    if PARAM < FLOAT32:
        precise = load_master(master, first, at, left, weight, PARAM, MASTER, FAST)
        weight = tl.where(narrow(precise, PARAM) == stored, precise, weight)
    weight = STEP(job, verdict, row, first, at, left, weight, grad, noise, STATE, CODE, FAST)
    if PARAM < FLOAT32:
        weight = store_master(master, first, at, left, weight, noise, PARAM, MASTER, FAST)
    store(param, first, at, left, narrow(weight, PARAM), PARAM, FAST)


@triton.jit
def _scaled(grad, weight, verdict, row, CODE: tl.constexpr):
    """The gradient divided, clipped and decayed. The rules call this after their loads, so that those overlap."""
    sign, l2 = _number(row, CODE), _number(row + 1, CODE)
    grad = _divide(grad, _number(verdict + DIVISOR, CODE), CODE) * (_number(verdict + CLIP, CODE) * sign)
    return tl.where(l2 != 0, grad + weight * l2, grad)


@triton.jit
def _state_table(job, K: tl.constexpr):
    """The address of the piece in state table K, or 0 if its row doesn't use that table."""
    return tl.load(job + (3 + K))


@triton.jit
def _load_state(job, K: tl.constexpr, SIGNED: tl.constexpr, first, at, left, STATE: tl.constexpr, FAST: tl.constexpr):
    gap = tl.load(job + (4 + MAX_STATE_COUNT))
    return load_moment(_state_table(job, K), gap, first, at, left, SIGNED, STATE, FAST)


@triton.jit
def _store_state(
    job, K: tl.constexpr, SIGNED: tl.constexpr, first, at, left, values, noise, STATE: tl.constexpr, FAST: tl.constexpr
):
    gap, random = tl.load(job + (4 + MAX_STATE_COUNT)), (noise >> (0 if K % 2 else 16)) & 0xFFFF
    store_moment(_state_table(job, K), gap, first, at, left, values, random, SIGNED, STATE, FAST)


# A rule's step loads its state and its row's numbers, calls `_scaled` on the gradient, stores the new state, and
# returns the new weights. triton_launch.py finds it by the rule's name.


@triton.jit
def adam_step(
    job, verdict, row, first, at, left, weight, grad, noise, STATE: tl.constexpr, CODE: tl.constexpr, FAST: tl.constexpr
):
    mean = _load_state(job, 0, True, first, at, left, STATE, FAST)
    square = _load_state(job, 1, False, first, at, left, STATE, FAST)
    keep, blend, beta2 = _number(row + 2, CODE), _number(row + 3, CODE), _number(row + 4, CODE)
    one_minus_beta2, correction = _number(row + 5, CODE), _number(row + 6, CODE)
    eps, step_size = _number(row + 7, CODE), _number(row + 8, CODE)
    grad = _scaled(grad, weight, verdict, row, CODE)
    mean = tl.where(blend < 0.5, mean, grad) + (grad - mean) * tl.where(blend < 0.5, blend, blend - 1)
    square = square * beta2 + (grad * one_minus_beta2) * grad
    _store_state(job, 0, True, first, at, left, mean, noise, STATE, FAST)
    _store_state(job, 1, False, first, at, left, square, noise, STATE, FAST)
    root = _sqrt(square, CODE)
    return tl.where(step_size == 0, weight, weight * keep - _divide(mean * step_size, root * correction + eps, CODE))


@triton.jit
def sgd_step(
    job, verdict, row, first, at, left, weight, grad, noise, STATE: tl.constexpr, CODE: tl.constexpr, FAST: tl.constexpr
):
    velocities, momentum, lr = _state_table(job, 0), _number(row + 2, CODE), _number(row + 6, CODE)
    one_minus_dampening = _number(row + 3, CODE)
    nesterov, first_step = _number(row + 4, CODE) != 0, _number(row + 5, CODE) != 0
    if velocities != 0:
        velocity = _load_state(job, 0, True, first, at, left, STATE, FAST)
        grad = _scaled(grad, weight, verdict, row, CODE)
        velocity = tl.where(first_step, grad, velocity * momentum + grad * one_minus_dampening)
        _store_state(job, 0, True, first, at, left, velocity, noise, STATE, FAST)
        grad = tl.where(nesterov, grad + velocity * momentum, velocity)
    else:
        grad = _scaled(grad, weight, verdict, row, CODE)
    return tl.where(lr == 0, weight, weight - grad * lr)
