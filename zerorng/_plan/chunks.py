"""Which elements go in which chunk."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from zerorng._ops import BLOCK_NUMEL, Int64s
from zerorng._plan.partition import Partition


@dataclass(frozen=True, slots=True)
class ChunkEntry:
    """One parameter's part of a chunk: elements [low, high) of every rank's shard, as far as each shard goes."""

    index: int
    partition: Partition
    low: int
    high: int
    is_last: bool


@dataclass(frozen=True, eq=False)
class Chunk:
    """What one collective carries (DDP's bucket): a segment for each rank, with that rank's part of each entry.

    Parameters travel as `dtype`. So do gradients that are sent *narrow*, and others as `sum_dtype`.
    """

    dtype: torch.dtype
    entries: tuple[ChunkEntry, ...]
    widths: Int64s
    cuts_blocks: bool

    @cached_property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.dtype)

    def gradient_dtype(self, is_narrow: bool) -> torch.dtype:
        return self.dtype if is_narrow else self.sum_dtype

    @cached_property
    def indices(self) -> list[int]:
        return [entry.index for entry in self.entries]

    @cached_property
    def ending(self) -> list[int]:
        """The parameters that no later chunk has a part of."""
        return [entry.index for entry in self.entries if entry.is_last]

    @cached_property
    def numel(self) -> int:
        return int(self.widths.sum())

    @cached_property
    def widest(self) -> int:
        return int(self.widths.max())

    @cached_property
    def pieces(self) -> Int64s:
        """Rows of (index, start, numel, segment, offset), as the kernels take them."""
        lengths = np.stack([entry.partition.lengths() for entry in self.entries])
        index, low, high = np.array([(entry.index, entry.low, entry.high) for entry in self.entries]).T[:, :, None]
        numel = lengths.clip(low, high) - low
        start = lengths.cumsum(1) - lengths + low
        columns = np.broadcast_arrays(index, start, numel, np.arange(len(self.widths)), numel.cumsum(0) - numel)
        return np.ascontiguousarray(np.stack(columns, axis=-1)[numel > 0])

    def pieces_of(self, group_rank: int) -> Int64s:
        """The pieces in one rank's segment."""
        if group_rank not in self._pieces_by_rank:
            self._pieces_by_rank[group_rank] = self.pieces[self.pieces[:, 3] == group_rank]
        return self._pieces_by_rank[group_rank]

    @cached_property
    def _pieces_by_rank(self) -> dict[int, Int64s]:
        return {}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the gradient, master and state of a real parameter."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def segment_numel(chunk_bytes: int, ranks: int, dtype: torch.dtype) -> int:
    """How many elements for each rank fit in one chunk."""
    needed = ranks * dtype.itemsize
    if chunk_bytes < needed:
        who = f"{ranks} ranks need" if ranks > 1 else "1 rank needs"
        raise ValueError(
            f"max_chunk_bytes={chunk_bytes} is too small: {who} at least {needed} bytes "
            f"for one {str(dtype).removeprefix('torch.')} each."
        )
    return chunk_bytes // needed


def plan_chunks(
    params: Iterable[tuple[int, Partition, torch.dtype]], chunk_bytes: int, *, fills: bool = False
) -> list[Chunk]:
    """Cut `(index, partition, dtype)`, in the order given, into chunks of one dtype each.

    W times a chunk's widest segment, as FP32 or FP64, fits in `chunk_bytes`. Chunks come in the order in which their
    last parameter does. None is empty. A large parameter ends its last chunk, unless the plan `fills` every one.
    """
    done: list[tuple[int, Chunk]] = []
    filling: dict[torch.dtype, _OpenChunk] = {}
    for turn, (index, partition, dtype) in enumerate(params):
        if dtype not in filling:
            capacity = segment_numel(chunk_bytes, partition.ranks, sum_dtype(dtype))
            filling[dtype] = _OpenChunk(dtype, partition.ranks, capacity, done)
        filling[dtype].add(turn, index, partition, fills)
    for last in filling.values():
        last.close()
    return [chunk for _, chunk in sorted(done, key=lambda pair: pair[0]) if chunk.numel]


class _OpenChunk:
    """The chunk of one dtype that still has room."""

    def __init__(self, dtype: torch.dtype, ranks: int, capacity: int, done: list[tuple[int, Chunk]]) -> None:
        self._dtype, self._capacity, self._done = dtype, capacity, done
        self._grain = BLOCK_NUMEL if capacity >= BLOCK_NUMEL else 1
        self._widths = np.zeros(ranks, dtype=np.int64)
        self._entries: list[ChunkEntry] = []
        self._turn = 0

    def add(self, turn: int, index: int, partition: Partition, fills: bool) -> None:
        lengths = partition.lengths()
        longest, low = int(lengths.max()), 0
        while True:
            left, room = (lengths - low).clip(0), self._capacity - self._widths
            tight = left > room
            high = low + int(room[tight].min()) // self._grain * self._grain if tight.any() else longest
            if high > low or not longest:
                self._entries.append(ChunkEntry(index, partition, low, high, high == longest))
                self._widths += left.clip(max=high - low)
                self._turn, low = turn, high
            if low == longest:
                break
            self.close()
        if longest >= self._capacity and not fills:
            self.close()  # Or a large gradient would stay in memory until the next one has come.

    def close(self) -> None:
        if self._entries:
            self._done.append((self._turn, Chunk(self._dtype, tuple(self._entries), self._widths, self._grain == 1)))
            self._entries, self._widths = [], np.zeros_like(self._widths)
