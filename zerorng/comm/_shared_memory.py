"""Chunks through shared memory, between the CPU ranks of one host.

Every rank has a ring of slots that it alone writes, and two counters: how many chunks it has published, and how
many it has finished reading. Peers read a chunk where it lies, so an element is copied once.
"""

from __future__ import annotations

import itertools
import mmap
import os

import numpy as np
import torch

from zerorng import _ops
from zerorng.comm import _segment
from zerorng.comm._channel import Channel
from zerorng.comm._transport import IN_FLIGHT, Indices, Transfer, Visitor, only

_LINE_BYTES = 64
_MOST_LANE_BYTES = 2**19  # Larger lanes are no faster, and take memory.
_LEAST_CHUNK_BYTES = 2**20
_SPIN_S = 200e-6


class SharedMemoryTransport:
    """See the module's text. Make one with `connect`."""

    name = "shared_memory"

    def __init__(self, channel: Channel, memory: mmap.mmap, chunk_bytes: int, timeout_s: float) -> None:
        self.chunk_bytes = chunk_bytes
        self._channel, self._timeout_s = channel, timeout_s
        self._me, self._size = channel.position, channel.size
        self._memory = torch.frombuffer(memory, dtype=torch.uint8)
        self._published = self._memory.data_ptr()
        self._consumed = self._published + self._size * _LINE_BYTES
        self._slots = self._memory[2 * self._size * _LINE_BYTES :]
        self._slot_bytes = _slot_bytes(chunk_bytes)
        self._typed: dict[torch.dtype, tuple[torch.Tensor, list[Indices]]] = {}
        self._count = 0
        # Spinning on a core that a peer needs only makes it later.
        self._spin_s = _SPIN_S if self._size <= len(os.sched_getaffinity(0)) else 0.0

    @classmethod
    def connect(cls, channel: Channel, chunk_bytes: int, timeout_s: float) -> SharedMemoryTransport | str:
        """The transport on every rank, or on every rank the reason why not. Slots shrink if memory is short."""
        if not channel.reduce(_ops.counters_available(), all, "setting up shared memory", timeout_s):
            return "it needs the native kernels, on Linux"
        for size in sorted(
            {min(chunk_bytes, most) for most in (channel.size * _MOST_LANE_BYTES, _LEAST_CHUNK_BYTES)}, reverse=True
        ):
            memory = _segment.share(channel, segment_bytes(channel.size, size), timeout_s)
            if not isinstance(memory, str):
                return cls(channel, memory, size, timeout_s)
        return str(memory)

    def scatter(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        what = "a chunk of gradients"
        buffer, slots = self._claim(dtype, what)
        # Plain integers, because each small numpy call costs microseconds once backward has emptied the cache.
        starts, offsets = slots.tolist(), [0, *itertools.accumulate(widths.tolist())][:-1]
        lanes, rows = [starts[self._me] + offset for offset in offsets], [start + offsets[self._me] for start in starts]
        # The last rank to arrive, which all others wait for, can add at once and need not copy its own lane.
        borrows = self._others_published(self._count)
        if borrows:
            lanes[self._me] = rows[self._me] = -1
        fill(buffer, np.array(lanes))
        return self._publish(buffer, np.array(rows), what, borrows)

    def gather(self, widths: Indices, dtype: torch.dtype, fill: Visitor) -> Transfer:
        what = "a chunk of parameters"
        buffer, slots = self._claim(dtype, what)
        fill(buffer, only(self._me, self._size, slots[self._me]))
        slots[self._me] = -1
        return self._publish(buffer, slots, what, borrows=False)

    def _claim(self, dtype: torch.dtype, what: str) -> tuple[torch.Tensor, Indices]:
        """Number the next chunk, wait until its slot has been read, and say where each rank's slot starts."""
        self._count += 1
        self._await(self._consumed, self._count - IN_FLIGHT, what)
        if dtype not in self._typed:
            slots = np.arange(self._size * IN_FLIGHT).reshape(self._size, IN_FLIGHT).T
            self._typed[dtype] = (self._slots.view(dtype), list(slots * (self._slot_bytes // dtype.itemsize)))
        buffer, starts = self._typed[dtype]
        return buffer, starts[self._count % IN_FLIGHT].copy()

    def _publish(self, buffer: torch.Tensor, starts: Indices, what: str, borrows: bool) -> Transfer:
        count, own = self._count, self._me * _LINE_BYTES
        _ops.publish(self._published + own, count % 2**32)
        return Transfer(
            buffer,
            starts,
            is_done=lambda: _reached(self._published, self._size, count),
            wait=lambda: self._await(self._published, count, what),
            release=lambda: _ops.publish(self._consumed + own, count % 2**32),
            borrows=borrows,
        )

    def _others_published(self, count: int) -> bool:
        after = self._published + (self._me + 1) * _LINE_BYTES
        return _reached(self._published, self._me, count) and _reached(after, self._size - self._me - 1, count)

    def _await(self, address: int, count: int, what: str) -> None:
        if not _reached(address, self._size, count):
            self._channel.wait(
                lambda seconds: _reached(address, self._size, count, self._spin_s, seconds), what, self._timeout_s
            )


def _reached(address: int, ranks: int, count: int, spin_s: float = 0.0, timeout_s: float = 0.0) -> bool:
    return not ranks or _ops.await_counters(address, _LINE_BYTES, ranks, count % 2**32, spin_s, timeout_s) < 0


def _slot_bytes(chunk_bytes: int) -> int:
    return -(-chunk_bytes // _LINE_BYTES) * _LINE_BYTES


def segment_bytes(ranks: int, chunk_bytes: int) -> int:
    """The shared memory that `ranks` ranks take together."""
    return ranks * (2 * _LINE_BYTES + IN_FLIGHT * _slot_bytes(min(chunk_bytes, ranks * _MOST_LANE_BYTES)))
