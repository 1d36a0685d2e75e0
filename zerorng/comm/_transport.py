"""What a transport is, and that of a single rank.

A chunk has one lane for each rank. In a *reduce-scatter* every rank fills all lanes, and rank r adds up everyone's
lane r. In an *all-gather* rank r fills lane r, and everyone receives all lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from zerorng import _ops

Indices = NDArray[np.int64]


class Lanes(Protocol):
    """A chunk, as a transport sees it. Parameters travel as `dtype`, and gradients as `sum_dtype`."""

    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def sum_dtype(self) -> torch.dtype: ...
    @property
    def widths(self) -> Indices: ...
    @property
    def pieces(self) -> Indices: ...
    def pieces_of(self, position: int) -> Indices: ...


class Transport(Protocol):
    """All ranks give it the same chunks in the same order, none of them empty. At most IN_FLIGHT are on their way."""

    name: str
    chunk_bytes: int

    def reduce_scatter(self, chunks: Sequence[Lanes], source: _ops.TensorTable, sums: _ops.Sums) -> None:
        """Start these chunks. `source` is not read after the call, and `sums` is complete after `drain`."""

    def drain(self) -> None:
        """Finish the chunks in flight."""

    def all_gather(self, chunks: Sequence[Lanes], table: _ops.TensorTable, update: _ops.Update | None) -> None:
        """Apply `update` to this rank's lanes, each just before it is sent, and write the other lanes to `table`."""


class Alone:
    """The transport of a single rank: nothing moves, so chunks only set how long a small gradient waits."""

    name = "none"

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._no_buffer = {dtype: torch.empty(0, dtype=dtype, device=device) for dtype in (torch.float, torch.double)}
        self._own_row = np.array([-1])

    def reduce_scatter(self, chunks: Sequence[Lanes], source: _ops.TensorTable, sums: _ops.Sums) -> None:
        for chunk in chunks:
            sums.add(chunk.pieces, self._no_buffer[chunk.sum_dtype], self._own_row, source)

    def drain(self) -> None:
        pass

    def all_gather(self, chunks: Sequence[Lanes], table: _ops.TensorTable, update: _ops.Update | None) -> None:
        if update is not None and chunks:
            update.apply(np.concatenate([chunk.pieces for chunk in chunks]))
