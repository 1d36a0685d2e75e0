"""Compact state in Triton, a tile at a time. compact.py defines the formats."""

# Triton reads annotations as its own types, so only constexpr arguments have one.
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from zerorng._ops import compact
from zerorng._ops.triton_tiles import BFLOAT16, BLOCK_NUMEL, INT8, INT16, UINT8, load, narrow, store, widen


def _signed(word):
    return tl.constexpr(word - (word >> 31 << 32))


GOLDEN, FIRST_MIXER, SECOND_MIXER = map(_signed, (compact.GOLDEN, *compact.MIXERS))
MAGNITUDE, QUIET_NAN, CODE_SHIFT = map(tl.constexpr, (compact.MAGNITUDE, compact.QUIET_NAN, compact.CODE_SHIFT))


@triton.jit
def _mix(words):
    words = (words ^ ((words >> 16) & 0xFFFF)) * FIRST_MIXER
    words = (words ^ ((words >> 15) & 0x1FFFF)) * SECOND_MIXER
    return words ^ ((words >> 16) & 0xFFFF)


@triton.jit
def draw(key, place, first, at):
    """32 random bits an element. `place` has the parameter's index above the low 32 bits of the piece's start."""
    origin = _mix(key.to(tl.int32) + (place >> 32).to(tl.int32) * GOLDEN)
    return _mix(origin + (place + first).to(tl.int32) + at)


@triton.jit
def _bases(table, gap, first, left, TILE: tl.constexpr):
    """Pointers to a tile's bases, and which of them exist."""
    blocks = tl.arange(0, TILE // BLOCK_NUMEL)
    return (table + gap).to(tl.pointer_type(tl.int16)) + first // BLOCK_NUMEL + blocks, blocks * BLOCK_NUMEL < left


@triton.jit
def load_moment(table, gap, first, at, left, SIGNED: tl.constexpr, STATE: tl.constexpr, FAST: tl.constexpr):
    stored = load(table, first, at, left, STATE, FAST)
    if STATE == UINT8:
        TILE: tl.constexpr = at.shape[0]
        pointers, exist = _bases(table, gap, first, left, TILE)
        bases = tl.load(pointers, mask=exist, other=0).to(tl.int32)
        words = tl.reshape(stored.to(tl.int32), (TILE // BLOCK_NUMEL, BLOCK_NUMEL))
        levels = words & (127 if SIGNED else 255)
        bits = tl.where(levels == 0, 0, levels + bases[:, None]) << CODE_SHIFT
        if SIGNED:
            bits |= (words >> 7) << 31
        values = tl.reshape(bits, (TILE,)).to(tl.float32, bitcast=True)
    else:
        values = widen(stored, STATE)
    return values


@triton.jit
def store_moment(
    table, gap, first, at, left, values, random, SIGNED: tl.constexpr, STATE: tl.constexpr, FAST: tl.constexpr
):
    """`random` has 16 bits."""
    if STATE == UINT8:
        TILE: tl.constexpr = at.shape[0]
        bits = values.to(tl.int32, bitcast=True)
        rounded = (tl.minimum(bits & MAGNITUDE, QUIET_NAN) + ((random << 4) | 8)) >> CODE_SHIFT
        blocks = tl.reshape(tl.where(at < left, rounded, 0), (TILE // BLOCK_NUMEL, BLOCK_NUMEL))
        bases = tl.maximum(tl.max(blocks, 1) - (127 if SIGNED else 255), 0)
        codes = tl.reshape(tl.maximum(blocks - bases[:, None], 0), (TILE,))
        if SIGNED:
            codes = tl.where((codes > 0) & (bits < 0), codes | 128, codes)
        else:
            codes = tl.maximum(codes, tl.minimum(rounded, 1))
        pointers, exist = _bases(table, gap, first, left, TILE)
        tl.debug_barrier()  # Other threads may not have read these bases yet.
        tl.store(pointers, bases.to(tl.int16), mask=exist)
        stored = codes.to(tl.int8)
    elif STATE == BFLOAT16:
        bits = values.to(tl.int32, bitcast=True)
        stored = (((bits >> 16) & 0x8000) | ((tl.minimum(bits & MAGNITUDE, QUIET_NAN) + random) >> 16)).to(tl.int16)
    else:
        stored = values
    store(table, first, at, left, stored, STATE, FAST)


@triton.jit
def load_master(master, first, at, left, weight, PARAM: tl.constexpr, MASTER: tl.constexpr, FAST: tl.constexpr):
    """It has yet to be checked against the widened `weight`."""
    precise = load(master, first, at, left, MASTER, FAST)
    if MASTER >= INT16:
        DROPPED: tl.constexpr = 0 if MASTER == INT16 else 8 if PARAM == BFLOAT16 else 5
        precise = (weight.to(tl.int32, bitcast=True) + (precise.to(tl.int32) << DROPPED)).to(tl.float32, bitcast=True)
    return precise


@triton.jit
def store_master(master, first, at, left, weight, noise, PARAM: tl.constexpr, MASTER: tl.constexpr, FAST: tl.constexpr):
    """Returns the master as it was stored."""
    if MASTER >= INT16:
        LACKING: tl.constexpr = 16 if PARAM == BFLOAT16 else 13
        DROPPED: tl.constexpr = 0 if MASTER == INT16 else LACKING - 8
        UNIT: tl.constexpr = 1 << DROPPED
        MOST: tl.constexpr = 127 if MASTER == INT8 else 32767
        bits = (weight.to(tl.int32, bitcast=True) + ((noise >> 16) & (UNIT - 1))) & -UNIT
        is_tie = (bits & ((1 << LACKING) - 1)) == (1 << (LACKING - 1))
        bits = tl.where(is_tie, bits + (noise & 1) * (2 * UNIT) - UNIT, bits)
        weight = tl.where(weight != weight, weight, bits.to(tl.float32, bitcast=True))
        gap = (bits - widen(narrow(weight, PARAM), PARAM).to(tl.int32, bitcast=True)) >> DROPPED
        rest = tl.where(weight != weight, 0, tl.minimum(tl.maximum(gap, -MOST), MOST))
        store(master, first, at, left, rest.to(tl.int8 if MASTER == INT8 else tl.int16), MASTER, FAST)
    else:
        store(master, first, at, left, weight, MASTER, FAST)
    return weight
