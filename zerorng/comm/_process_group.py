"""Chunks over torch.distributed: between accelerators, and between CPU ranks that have no native link."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from zerorng import _ops
from zerorng.comm._channel import Channel
from zerorng.comm._groups import all_gather_single, finish, private_group, reduce_scatter_single
from zerorng.comm._transport import Indices, Lanes

# Writes to, or reads from, a flat buffer, given where each lane or row starts in it. A negative start means that it is
# not in the buffer.
Visitor = Callable[[torch.Tensor, Indices], None]

_MOST_PADDING = 1.25


@dataclass
class Transfer:
    """One chunk on its way. `buffer` is a typed view of `memory`."""

    work: dist.Work
    memory: torch.Tensor
    buffer: torch.Tensor
    starts: Indices
    what: str


class ProcessGroupTransport:
    """Sends each lane straight to its rank, by all-to-all: the fewest bytes, and the owner adds in rank order.

    On an accelerator, chunks whose lanes are nearly even use the backend's own all-gather (`ring_gather`) and,
    unless the run must be deterministic, its reduce-scatter (`ring_scatter`), which adds in an order of its own.
    """

    name = "process_group"

    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        chunk_bytes: int,
        timeout_s: float,
        *,
        ring_scatter: bool,
        ring_gather: bool,
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self._channel, self._device, self._timeout_s = channel, device, timeout_s
        self._ring_scatter, self._ring_gather = ring_scatter, ring_gather
        self._spare: list[torch.Tensor] = []
        self._flying: deque[tuple[Transfer, Visitor]] = deque()
        private_group(channel, device, timeout_s)

    def reduce_scatter(self, chunks: Sequence[Lanes], source: _ops.TensorTable, sums: _ops.Sums) -> None:
        for chunk in chunks:
            self._finish(keep=_ops.IN_FLIGHT - 1)
            transfer = self._scatter(chunk.widths, chunk.sum_dtype, partial(_ops.pack, source, chunk.pieces))
            self._flying.append((transfer, partial(sums.add, chunk.pieces_of(self._channel.position))))
        self._finish(keep=_ops.IN_FLIGHT)

    def drain(self) -> None:
        self._finish(keep=0)

    def all_gather(self, chunks: Sequence[Lanes], table: _ops.TensorTable, update: _ops.Update | None) -> None:
        for chunk in chunks:
            self._finish(keep=_ops.IN_FLIGHT - 1)
            own = chunk.pieces_of(self._channel.position)
            if update is not None:
                update.apply(own)
            transfer = self._gather(chunk.widths, chunk.dtype, partial(_ops.pack, table, own))
            self._flying.append((transfer, partial(_ops.unpack, table, chunk.pieces)))
        self.drain()

    def _finish(self, keep: int) -> None:
        """Take the results that have come, oldest first, and wait for more until only `keep` are in flight."""
        while self._flying and (len(self._flying) > keep or self._flying[0][0].work.is_completed()):
            transfer, receive = self._flying.popleft()
            finish(transfer.work, self._device, self._channel, transfer.what, self._timeout_s)
            receive(transfer.buffer, transfer.starts)
            self._release(transfer.memory)

    def _scatter(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        if self._ring_scatter and _nearly_even(widths):
            return self._reduce_scatter(widths, dtype, fill)
        me, size = self._channel.position, self._channel.size
        sent, received = _without(widths, me), _without(np.full(size, widths[me]), me)
        inbox, own = int(sent.sum()), int(sent.sum() + received.sum())  # The buffer: outbox, inbox, own lane.
        memory, buffer = self._lease(own + int(widths[me]), dtype)
        lanes, rows = _offsets(sent), inbox + _offsets(received)
        lanes[me] = rows[me] = own
        fill(buffer, lanes)
        work = self._all_to_all(buffer[inbox:own], buffer[:inbox], received, sent)
        return Transfer(work, memory, buffer, rows, "a chunk of gradients")

    def _gather(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        if self._ring_gather and _nearly_even(widths):
            return self._all_gather(widths, dtype, fill)
        me, size = self._channel.position, self._channel.size
        width = int(widths[me])
        sent, received = _without(np.full(size, width), me), _without(widths, me)
        inbox = int(sent.sum())
        memory, buffer = self._lease(inbox + int(received.sum()), dtype)
        fill(buffer, _only(me, size, 0))
        if size > 2:
            buffer[width:inbox].view(size - 2, width).copy_(buffer[:width])
        lanes = inbox + _offsets(received)
        lanes[me] = -1
        work = self._all_to_all(buffer[inbox:], buffer[:inbox], received, sent)
        return Transfer(work, memory, buffer, lanes, "a chunk of parameters")

    def _reduce_scatter(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        size, width = self._channel.size, int(widths.max())
        memory, buffer = self._lease((size + 1) * width, dtype)
        outbox, inbox = buffer.split([size * width, width])
        if widths.min() < width:
            outbox.zero_()
        fill(buffer, np.arange(size) * width)
        work = reduce_scatter_single(inbox, outbox, self._group)
        return Transfer(work, memory, buffer, np.array([size * width]), "a chunk of gradients")

    def _all_gather(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        me, size, width = self._channel.position, self._channel.size, int(widths.max())
        memory, buffer = self._lease((size + 1) * width, dtype)
        inbox, outbox = buffer.split([size * width, width])
        fill(buffer, _only(me, size, size * width))
        lanes = np.arange(size) * width
        lanes[me] = -1
        work = all_gather_single(inbox, outbox, self._group)
        return Transfer(work, memory, buffer, lanes, "a chunk of parameters")

    @property
    def _group(self) -> dist.ProcessGroup:
        return private_group(self._channel, self._device, self._timeout_s)

    def _all_to_all(self, inbox: torch.Tensor, outbox: torch.Tensor, received: Indices, sent: Indices) -> dist.Work:
        work: dist.Work = dist.all_to_all_single(
            inbox, outbox, received.tolist(), sent.tolist(), group=self._group, async_op=True
        )
        return work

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


def _offsets(widths: Indices) -> Indices:
    """Where each lane starts when they lie end to end."""
    return widths.cumsum() - widths


def _only(position: int, size: int, start: int) -> Indices:
    """Lane starts that name one lane."""
    return np.where(np.arange(size) == position, start, -1)


def _without(widths: Indices, position: int) -> Indices:
    return np.where(np.arange(len(widths)) == position, 0, widths)


def _nearly_even(widths: Indices) -> bool:
    return bool(0 < widths.max() * len(widths) <= _MOST_PADDING * widths.sum())
