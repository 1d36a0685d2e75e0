"""The order in which one optimizer's chunks are sent.

A gradient that comes before its turn waits in memory, so the order is learned from the backward passes seen. It
never affects a result.
"""

import numpy as np
import torch

from zerorng._plan.chunks import Chunk, plan_chunks
from zerorng._plan.masks import Flags, where
from zerorng._plan.partition import Partition

_PATIENCE_REDUCTIONS = 16  # A parameter that no rank has used for this long leaves the order.
_LONGEST_PAUSE_REDUCTIONS = 64
_PLANS_KEPT = 4


class ReduceOrder:
    """The parameters that a backward pass is expected to reach (`covers`), and their chunks, in the expected order.

    It is equal on all ranks. `due[i]`, from 0 to 1, says how far into backward parameter i's gradient should come.
    """

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._params: list[tuple[Partition, torch.dtype]] = []
        self._last_used = np.zeros(0, dtype=np.int64)
        self._reductions = 0
        self._next_review = 0
        self._plans: dict[bytes, list[Chunk]] = {}
        self.due: dict[int, float] = {}
        self.covers = np.zeros(0, dtype=bool)
        self.chunks: list[Chunk] = []

    def extend(self, new: list[tuple[Partition, torch.dtype, bool]]) -> None:
        """Take on `(partition, dtype, is trainable)`, guessing that backward goes through parameters in reverse."""
        trainable = [index for index, entry in enumerate(new, len(self._params)) if entry[2]]
        self._params += [entry[:2] for entry in new]
        self._last_used = np.pad(self._last_used, (0, len(new)), constant_values=-_PATIENCE_REDUCTIONS)
        self._set(self.due | {index: 1 - index / len(self._params) for index in trainable})
        self._next_review = self._reductions

    def drop(self, indices: list[int]) -> None:
        """Expect no more gradients for these parameters."""
        self._last_used[indices] = -_PATIENCE_REDUCTIONS
        dropped = set(indices)
        self._set({index: due for index, due in self.due.items() if index not in dropped})

    def chunks_for(self, flags: Flags) -> list[Chunk]:
        """Chunks that carry exactly these parameters."""
        if np.array_equal(flags, self.covers):
            return self.chunks
        key = flags.tobytes()
        self._plans[key] = self._plans.pop(key, []) or self._plan(where(flags))
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return self._plans[key]

    @property
    def is_review_due(self) -> bool:
        """Whether the next reduction would lead to a review if it were out of order."""
        return self._reductions + 1 >= self._next_review

    def count(self, used: Flags, out_of_order: bool) -> bool:
        """Count a reduction, and say whether it is time to `learn`. Planning costs time, so reviews grow rarer."""
        self._reductions += 1
        self._last_used[used] = self._reductions
        if (used & ~self.covers).any():
            return True
        return self._reductions >= self._next_review and (out_of_order or bool((self.covers & ~self._recent()).any()))

    def learn(self, arrivals: dict[int, float]) -> None:
        """Follow one rank's order of arrival. Parameters that it did not use go last, where they hold up nothing."""
        self._next_review = self._reductions + min(self._reductions, _LONGEST_PAUSE_REDUCTIONS)
        self._set({index: arrivals.get(index, 1.0) for index in where(self._recent())})

    def _recent(self) -> Flags:
        return self._last_used > max(self._reductions - _PATIENCE_REDUCTIONS, 0)

    def _set(self, due: dict[int, float]) -> None:
        due = dict(sorted(due.items(), key=lambda entry: entry[1]))
        covers = np.zeros(len(self._params), dtype=bool)
        covers[list(due)] = True
        chunks = self.chunks if list(due) == list(self.due) else self._plan(list(due))
        self.due, self.covers, self.chunks = due, covers, chunks  # Together, whatever interrupts.

    def _plan(self, order: list[int]) -> list[Chunk]:
        return plan_chunks(((index, *self._params[index]) for index in order), self._chunk_bytes)
