"""Counting what a rank sends."""

from __future__ import annotations

from dataclasses import dataclass

from zerorng.comm._transport import Indices


@dataclass
class Traffic:
    """Payload since the last step. A chunk's size is W times its widest lane, which is what the limit bounds."""

    position: int
    gradient_bytes: int = 0
    parameter_bytes: int = 0
    chunks: int = 0
    largest_chunk_bytes: int = 0

    def scattered(self, widths: Indices, itemsize: int) -> None:
        self.gradient_bytes += int(widths.sum() - widths[self.position]) * itemsize
        self._count(widths, itemsize)

    def gathered(self, widths: Indices, itemsize: int) -> None:
        self.parameter_bytes += int(widths[self.position]) * (len(widths) - 1) * itemsize
        self._count(widths, itemsize)

    def _count(self, widths: Indices, itemsize: int) -> None:
        if len(widths) > 1:
            self.chunks += 1
            self.largest_chunk_bytes = max(self.largest_chunk_bytes, int(widths.max()) * len(widths) * itemsize)
