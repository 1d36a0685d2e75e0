"""Chunks over torch.distributed: between accelerators, and between CPU ranks that have no native link."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist

from zerorng import _ops
from zerorng._compat.distributed import all_gather_single, reduce_scatter_single
from zerorng._ops import fast_paths
from zerorng._plan.chunks import Chunk
from zerorng.comm._background import finish_background
from zerorng.comm._control.channel import Channel
from zerorng.comm._groups import finish, private_group
from zerorng.comm._transports.base import Handle
from zerorng.comm._transports.messages import Message, all_gather, is_nearly_even, offsets, to_everyone, without

# Writes to, or reads from, a flat buffer, given where each segment or row starts in it. A negative start means that it
# is not in the buffer.
Visitor = Callable[[torch.Tensor, _ops.Int64s], None]

_PARAMETERS = "a chunk of parameters"
_LAG = _ops.IN_FLIGHT - 1  # One buffer is being filled while the others are in use.


@dataclass
class Transfer:
    """One chunk on its way. `buffer` is a typed view of `memory`."""

    work: dist.Work
    memory: torch.Tensor
    buffer: torch.Tensor
    starts: _ops.Int64s
    what: str


class _Pipeline(NamedTuple):
    """The launches for some messages, which take turns in a few buffers.

    A stage's move packs its own message and unpacks the one `_LAG` before it. The last move unpacks the rest.
    """

    messages: list[Message]  # Held, as the buffers are, so that no other object gets an id that is in the cache's key.
    memories: tuple[torch.Tensor, ...]
    stages: list[tuple[Callable[[], None], torch.Tensor, torch.Tensor, tuple[list[int], list[int]] | None]]
    last_move: Callable[[], None]

    @classmethod
    def of(
        cls, messages: list[Message], source: _ops.TensorTable, target: _ops.TensorTable, memories: list[torch.Tensor]
    ) -> _Pipeline:
        stages, arriving = [], deque[_ops.Move]()
        for number, message in enumerate(messages):
            buffer = memories[number % len(memories)][: message.nbytes].view(message.dtype)
            outbox, inbox = buffer.split([message.outbox_numel, message.inbox_numel])
            pack = _ops.Move(source, message.packed.pieces, buffer, message.packed.starts)
            move = _ops.prepare_moves([arriving.popleft()] if len(arriving) == _LAG else [], [pack])
            stages.append((move, inbox, outbox, message.splits))
            arriving.append(_ops.Move(target, message.unpacked.pieces, buffer, message.unpacked.starts))
        return cls(messages, tuple(memories), stages, _ops.prepare_moves(list(arriving), []))


class ProcessGroupTransport:
    """The transport over a torch process group, and the reference for every feature.

    It sends each segment straight to its rank, by all-to-all: the fewest bytes, and the owner adds in rank order.
    On an accelerator, chunks whose segments are nearly even use the backend's own all-gather (`backend_gather`) and,
    unless the run must be deterministic, its reduce-scatter (`backend_scatter`), which adds in an order of its own.
    That adds in the dtype that it sends, so 16-bit gradients take it only in FP32, and only if the `ring_is_lighter`.
    """

    name = "process_group"

    def __init__(
        self,
        channel: Channel,
        device: torch.device,
        chunk_bytes: int,
        *,
        backend_scatter: bool,
        backend_gather: bool,
        ring_is_lighter: bool = False,
    ) -> None:
        self.chunk_bytes = chunk_bytes
        self._channel, self._device = channel, device
        self._backend_scatter, self._backend_gather = backend_scatter, backend_gather
        self._ring_is_lighter = ring_is_lighter
        self._spare: list[torch.Tensor] = []
        self._in_flight: deque[tuple[Transfer, Visitor]] = deque()
        self._keeps_launches = fast_paths.LAUNCH_CACHE in fast_paths.enabled()
        self._caches = weakref.WeakKeyDictionary[_ops.TensorTable, dict[tuple[str, int], _ops.LaunchCache]]()
        self._group = partial(private_group, channel, device)  # Asked each time, since it raises after a failure.
        self._group()

    def gains_by_narrow(self, chunk: Chunk) -> bool:
        return not (self._ring_is_lighter and self._may_use_ring(chunk.widths))

    def reduce_scatter(self, chunks: Sequence[Chunk], source: _ops.TensorTable, sums: _ops.Sums, narrow: bool) -> None:
        for chunk in chunks:
            self._finish(keep=_ops.IN_FLIGHT - 1)
            scatter = self._reduce_scatter if not narrow and self._may_use_ring(chunk.widths) else self._scatter
            transfer = scatter(chunk.widths, chunk.gradient_dtype(narrow), partial(_ops.pack, source, chunk.pieces))
            self._in_flight.append((transfer, partial(sums.add, chunk.pieces_of(self._channel.group_rank))))
        self._finish(keep=_ops.IN_FLIGHT)

    def free(self) -> None:
        """Drop the buffers that are not in use."""
        self._spare.clear()
        self._caches.clear()

    def drain(self) -> None:
        self._finish(keep=0)

    def all_gather(
        self, chunks: Sequence[Chunk], table: _ops.TensorTable, update: _ops.Update | None, stage: int = 0
    ) -> Handle:
        me = self._channel.group_rank
        if not chunks:
            return Handle(self.drain)

        def plan() -> tuple[list[Message], _ops.Int64s]:
            is_even = [self._backend_gather and is_nearly_even(chunk.widths) for chunk in chunks]
            made = [(all_gather if even else to_everyone)(c, me) for c, even in zip(chunks, is_even, strict=True)]
            return made, np.concatenate([chunk.pieces_of(me) for chunk in chunks])

        messages, own = self._cache(table, ("messages", stage)).get(tuple(chunks), plan)
        if update is not None and self._device.type == "cpu":  # Each segment is sent while it is in the cache.
            return self.exchange(messages, table, table, _PARAMETERS, lambda n: update.apply(chunks[n].pieces_of(me)))
        if update is not None:
            update.apply(own)
        return self.exchange(messages, table, table, _PARAMETERS, stage=stage)

    def exchange(
        self,
        messages: list[Message],
        source: _ops.TensorTable,
        target: _ops.TensorTable,
        what: str,
        before: Callable[[int], None] = lambda _: None,
        stage: int = 0,
    ) -> Handle:
        """Start one or more messages, calling `before` with each one's number. Each costs one launch.

        The launches are planned again only if a tensor has moved, or if `messages` is another list than last time.
        """
        most_bytes = max(message.nbytes for message in messages)
        memories = sorted((self._lease(most_bytes, torch.uint8)[0] for _ in messages[: _ops.IN_FLIGHT]), key=id)
        key = id(messages), source.stamp(), target.stamp(), list(map(id, memories))
        plan = partial(_Pipeline.of, messages, source, target, memories)
        pipeline: _Pipeline = self._cache(source, (what, stage)).get(key, plan)
        works: deque[dist.Work] = deque()
        for number, (move, inbox, outbox, splits) in enumerate(pipeline.stages):
            before(number)
            if len(works) == _LAG:
                finish(works.popleft(), self._device, self._channel, what)
            move()
            if splits is None:
                works.append(all_gather_single(inbox, outbox, self._group()))
            else:
                works.append(self._all_to_all(inbox, outbox, *splits))

        def wait() -> None:
            while works:
                finish(works.popleft(), self._device, self._channel, what)
            pipeline.last_move()
            while memories:
                self._release(memories.pop())

        return Handle(wait)

    def _cache(self, table: _ops.TensorTable, purpose: tuple[str, int]) -> _ops.LaunchCache:
        caches = self._caches.setdefault(table, {}) if self._keeps_launches else {}
        return caches.setdefault(purpose, _ops.LaunchCache())

    def _finish(self, keep: int) -> None:
        """Take the results that have come, oldest first, and wait for more until only `keep` are in flight."""
        while self._in_flight and (len(self._in_flight) > keep or self._in_flight[0][0].work.is_completed()):
            transfer, receive = self._in_flight.popleft()
            finish(transfer.work, self._device, self._channel, transfer.what)
            receive(transfer.buffer, transfer.starts)
            self._release(transfer.memory)

    def _may_use_ring(self, widths: _ops.Int64s) -> bool:
        return self._backend_scatter and is_nearly_even(widths)

    def _scatter(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        me, size = self._channel.group_rank, self._channel.size
        sent, received = without(widths, me), without(np.full(size, widths[me]), me)
        inbox, own = int(sent.sum()), int(sent.sum() + received.sum())  # The buffer: outbox, inbox, own segment.
        memory, buffer = self._lease(own + int(widths[me]), dtype)
        segments, rows = offsets(sent), inbox + offsets(received)
        segments[me] = rows[me] = own
        fill(buffer, segments)
        work = self._all_to_all(buffer[inbox:own], buffer[:inbox], received.tolist(), sent.tolist())
        return Transfer(work, memory, buffer, rows, "a chunk of gradients")

    def _reduce_scatter(self, widths: _ops.Int64s, dtype: torch.dtype, fill: Visitor) -> Transfer:
        size, width = self._channel.size, int(widths.max())
        memory, buffer = self._lease((size + 1) * width, dtype)
        outbox, inbox = buffer.split([size * width, width])
        if widths.min() < width:
            outbox.zero_()
        fill(buffer, np.arange(size) * width)
        work = reduce_scatter_single(inbox, outbox, self._group())
        return Transfer(work, memory, buffer, np.array([size * width]), "a chunk of gradients")

    def _all_to_all(self, inbox: torch.Tensor, outbox: torch.Tensor, received: list[int], sent: list[int]) -> dist.Work:
        return cast(dist.Work, dist.all_to_all_single(inbox, outbox, received, sent, self._group(), async_op=True))

    def _lease(self, numel: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """Memory that nothing else touches until its transfer is released, and a typed view of it."""
        finish_background(self._channel.endpoint)
        needed = numel * dtype.itemsize
        memory = self._spare.pop() if self._spare else None
        if memory is None or len(memory) < needed:
            self._caches.clear()  # They would keep the buffer that this replaces.
            rounded = min(1 << needed.bit_length(), 2 * self.chunk_bytes)
            with torch.inference_mode(False):
                memory = torch.empty(max(needed, rounded), dtype=torch.uint8, device=self._device)
        if self._device.type != "cpu":
            # Gradients and parameters use it on different streams, and it may be dropped with work still queued.
            memory.record_stream(torch.accelerator.current_stream(self._device))
        return memory, memory[:needed].view(dtype)

    def _release(self, memory: torch.Tensor) -> None:
        self._spare.append(memory)
