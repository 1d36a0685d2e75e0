"""Chunks through shared memory, between the CPU ranks of one host. kernels/shm_link.cpp has the protocol."""

from __future__ import annotations

import os

from zerorng import _ops
from zerorng.comm import _segment
from zerorng.comm._channel import Channel
from zerorng.comm._linked import LinkedTransport

NAME = "shared_memory"
_MOST_LANE_BYTES = 2**19  # Larger lanes are no faster, and take memory.
_LEAST_CHUNK_BYTES = 2**20
_SPIN_S = 200e-6


def connect(channel: Channel, chunk_bytes: int, timeout_s: float) -> LinkedTransport | str:
    """The transport on every rank, or on every rank the reason why not. Slots shrink if memory is short."""
    # Spinning on a core that a peer needs only makes it later.
    spin_s = _SPIN_S if channel.size <= len(os.sched_getaffinity(0)) else 0.0
    sizes = {min(chunk_bytes, most) for most in (channel.size * _MOST_LANE_BYTES, _LEAST_CHUNK_BYTES)}
    for size in sorted(sizes, reverse=True):
        memory = _segment.share(channel, segment_bytes(channel.size, size), timeout_s)
        if not isinstance(memory, str):
            link = _ops.Link.shm(channel.position, channel.size, memory, _slot_bytes(size), spin_s)
            return LinkedTransport(NAME, link, channel, size, timeout_s)
    return str(memory)


def segment_bytes(ranks: int, chunk_bytes: int) -> int:
    """The shared memory that `ranks` ranks take together."""
    return _ops.shm_bytes(ranks, _slot_bytes(min(chunk_bytes, ranks * _MOST_LANE_BYTES)))


def _slot_bytes(chunk_bytes: int) -> int:
    return -(-chunk_bytes // _ops.LINE_BYTES) * _ops.LINE_BYTES
