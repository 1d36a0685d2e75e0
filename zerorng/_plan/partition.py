"""Which rank owns which elements of each parameter."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from zerorng._ops import BLOCK_NUMEL, Int64s


@dataclass(frozen=True, slots=True)
class Partition:
    """A parameter's elements as one shard a rank, in rank order, cut at multiples of `unit`.

    Units that don't divide evenly go to the ranks from `first` on. With `unit == numel`, `first` owns it all.
    If it is `everywhere`, nothing is cut: every rank has it all.
    """

    numel: int
    unit: int
    first: int
    ranks: int
    everywhere: bool = False

    def lengths(self) -> Int64s:
        """The length of every rank's shard."""
        if self.everywhere:
            return np.full(self.ranks, self.numel, dtype=np.int64)
        each, extra = divmod(-(-self.numel // self.unit), self.ranks)
        units = each + ((np.arange(self.ranks) - self.first) % self.ranks < extra)
        stops = units.cumsum() * self.unit
        return np.minimum(stops, self.numel) - np.minimum(stops - units * self.unit, self.numel)

    def bounds(self, group_rank: int) -> tuple[int, int]:
        """Where one rank's shard starts and stops."""
        lengths = self.lengths()
        start = 0 if self.everywhere else int(lengths[:group_rank].sum())
        return start, start + int(lengths[group_rank])


def assign(
    params: Sequence[tuple[int, Hashable]],
    ranks: int,
    *,
    whole_tensors: bool,
    everywhere: bool = False,
    earlier: Iterable[tuple[Partition, Hashable]] = (),
) -> list[Partition]:
    """A partition for each `(numel, category)`, so that ranks carry equal loads, with the `earlier` ones counted.

    Each category is balanced by itself. Frozen parameters then don't skew the trainable ones, and the ranks of a tensor
    group cut their replicated parameters alike, however uneven their split ones are. No cut falls inside a block.
    """
    loads: dict[Hashable, Int64s] = defaultdict(lambda: np.zeros(ranks, dtype=np.int64))
    for partition, category in earlier:
        loads[category] += partition.lengths()
    made = {}
    for index, (numel, category) in sorted(enumerate(params), key=lambda entry: -entry[1][0]):
        unit = max(numel, 1) if whole_tensors else BLOCK_NUMEL
        made[index] = Partition(numel, unit, int(loads[category].argmin()), ranks, everywhere)
        loads[category] += made[index].lengths()
    return [made[index] for index in range(len(params))]
