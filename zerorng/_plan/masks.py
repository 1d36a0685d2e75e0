"""Sets of parameters as the bits of an integer, which is how ranks tell each other about them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


def to_mask(indices: Iterable[int], size: int) -> int:
    flags = np.zeros(size, dtype=bool)
    flags[list(indices)] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def to_flags(mask: int, size: int) -> Flags:
    data = np.frombuffer(mask.to_bytes(-(-size // 8), "little"), dtype=np.uint8)
    return np.unpackbits(data, count=size, bitorder="little").view(bool)


def where(flags: Flags) -> list[int]:
    """The indices that are set."""
    return list(np.flatnonzero(flags).tolist())
