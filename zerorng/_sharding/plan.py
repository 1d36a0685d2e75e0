"""Who owns which elements, and which go in which chunk. Pure data: no tensors, no processes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from zerorng._ops import BLOCK_NUMEL
from zerorng.comm._limits import lane_numel
from zerorng.comm._transport import Indices


@dataclass(frozen=True, slots=True)
class Split:
    """A parameter's elements as one slice a rank, in rank order, cut at multiples of `unit`.

    Units that don't divide evenly go to the ranks from `first` on. With `unit == numel`, `first` owns it all.
    """

    numel: int
    unit: int
    first: int
    ranks: int

    def lengths(self) -> Indices:
        """The length of every rank's slice."""
        each, extra = divmod(-(-self.numel // self.unit), self.ranks)
        units = each + ((np.arange(self.ranks) - self.first) % self.ranks < extra)
        stops = units.cumsum() * self.unit
        return np.minimum(stops, self.numel) - np.minimum(stops - units * self.unit, self.numel)

    def bounds(self, position: int) -> tuple[int, int]:
        """Where one rank's slice starts and stops."""
        lengths = self.lengths()
        start = int(lengths[:position].sum())
        return start, start + int(lengths[position])


class Dealer:
    """Deals parameters out so that ranks carry equal loads.

    Each pool is balanced by itself. Frozen parameters then don't skew the trainable ones, and the ranks of a tensor
    group cut their replicated parameters alike, however uneven their split ones are.
    """

    def __init__(self, ranks: int, *, whole_tensors: bool) -> None:
        self._ranks, self._whole = ranks, whole_tensors
        self._loads: dict[Hashable, Indices] = defaultdict(lambda: np.zeros(ranks, dtype=np.int64))

    def deal(self, numels: Sequence[int], pools: Sequence[Hashable]) -> list[Split]:
        """A split for each parameter. Cut points never fall inside a block of the norm."""
        splits = {}
        for index in sorted(range(len(numels)), key=lambda index: -numels[index]):
            load = self._loads[pools[index]]
            unit = max(numels[index], 1) if self._whole else BLOCK_NUMEL
            splits[index] = Split(numels[index], unit, int(load.argmin()), self._ranks)
            load += splits[index].lengths()
        return [splits[index] for index in range(len(numels))]


@dataclass(frozen=True, slots=True)
class Span:
    """Elements [low, high) of every rank's slice of one parameter, as far as each slice goes."""

    index: int
    split: Split
    low: int
    high: int
    is_last: bool


@dataclass(frozen=True, eq=False)
class Chunk:
    """What one collective carries: a lane for each rank, holding that rank's part of each span."""

    dtype: torch.dtype
    spans: tuple[Span, ...]
    widths: Indices
    splits_blocks: bool

    @cached_property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.dtype)

    @cached_property
    def indices(self) -> list[int]:
        return [span.index for span in self.spans]

    @cached_property
    def ending(self) -> list[int]:
        """The parameters that no later chunk has a part of."""
        return [span.index for span in self.spans if span.is_last]

    @cached_property
    def numel(self) -> int:
        return int(self.widths.sum())

    @cached_property
    def widest(self) -> int:
        return int(self.widths.max())

    @cached_property
    def pieces(self) -> Indices:
        """Rows of (index, start, numel, lane, offset), as the kernels take them."""
        lengths = np.stack([span.split.lengths() for span in self.spans])
        index, low, high = np.array([(span.index, span.low, span.high) for span in self.spans]).T[:, :, None]
        numel = lengths.clip(low, high) - low
        start = lengths.cumsum(1) - lengths + low
        columns = np.broadcast_arrays(index, start, numel, np.arange(len(self.widths)), numel.cumsum(0) - numel)
        return np.ascontiguousarray(np.stack(columns, axis=-1)[numel > 0])

    def pieces_of(self, position: int) -> Indices:
        """The pieces in one rank's lane."""
        if position not in self._lanes:
            self._lanes[position] = self.pieces[self.pieces[:, 3] == position]
        return self._lanes[position]

    @cached_property
    def _lanes(self) -> dict[int, Indices]:
        return {}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the gradient, master and state of a real parameter."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def plan_chunks(params: Iterable[tuple[int, Split, torch.dtype]], chunk_bytes: int) -> list[Chunk]:
    """Cut `(index, split, dtype)`, in the order given, into chunks of one dtype each.

    W times a chunk's widest lane, as FP32 or FP64, fits in `chunk_bytes`. Chunks come in the order in which their
    last parameter does.
    """
    done: list[tuple[int, Chunk]] = []
    filling: dict[torch.dtype, _Filling] = {}
    for turn, (index, split, dtype) in enumerate(params):
        if dtype not in filling:
            capacity = lane_numel(chunk_bytes, split.ranks, sum_dtype(dtype))
            filling[dtype] = _Filling(dtype, split.ranks, capacity, done)
        filling[dtype].add(turn, index, split)
    for last in filling.values():
        last.close()
    return [chunk for _, chunk in sorted(done, key=lambda entry: entry[0])]


class _Filling:
    """The chunk of one dtype that still has room."""

    def __init__(self, dtype: torch.dtype, ranks: int, capacity: int, done: list[tuple[int, Chunk]]) -> None:
        self._dtype, self._capacity, self._done = dtype, capacity, done
        self._grain = BLOCK_NUMEL if capacity >= BLOCK_NUMEL else 1
        self._widths = np.zeros(ranks, dtype=np.int64)
        self._spans: list[Span] = []
        self._turn = 0

    def add(self, turn: int, index: int, split: Split) -> None:
        lengths = split.lengths()
        longest, low = int(lengths.max()), 0
        while True:
            left, room = (lengths - low).clip(0), self._capacity - self._widths
            tight = left > room
            high = low + int(room[tight].min()) // self._grain * self._grain if tight.any() else longest
            if high > low or not longest:
                self._spans.append(Span(index, split, low, high, high == longest))
                self._widths += left.clip(max=high - low)
                self._turn, low = turn, high
            if low == longest:
                break
            self.close()
        if longest >= self._capacity:
            self.close()  # Or a large gradient would stay in memory until the next one has come.

    def close(self) -> None:
        if self._spans:
            self._done.append((self._turn, Chunk(self._dtype, tuple(self._spans), self._widths, self._grain == 1)))
            self._spans, self._widths = [], np.zeros_like(self._widths)
