"""Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") in plain torch, on any device.

A key is four 32-bit words: Philox's own key, then the upper half of its counter. The lower half numbers the blocks of
four words, so word `position` of a key's sequence is word `position % 4` of block `position // 4`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def blocks(key: Sequence[int], indices: Tensor) -> Tensor:
    """The four words, as int64 along a new last dimension, of the block at each of the int64 `indices`."""
    k0, k1, high2, high3 = key
    x0, x1 = indices & _WORD, (indices >> 32) & _WORD
    x2, x3 = torch.full_like(indices, high2), torch.full_like(indices, high3)
    for _ in range(10):
        # A product may wrap into the sign bit; all of its 64 bits are still right. Bits above a word are dropped late.
        left, right = x0 * _MULTIPLIERS[0], x2 * _MULTIPLIERS[1]
        x0 = (right >> 32).bitwise_xor_(x1).bitwise_xor_(k0).bitwise_and_(_WORD)
        x2 = (left >> 32).bitwise_xor_(x3).bitwise_xor_(k1).bitwise_and_(_WORD)
        x1, x3 = right, left
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return torch.stack([x0, x1, x2, x3], -1).bitwise_and_(_WORD)


def words(key: Sequence[int], starts: Tensor, count: int) -> Tensor:
    """A row of `count` consecutive words from each position in `starts`."""
    starts = starts[:, None]
    covering = blocks(key, starts // 4 + torch.arange((count + 6) // 4, device=starts.device)).flatten(1)
    return covering.gather(1, starts % 4 + torch.arange(count, device=starts.device))
