"""What the Triton kernels share: finding a program's tile, reading and writing it, and adding its squares exactly.

A launch gets a table of `count` jobs, one a piece, of JOB_WORDS int64 each; words that all jobs share follow it. Each
program works on one tile of one job. A *fast* tile is whole and aligned to 16 bytes, so it needs no mask and moves in
vectors. Tensors arrive as addresses and dtype codes, so one compiled kernel serves any list of them.
"""

# Triton reads annotations as its own types, so only constexpr arguments have one.
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from zerorng._ops import rules, squares, tables, verdict

# A job is (first tile, numel, aligned, the kernel's own words...). The update has the most: six, and its state.
ARGUMENTS = tl.constexpr(3)
MAX_STATE_COUNT = tl.constexpr(rules.MAX_STATE_COUNT)
JOB_WORDS = tl.constexpr(ARGUMENTS.value + 6 + rules.MAX_STATE_COUNT)

EMPTY = tl.constexpr(tables.EMPTY)
FLOAT16 = tl.constexpr(tables.FLOAT16)
BFLOAT16 = tl.constexpr(tables.BFLOAT16)
FLOAT32 = tl.constexpr(tables.FLOAT32)
FLOAT64 = tl.constexpr(tables.FLOAT64)
INT16 = tl.constexpr(tables.INT16)
INT8 = tl.constexpr(tables.INT8)
UINT8 = tl.constexpr(tables.UINT8)
BLOCK_NUMEL = tl.constexpr(squares.BLOCK_NUMEL)
INF_WORD = tl.constexpr(squares.INF_WORD)
NAN_WORD = tl.constexpr(squares.NAN_WORD)
LIMBS = tl.constexpr(squares.LIMBS)
WORDS = tl.constexpr(squares.WORDS)
DIVISOR = tl.constexpr(verdict.DIVISOR)
CLIP = tl.constexpr(verdict.CLIP)
SKIPPED = tl.constexpr(verdict.SKIPPED)
SKIPS = tl.constexpr(verdict.SKIPS)
BEHIND = tl.constexpr(verdict.BEHIND)
NORM = tl.constexpr(verdict.NORM)


@triton.jit
def find_tile(jobs, count, TILE: tl.constexpr):
    """This program's job's own words, its first element, the elements left from there, and whether it is fast."""
    tile = tl.program_id(0)
    low = count * 0
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(jobs + middle * JOB_WORDS) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    job = jobs + low * JOB_WORDS
    first = (tile - tl.load(job)) * TILE
    left = tl.minimum(tl.load(job + 1) - first, TILE).to(tl.int32)
    return job + ARGUMENTS, first, left, (left == TILE) & (tl.load(job + 2) != 0)


@triton.jit
def _pointer(address, first, CODE: tl.constexpr, FAST: tl.constexpr):
    if CODE == FLOAT64:
        pointer = (address + first * 8).to(tl.pointer_type(tl.float64))
    elif CODE == FLOAT32:
        pointer = (address + first * 4).to(tl.pointer_type(tl.float32))
    elif CODE >= INT8:
        pointer = (address + first).to(tl.pointer_type(tl.int8))
    else:
        pointer = (address + first * 2).to(tl.pointer_type(tl.int16))
    if FAST:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def load(address, first, at, left, CODE: tl.constexpr, FAST: tl.constexpr):
    """The elements `first + at`, and zeros past the end. 16-bit floats come as their bits."""
    pointers = _pointer(address, first, CODE, FAST) + at
    return tl.load(pointers) if FAST else tl.load(pointers, mask=at < left, other=0)


@triton.jit
def store(address, first, at, left, values, CODE: tl.constexpr, FAST: tl.constexpr):
    pointers = _pointer(address, first, CODE, FAST) + at
    if FAST:
        tl.store(pointers, values)
    else:
        tl.store(pointers, values, mask=at < left)


