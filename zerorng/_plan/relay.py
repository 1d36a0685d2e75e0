"""Which elements go in which round, between the ranks' even slices of whole tensors and those tensors' owners."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from zerorng._ops import Int64s
from zerorng._plan.chunks import Chunk, plan_chunks
from zerorng._plan.partition import Partition


class Part(NamedTuple):
    """Pieces of one rank's, whose segment is the rank at the other end, and how many elements each segment has."""

    pieces: Int64s
    widths: Int64s


class Round(NamedTuple):
    """What one all-to-all carries: a chunk of each owner's tensors, whose segment r is rank r's slice of them."""

    dtype: torch.dtype
    ranks: int
    by_owner: dict[int, Chunk]

    def owned(self, group_rank: int) -> Part:
        """A rank's own tensors, by the rank that has the slice."""
        if (chunk := self.by_owner.get(group_rank)) is None:
            return Part(np.empty((0, 5), dtype=np.int64), np.zeros(self.ranks, dtype=np.int64))
        return Part(chunk.pieces, chunk.widths)

    def sliced(self, group_rank: int) -> Part:
        """A rank's slices, by the tensors' owner."""
        parts = [chunk.pieces_of(group_rank) for chunk in self.by_owner.values()]
        pieces, widths = np.concatenate(parts), np.zeros(self.ranks, dtype=np.int64)
        pieces[:, 3] = np.repeat(list(self.by_owner), list(map(len, parts)))
        widths[list(self.by_owner)] = [chunk.widths[group_rank] for chunk in self.by_owner.values()]
        return Part(pieces, widths)


def plan_rounds(params: Iterable[tuple[int, Partition, torch.dtype, int]], chunk_bytes: int) -> list[Round]:
    """Rounds for `(index, slices, dtype, owner)`. All owners are served at once, for as long as each has any left."""
    owned: dict[torch.dtype, dict[int, list[tuple[int, Partition, torch.dtype]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for index, slices, dtype, owner in params:
        owned[dtype][owner].append((index, slices, dtype))
    rounds = []
    for dtype, by_owner in owned.items():
        for turn in itertools.zip_longest(*(plan_chunks(own, chunk_bytes, fills=True) for own in by_owner.values())):
            chunks = {owner: chunk for owner, chunk in zip(by_owner, turn, strict=True) if chunk is not None}
            rounds.append(Round(dtype, len(next(iter(chunks.values())).widths), chunks))
    return rounds
