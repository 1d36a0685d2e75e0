"""Chunks over torch.distributed: between accelerators, and between CPU ranks that have no native link."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.distributed as dist

from zerorng import _ops
from zerorng._compat.distributed import all_gather_single, reduce_scatter_single
from zerorng._plan.chunks import Chunk
from zerorng.comm._control.channel import Channel
from zerorng.comm._groups import finish, private_group
from zerorng.comm._transports.base import Handle

# Writes to, or reads from, a flat buffer, given where each segment or row starts in it. A negative start means that it
# is not in the buffer.
Visitor = Callable[[torch.Tensor, _ops.Int64s], None]

_MOST_PADDING = 1.25


@dataclass
class Transfer:
    """One chunk on its way. `buffer` is a typed view of `memory`."""

    work: dist.Work
    memory: torch.Tensor
    buffer: torch.Tensor
    starts: _ops.Int64s
    what: str


class ProcessGroupTransport:
    """The transport over a torch process group, and the reference for every feature.

    It sends each segment straight to its rank, by all-to-all: the fewest bytes, and the owner adds in rank order.
    On an accelerator, chunks whose segments are nearly even use the backend's own all-gather (`backend_gather`) and,
    unless the run must be deterministic, its reduce-scatter (`backend_scatter`), which adds in an order of its own.
    """

    name = "process_group"

    def __init__(
        self, channel: Channel, device: torch.device, chunk_bytes: int, *, backend_scatter: bool, backend_gather: bool
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self._channel, self._device = channel, device
        self._backend_scatter, self._backend_gather = backend_scatter, backend_gather
        self._spare: list[torch.Tensor] = []
        self._in_flight: deque[tuple[Transfer, Visitor]] = deque()
        self._group = partial(private_group, channel, device)  # Asked each time, since it raises after a failure.
        self._group()

    def reduce_scatter(self, chunks: Sequence[Chunk], source: _ops.TensorTable, sums: _ops.Sums) -> None:
        for chunk in chunks:
            self._finish(keep=_ops.IN_FLIGHT - 1)
            transfer = self._scatter(chunk.widths, chunk.sum_dtype, partial(_ops.pack, source, chunk.pieces))
            self._in_flight.append((transfer, partial(sums.add, chunk.pieces_of(self._channel.group_rank))))
        self._finish(keep=_ops.IN_FLIGHT)

    def drain(self) -> None:
        self._finish(keep=0)

    def all_gather(self, chunks: Sequence[Chunk], table: _ops.TensorTable, update: _ops.Update | None) -> Handle:
        for chunk in chunks:
            self._finish(keep=_ops.IN_FLIGHT - 1)
            own = chunk.pieces_of(self._channel.group_rank)
            if update is not None:
                update.apply(own)
            transfer = self._gather(chunk.widths, chunk.dtype, partial(_ops.pack, table, own))
            self._in_flight.append((transfer, partial(_ops.unpack, table, chunk.pieces)))
        return Handle(self.drain)

    def _finish(self, keep: int) -> None:
        """Take the results that have come, oldest first, and wait for more until only `keep` are in flight."""
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][0].work.is_completed()):
            transfer, receive = self._in_flight.popleft()
            finish(transfer.work, self._device, self._channel, transfer.what)
            receive(transfer.buffer, transfer.starts)
            self._release(transfer.memory)

    def _scatter(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        if self._backend_scatter and _nearly_even(widths):
            return self._reduce_scatter(widths, dtype, fill)
        me, size = self._channel.group_rank, self._channel.size
        sent, received = _without(widths, me), _without(np.full(size, widths[me]), me)
        inbox, own = int(sent.sum()), int(sent.sum() + received.sum())  # The buffer: outbox, inbox, own segment.
        memory, buffer = self._lease(own + int(widths[me]), dtype)
        segments, rows = _offsets(sent), inbox + _offsets(received)
        segments[me] = rows[me] = own
        fill(buffer, segments)
        work = self._all_to_all(buffer[inbox:own], buffer[:inbox], received, sent)
        return Transfer(work, memory, buffer, rows, "a chunk of gradients")

    def _gather(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        if self._backend_gather and _nearly_even(widths):
            return self._all_gather(widths, dtype, fill)
        me, size = self._channel.group_rank, self._channel.size
        width = int(widths[me])
        sent, received = _without(np.full(size, width), me), _without(widths, me)
        inbox = int(sent.sum())
        memory, buffer = self._lease(inbox + int(received.sum()), dtype)
        fill(buffer, _only(me, size, 0))
        if size > 2:
            buffer[width:inbox].view(size - 2, width).copy_(buffer[:width])
        segments = inbox + _offsets(received)
        segments[me] = -1
        work = self._all_to_all(buffer[inbox:], buffer[:inbox], received, sent)
        return Transfer(work, memory, buffer, segments, "a chunk of parameters")

    def _reduce_scatter(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        size, width = self._channel.size, int(widths.max())
        memory, buffer = self._lease((size + 1) * width, dtype)
        outbox, inbox = buffer.split([size * width, width])
        if widths.min() < width:
            outbox.zero_()
        fill(buffer, np.arange(size) * width)
        work = reduce_scatter_single(inbox, outbox, self._group())
        return Transfer(work, memory, buffer, np.array([size * width]), "a chunk of gradients")

    def _all_gather(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        me, size, width = self._channel.group_rank, self._channel.size, int(widths.max())
        memory, buffer = self._lease((size + 1) * width, dtype)
        inbox, outbox = buffer.split([size * width, width])
        fill(buffer, _only(me, size, size * width))
        segments = np.arange(size) * width
        segments[me] = -1
        work = all_gather_single(inbox, outbox, self._group())
        return Transfer(work, memory, buffer, segments, "a chunk of parameters")

    def _all_to_all(
        self, inbox: torch.Tensor, outbox: torch.Tensor, received: _ops.Int64s, sent: _ops.Int64s
    ) -> dist.Work:
        sizes = received.tolist(), sent.tolist()
        return cast(dist.Work, dist.all_to_all_single(inbox, outbox, *sizes, group=self._group(), async_op=True))

    def _lease(self, numel: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Memory that nothing else touches until its transfer is released, and a typed view of it."""
        needed = numel * dtype.itemsize
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < needed:
            rounded = min(1 << needed.bit_length(), 2 * self.chunk_bytes)
            with torch.inference_mode(False):
                memory = torch.empty(max(needed, rounded), dtype=torch.uint8, device=self._device)
        if self._device.type != "cpu":
            # Gradients and parameters use it on different streams, and it may be dropped with work still queued.
            memory.record_stream(torch.accelerator.current_stream(self._device))
        return memory, memory[:needed].view(dtype)

    def _release(self, memory: torch.Tensor) -> None:
        self._spare.append(memory)


def _offsets(widths: _ops.Int64s) -> _ops.Int64s:
    """Where each segment starts when they lie end to end."""
    return widths.cumsum() - widths


def _only(group_rank: int, size: int, start: int) -> _ops.Int64s:
    """Segment starts that name one segment."""
    return np.where(np.arange(size) == group_rank, start, -1)


def _without(widths: _ops.Int64s, group_rank: int) -> _ops.Int64s:
    return np.where(np.arange(len(widths)) == group_rank, 0, widths)


def _nearly_even(widths: _ops.Int64s) -> bool:
    return bool(0 < widths.max() * len(widths) <= _MOST_PADDING * widths.sum())
