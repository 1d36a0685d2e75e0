"""What a transport is, and that of a single rank.

A chunk has one segment for each rank. In a *reduce-scatter* every rank fills all segments, and rank r adds up
everyone's segment r. In an *all-gather* rank r fills segment r, and everyone receives all segments.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from zerorng import _ops
from zerorng._plan.chunks import Chunk


class TransportUnavailable(Exception):
    """The reason why a transport can't be used. All ranks raise it, with the same words."""


class Handle(NamedTuple):
    """An all-gather that has been started. After `wait`, the current stream sees its result."""

    wait: Callable[[], None]


class Transport(Protocol):
    """What moves one optimizer's chunks between the replicas.

    All ranks give it the same chunks in the same order, none of them empty. At most IN_FLIGHT are on their way.
    """

    name: str
    chunk_bytes: int

    def gains_by_narrow(self, chunk: Chunk) -> bool:
        """Whether sending a chunk's 16-bit gradients as they are puts fewer bytes on the slowest link."""

    def reduce_scatter(self, chunks: Sequence[Chunk], source: _ops.TensorTable, sums: _ops.Sums, narrow: bool) -> None:
        """Start these chunks. `source` is not read after the call, and `sums` is complete after `drain`.

        With `narrow`, every rank's gradients have their parameters' dtype and travel in it. The sums are the same.
        """

    def drain(self) -> None:
        """Finish the chunks in flight."""

    def all_gather(
        self, chunks: Sequence[Chunk], table: _ops.TensorTable, update: _ops.Update | None, stage: int = 0
    ) -> Handle:
        """Apply `update` to this rank's segments, each just before it is sent, and start to receive the others.

        On return the update is made, or queued on the current stream. Nothing else may use `table`
        or this transport until the handle has been waited for. What is planned for one `stage` is kept for its next.
        """


class Alone:
    """The transport of a single rank: nothing moves, so chunks only set how long a small gradient waits.

    A call that has raised may be repeated, and then skips the kernels that have run. Each is noted on the line that
    calls it, so only a signal's handler could come between the two: see `undisturbed`.
    """

    name = "none"

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self.chunk_bytes = chunk_bytes
        self._no_buffer = {dtype: torch.empty(0, dtype=dtype, device=device) for dtype in (torch.float, torch.double)}
        self._own_row = np.array([-1])
        self._has_native_kernels = device.type == "cpu" and _ops.native_available()
        self._work: Callable[[], object] = lambda: None  # A weak reference to the latest sums or update.
        self._done: dict[Chunk | None, object] = {}

    def gains_by_narrow(self, chunk: Chunk) -> bool:
        return False

    def reduce_scatter(self, chunks: Sequence[Chunk], source: _ops.TensorTable, sums: _ops.Sums, narrow: bool) -> None:
        add: Callable[..., object] = sums.add
        if self._work() is not sums:
            self._work, self._done = weakref.ref(sums), {}
        for chunk in chunks:
            if chunk not in self._done:
                self._done[chunk] = add(chunk.pieces, self._no_buffer[chunk.sum_dtype], self._own_row, source)

    def drain(self) -> None:
        pass

    def all_gather(
        self, chunks: Sequence[Chunk], table: _ops.TensorTable, update: _ops.Update | None, stage: int = 0
    ) -> Handle:
        if update is None or not chunks:
            return Handle(self.drain)
        pieces = np.concatenate([chunk.pieces for chunk in chunks])
        if self._work() is not update:
            self._work, self._done = weakref.ref(update), {}
        elif not self._done and not self._has_native_kernels:  # Only those write all or nothing.
            raise RuntimeError("The update has stopped at an unknown element.")
        if not self._done:
            apply: Callable[..., object] = update.apply
            self._done[None] = apply(pieces)
        return Handle(self.drain)
