"""A shuffle that can be read at any position without being built. Saved runs depend on it, and tests pin it."""

from __future__ import annotations

import hashlib

import numpy as np

_ROUNDS = 12
_MIN_HALF_BITS = 3  # narrower halves mix too slowly


def shuffled(key: str, length: int, start: int, stop: int) -> list[int]:
    """Positions `start` to `stop` of the permutation of `range(length)` that `key` picks.

    A Feistel network permutes the next power of four, and is applied again to whatever lands past `length`.
    """
    half_bits = max(-(-(length - 1).bit_length() // 2), _MIN_HALF_BITS)
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    values = _feistel(np.arange(start, stop, dtype=np.uint64), round_keys, half_bits)
    while (outside := np.flatnonzero(values >= np.uint64(length))).size:
        values[outside] = _feistel(values[outside], round_keys, half_bits)
    return values.tolist()


def _feistel(values: np.ndarray, round_keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64((1 << half_bits) - 1)
    left, right = values >> shift, values & mask
    for round_key in round_keys:
        left, right = right, left ^ (_mix(right + round_key) & mask)
    return (left << shift) | right


def _mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
