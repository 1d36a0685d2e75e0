"""Counting what a rank sends."""

from __future__ import annotations

from dataclasses import dataclass

from zerorng._sharding.plan import Chunk


@dataclass
class Traffic:
    """Payload since the last step. A chunk's size is W times its widest lane, which is what the limit bounds."""

    position: int
    gradient_bytes: int = 0
    parameter_bytes: int = 0
    chunks: int = 0
    largest_chunk_bytes: int = 0

    def scattered(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.gradient_bytes += (chunk.numel - chunk.widths.item(self.position)) * chunk.sum_dtype.itemsize
            self._count(chunk, chunk.sum_dtype.itemsize)

    def gathered(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.parameter_bytes += chunk.widths.item(self.position) * (len(chunk.widths) - 1) * chunk.dtype.itemsize
            self._count(chunk, chunk.dtype.itemsize)

    def _count(self, chunk: Chunk, itemsize: int) -> None:
        if len(chunk.widths) > 1:
            self.chunks += 1
            self.largest_chunk_bytes = max(self.largest_chunk_bytes, chunk.widest * len(chunk.widths) * itemsize)
