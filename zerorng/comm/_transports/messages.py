"""The collectives of a step on a process group, as data: what is packed where, what is sent, and what is unpacked."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from zerorng._ops import Int64s
from zerorng._plan.chunks import Chunk

_MOST_PADDING = 1.25


class Side(NamedTuple):
    """The pieces that a message takes from a table or gives to one, and where each segment starts in its buffer."""

    pieces: Int64s
    starts: Int64s


class Message(NamedTuple):
    """One collective. Its buffer is the outbox followed by the inbox."""

    dtype: torch.dtype
    outbox_numel: int
    inbox_numel: int
    packed: Side
    unpacked: Side
    splits: tuple[list[int], list[int]] | None  # An all-to-all's elements from and to each rank; None to all-gather.

    @property
    def nbytes(self) -> int:
        return (self.outbox_numel + self.inbox_numel) * self.dtype.itemsize


def all_gather(chunk: Chunk, group_rank: int) -> Message:
    """A chunk by the backend's all-gather, with every segment padded to the widest."""
    size, width = len(chunk.widths), chunk.widest
    starts = width + np.arange(size) * width
    starts[group_rank] = -1
    packed = Side(chunk.pieces_of(group_rank), np.zeros(size, dtype=np.int64))
    return Message(chunk.dtype, width, size * width, packed, Side(chunk.pieces, starts), None)


def to_everyone(chunk: Chunk, group_rank: int) -> Message:
    """A chunk by all-to-all, with a copy of this rank's segment for each other rank, and no padding."""
    own, size = chunk.pieces_of(group_rank), len(chunk.widths)
    copies = np.tile(own, (size - 1, 1))
    copies[:, 3] = np.delete(np.arange(size), group_rank).repeat(len(own))
    sent, received = without(np.full(size, chunk.widths[group_rank]), group_rank), without(chunk.widths, group_rank)
    message = all_to_all(chunk.dtype, copies, sent, chunk.pieces, received)
    message.unpacked.starts.put(group_rank, -1)
    return message


def all_to_all(dtype: torch.dtype, packed: Int64s, sent: Int64s, unpacked: Int64s, received: Int64s) -> Message:
    """Segment r of the `packed` pieces goes to rank r, and segment r of the `unpacked` ones comes from it."""
    outbox_numel = int(sent.sum())
    sides = Side(packed, offsets(sent)), Side(unpacked, outbox_numel + offsets(received))
    return Message(dtype, outbox_numel, int(received.sum()), *sides, (received.tolist(), sent.tolist()))


def offsets(widths: Int64s) -> Int64s:
    """Where each segment starts when they lie end to end."""
    return widths.cumsum() - widths


def without(widths: Int64s, group_rank: int) -> Int64s:
    return np.where(np.arange(len(widths)) == group_rank, 0, widths)


def is_nearly_even(widths: Int64s) -> bool:
    return bool(0 < widths.max() * len(widths) <= _MOST_PADDING * widths.sum())


def ring_is_lighter(ranks_by_host: Collection[int]) -> bool:
    """Whether a ring in FP32 puts no more bytes on the busiest host's link than an all-to-all in 16 bits.

    Of W segments, a ring takes W - 1 out of each host. An all-to-all takes G (W - G) out of a host of G ranks.
    """
    ranks = sum(ranks_by_host)
    return 4 * (ranks - 1) <= 2 * max(own * (ranks - own) for own in ranks_by_host)
