"""Sums of squares that do not depend on how the work was divided.

Each block of a parameter is squared and summed in float64, in one fixed order. Block sums are then added as integers,
which is exact, so ranks, pieces and threads may take blocks in any order.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from zerorng._ops.tables import Int64s, exact_device, upload

BLOCK_NUMEL = 128

# Limb k counts units of 2**(32 k - 1074), and its upper half takes the carries of 2**32 blocks. Two more words count
# infinite and NaN blocks. kernels/spans.h has the same layout.
LIMBS = 66
INF_WORD, NAN_WORD, WORDS = LIMBS, LIMBS + 1, LIMBS + 2

Total = int | float  # An exact sum in units of 2**-1074, or inf, or nan.


class Squares:
    """Exact sums of squares, one in each of `rows`, on a device.

    `Sums.add` adds parameter i to row `row_of[i]`: to none if that is negative, to row 0 if `row_of` is unset.
    """

    def __init__(self, rows: int, device: torch.device, row_of: Int64s | None = None) -> None:
        self.device = exact_device(device)
        self.words = torch.zeros(rows, WORDS, dtype=torch.int64, device=self.device)
        self.row_of = row_of

    def clear(self) -> None:
        """Set every row to zero."""
        self.words.zero_()

    def folded(self, rows: int, into: Int64s) -> Squares:
        """These sums in fewer rows: row k is added to row `into[k]`."""
        fewer = Squares(rows, self.device)
        fewer.words.index_add_(0, upload(into, self.device), self.words)
        return fewer

    def totals(self) -> list[Total]:
        """Each row's total. On an accelerator this waits for the stream."""
        return totals_of(self.words.cpu().numpy())


def totals_of(words: Int64s) -> list[Total]:
    """The sum in each row of words, in units of 2**-1074; inf or nan if a block's was."""
    # Limbs overlap their neighbours, but every second one laid end to end is a plain little-endian integer.
    even, odd = (words[:, parity:LIMBS:2].astype("<u8").tobytes() for parity in (0, 1))
    size = LIMBS // 2 * 8
    totals: list[Total] = [
        int.from_bytes(even[at : at + size], "little") + (int.from_bytes(odd[at : at + size], "little") << 32)
        for at in range(0, len(even), size)
    ]
    for row in np.flatnonzero(words[:, INF_WORD] | words[:, NAN_WORD]):
        totals[row] = math.nan if words[row, NAN_WORD] else math.inf
    return totals


def make_room(words: torch.Tensor) -> None:
    """Move each limb's carries to the next one, in a flat row. The sum stays, and can be added to many others."""
    carries = (words[: LIMBS - 1] >> 32) & 0xFFFFFFFF
    words[: LIMBS - 1] &= 0xFFFFFFFF
    words[1:LIMBS] += carries


def add_totals(a: Total, b: Total) -> Total:
    """The sum of two totals; nan wins over inf."""
    if isinstance(a, float) == isinstance(b, float):
        return a + b
    return a if isinstance(a, float) else b


def sqrt_total(total: Total) -> float:
    """The correctly rounded square root of a total, which may itself be too large for a float."""
    if isinstance(total, float):
        return total
    root = math.isqrt(total << 256)
    return (root | (root * root != total << 256)) / (1 << (537 + 128))
