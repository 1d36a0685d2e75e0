"""Tables of the most recent entries, packed into arrays.

They take thousands of steps to fill, and as Python objects would grow by 6 MiB meanwhile. Entries can't expire by age
instead: a program may put back a generator state of many steps ago, and must get that step's masks and forks again.
"""

from __future__ import annotations

import functools
import struct

import numpy as np

from zerorng.rng._streams import Interval, MaskCounter, TrackerState

_RECORD = struct.Struct("=IiI32s")  # what changes at every step: clock, micro-batch or -1, masks made, masks' key


class RecentKeys:
    """A set of the last `capacity` distinct 64-bit keys. Each has a slot, by which values can be stored beside it."""

    def __init__(self, capacity: int) -> None:
        self._keys = np.empty(capacity, np.uint64)
        self._added_at = np.empty(capacity, np.int64)
        self._used = self._additions = 0

    def __contains__(self, key: int) -> bool:
        return self.slot(key) is not None

    def slot(self, key: int) -> int | None:
        if not self._used:
            return None
        matches = self._keys[: self._used] == np.uint64(key)
        slot = int(matches.argmax())
        return slot if matches[slot] else None

    def add(self, key: int) -> int:
        """Make `key` the most recent, and return its slot. In a full table, a new key takes the oldest one's."""
        slot = self.slot(key)
        if slot is None:
            if (slot := self._used) < len(self._keys):
                self._used = slot + 1
            else:
                slot = int(self._added_at.argmin())
        self._additions += 1
        self._keys[slot], self._added_at[slot] = key, self._additions
        return slot


class RecentStates:
    """A map from the last `capacity` keys to tracker states, which come back exactly as they were put.

    A state is stored in two parts. Its *record* is the few bytes that change at every step. Its *outline* is the rest,
    a tuple that it shares with the states of other steps.
    """

    def __init__(self, capacity: int) -> None:
        self.keys = RecentKeys(capacity)
        self._records = np.empty(capacity * _RECORD.size, np.uint8).data
        self._outlines: list[tuple | TrackerState] = []  # a state that no record can hold stays whole
        self._last: tuple[int, TrackerState] | None = None  # nearly every look-up is for this one

    def get(self, key: int) -> TrackerState | None:
        if self._last is not None and self._last[0] == key:
            return self._last[1]
        if (slot := self.keys.slot(key)) is None:
            return None
        outline = self._outlines[slot]
        if isinstance(outline, TrackerState):
            return outline
        return _join(outline, *_RECORD.unpack_from(self._records, slot * _RECORD.size))

    def put(self, key: int, state: TrackerState) -> int:
        """Store `state` as the most recent, and return its slot."""
        outline, record = _split(state) or (state, bytes(_RECORD.size))
        slot = self.keys.add(key)
        self._records[slot * _RECORD.size : (slot + 1) * _RECORD.size] = record
        self._outlines[slot : slot + 1] = [outline]  # appends, for a new slot
        self._last = key, state
        return slot


def _split(state: TrackerState) -> tuple[tuple, bytes] | None:
    """An outline and a record, or None if the record would lose something: a loaded state may hold any values."""
    (seed, clock, microbatch, building, salt), masks = state.interval, state.masks
    try:
        made, key = (0, b"") if masks is None else (masks.made, bytes.fromhex(masks.key))
        record = _RECORD.pack(clock, -1 if microbatch is None else microbatch, made, key)
    except (ValueError, struct.error):
        return None
    if masks is not None and (len(key) != 32 or key.hex() != masks.key):
        return None
    return _shared((seed, building, salt, masks is not None, *state[1:-1])), record


def _join(outline: tuple, clock: int, microbatch: int, made: int, key: bytes) -> TrackerState:
    seed, building, salt, has_masks, *middle = outline
    interval = Interval(seed, clock, None if microbatch < 0 else microbatch, building, salt)
    return TrackerState._make((interval, *middle, MaskCounter(key.hex(), made) if has_masks else None))


@functools.lru_cache(maxsize=256)
def _shared(outline: tuple) -> tuple:
    """An equal outline that is stored already, if one was seen lately."""
    return outline
