"""What a transport is, and the queue that bounds how many chunks are in flight.

A chunk has one lane for each rank, `widths[r]` elements long. In a *scatter* every rank fills all lanes, and rank
r receives everyone's lane r. In a *gather* rank r fills lane r, and everyone receives all lanes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]

# Writes to, or reads from, a flat buffer, given where each lane or row starts in it. A negative start means
# "not in the buffer": a lane that need not be filled, or this rank's own data, to be read where it lies.
Visitor = Callable[[torch.Tensor, Indices], None]

IN_FLIGHT = 4


@dataclass
class Transfer:
    """One chunk on its way."""

    buffer: torch.Tensor
    starts: Indices
    is_done: Callable[[], bool] = lambda: True
    wait: Callable[[], None] = lambda: None
    release: Callable[[], None] = lambda: None
    borrows: bool = False  # The receiver reads its own row from the source, so it must do so at once.


class Transport(Protocol):
    """Moves chunks. All ranks start the same chunks in the same order, at most IN_FLIGHT unreleased at a time."""

    name: str
    chunk_bytes: int

    def scatter(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer: ...

    def gather(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer: ...


class Alone:
    """The transport of a single rank: nothing moves."""

    name = "none"

    def __init__(self, device: torch.device) -> None:
        self.chunk_bytes = 4 * 2**20 if device.type == "cpu" else 64 * 2**20
        self._device = device

    def scatter(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        return Transfer(torch.empty(0, dtype=dtype, device=self._device), np.array([-1]), borrows=True)

    gather = scatter


class Pipeline:
    """Transfers in flight, oldest first, each with the function that takes its result."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Transfer, Visitor]] = deque()

    def submit(self, start: Callable[[], Transfer], receive: Visitor) -> None:
        """Start a transfer as soon as there is room for it."""
        self._take(keep=IN_FLIGHT - 1)
        transfer = start()
        self._queue.append((transfer, receive))
        self._take(keep=0 if transfer.borrows else IN_FLIGHT)

    def drain(self) -> None:
        self._take(keep=0)

    def _take(self, keep: int) -> None:
        while self._queue and (len(self._queue) > keep or self._queue[0][0].is_done()):
            transfer, receive = self._queue.popleft()
            transfer.wait()
            receive(transfer.buffer, transfer.starts)
            transfer.release()


def lane_offsets(widths: Indices) -> Indices:
    """Where each lane starts when they lie end to end."""
    return widths.cumsum() - widths


def only(position: int, size: int, start: int) -> Indices:
    """Lane starts that name one lane."""
    starts = np.full(size, -1, dtype=np.int64)
    starts[position] = start
    return starts