@triton.jit
def widen(stored, CODE: tl.constexpr):
    if CODE == FLOAT16:
        values = stored.to(tl.float16, bitcast=True).to(tl.float32)
    elif CODE == BFLOAT16:
        values = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = stored
    return values


@triton.jit
def narrow(values, CODE: tl.constexpr):
    if CODE == FLOAT16:
        stored = values.to(tl.float16).to(tl.int16, bitcast=True)
    elif CODE == BFLOAT16:  # In integers, which round alike on a GPU and in the interpreter.
        bits = values.to(tl.int32, bitcast=True)
        stored = tl.where(values != values, -1, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)
    else:
        stored = values
    return stored


@triton.jit
def negative_zeros(at, CODE: tl.constexpr):
    """Built from bits, because Triton drops the sign of the literal."""
    if CODE == FLOAT64:
        zeros = (tl.full(at.shape, 1, tl.int64) << 63).to(tl.float64, bitcast=True)
    elif CODE == FLOAT32:
        zeros = (tl.full(at.shape, 1, tl.int32) << 31).to(tl.float32, bitcast=True)
    else:
        zeros = tl.full(at.shape, -32768, tl.int16)
    return zeros


@triton.jit
def quartered(TILE: tl.constexpr):
    """A tile's elements as [quarter of a block, block] by 32: then the first two halvings stay within a thread."""
    BLOCKS: tl.constexpr = TILE // BLOCK_NUMEL
    row = tl.arange(0, 4 * BLOCKS)
    return ((row % BLOCKS) * BLOCK_NUMEL + (row // BLOCKS) * 32)[:, None] + tl.arange(0, 32)[None, :]


@triton.jit
def add_squares(address, values, TILE: tl.constexpr):
    """Add a `quartered` tile's squares to the limbs at `address`. Sums of two terms leave Triton no order to choose."""
    BLOCKS: tl.constexpr = TILE // BLOCK_NUMEL
    doubles = values.to(tl.float64)
    sums = tl.sum(tl.sum(tl.reshape(doubles * doubles, (2, 2, BLOCKS, 32)), 0), 0)
    for level in tl.static_range(5):
        sums = tl.sum(tl.reshape(sums, (BLOCKS, 2, 16 >> level)), 1)
    _add_exactly(address.to(tl.pointer_type(tl.int64)), tl.reshape(sums, (BLOCKS,)))


@triton.jit
def _add_exactly(words, sums):
    bits = sums.to(tl.int64, bitcast=True)
    finite = ((bits >> 52) & 0x7FF) != 0x7FF
    position = tl.maximum((bits >> 52) - 1, 0)
    mantissa = bits - (position << 52)
    shift = position & 31
    upper = mantissa >> (32 - shift)
    limb = tl.where(finite, position >> 5, tl.where(sums != sums, NAN_WORD, INF_WORD)).to(tl.int32)
    low = tl.where(finite, (mantissa << shift) & 0xFFFFFFFF, 1)
    middle = tl.where(finite, upper & 0xFFFFFFFF, 0)
    high = tl.where(finite, upper >> 32, 0)

    # All programs add to the same few words, so the blocks near the tile's largest are added up here first.
    base = tl.max(limb, 0) - 1
    if tl.max(((limb < base) & (bits != 0)).to(tl.int32), 0) != 0:
        far = limb < base
        tl.atomic_add(words + limb, low, mask=far & (low != 0), sem="relaxed")
        tl.atomic_add(words + limb + 1, middle, mask=far & (middle != 0), sem="relaxed")
        tl.atomic_add(words + limb + 2, high, mask=far & (high != 0), sem="relaxed")
    window = base + tl.arange(0, 4)
    gap = tl.where(limb < base, -1, window[:, None] - limb)
    near = tl.sum(tl.where(gap == 0, low, tl.where(gap == 1, middle, tl.where(gap == 2, high, 0))), 1)
    tl.atomic_add(words + window, near, mask=near != 0, sem="relaxed")
