"""The order in which one optimizer's chunks are sent.

A gradient that comes before its turn waits in memory, so the order is learned from the backward passes seen. It
never affects a result.
"""

from __future__ import annotations

import numpy as np

from zerorng._sharding.masks import Flags, where
from zerorng._sharding.members import Member
from zerorng._sharding.plan import Chunk, plan_chunks

_PATIENCE_ROUNDS = 16  # A parameter that no rank has used for this long leaves the schedule.
_LONGEST_PAUSE_ROUNDS = 64
_PLANS_KEPT = 4


class Schedule:
    """Equal on all ranks. `due[i]`, from 0 to 1, says how far into backward parameter i's gradient is expected."""

    def __init__(self, members: list[Member], chunk_bytes: int) -> None:
        self._members, self._chunk_bytes = members, chunk_bytes
        self._last_used = np.zeros(0, dtype=np.int64)
        self._rounds = 0
        self._next_review = 0
        self._plans: dict[bytes, list[Chunk]] = {}
        self.due: dict[int, float] = {}
        self.covers = np.zeros(0, dtype=bool)
        self.chunks: list[Chunk] = []

    def grow(self) -> None:
        """Take on members that were added, guessing that backward goes through parameters in reverse."""
        known, size = len(self._last_used), len(self._members)
        self._last_used = np.pad(self._last_used, (0, size - known), constant_values=-_PATIENCE_ROUNDS)
        new = [index for index in range(known, size) if self._members[index].param.requires_grad]
        self._set(self.due | {index: 1 - index / size for index in new})
        self._next_review = self._rounds

    def chunks_for(self, flags: Flags) -> list[Chunk]:
        """Chunks that carry exactly these parameters."""
        if np.array_equal(flags, self.covers):
            return self.chunks
        key = flags.tobytes()
        self._plans[key] = self._plans.pop(key, []) or self._plan(where(flags))
        if len(self._plans) > _PLANS_KEPT:
            del self._plans[next(iter(self._plans))]
        return self._plans[key]

    def note_round(self, used: Flags, out_of_order: bool) -> bool:
        """Count a round, and say whether it is time to `learn`. Planning costs time, so reviews grow rarer."""
        self._rounds += 1
        self._last_used[used] = self._rounds
        if (used & ~self.covers).any():
            return True
        return self._rounds >= self._next_review and (out_of_order or bool((self.covers & ~self._recent()).any()))

    def learn(self, arrivals: dict[int, float]) -> None:
        """Follow one rank's order of arrival. Parameters that it did not use go last, where they hold up nothing."""
        self._next_review = self._rounds + min(self._rounds, _LONGEST_PAUSE_ROUNDS)
        self._set({index: arrivals.get(index, 1.0) for index in where(self._recent())})

    def _recent(self) -> Flags:
        return self._last_used > max(self._rounds - _PATIENCE_ROUNDS, 0)

    def _set(self, due: dict[int, float]) -> None:
        before = list(self.due)
        self.due = dict(sorted(due.items(), key=lambda entry: entry[1]))
        self.covers = np.zeros(len(self._members), dtype=bool)
        self.covers[list(due)] = True
        if list(self.due) != before:
            self.chunks = self._plan(list(self.due))

    def _plan(self, order: list[int]) -> list[Chunk]:
        members = self._members
        return plan_chunks(((i, members[i].split, members[i].real_dtype) for i in order), self._chunk_bytes)
