"""Counting a program's edits of `optimizer.state`, which no other rank hears of."""

import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import version_of, without_subclass_functions
from zerorng._grads.params import ParamTable, ShardedParam
from zerorng.optim._state_format import Entries

Place = tuple[int, Any]  # A parameter's index, and a key of its entry.
Counts = dict[Place, float]
_Trace = tuple[Any, int | None]  # A weak reference to a tensor and its version, or another value and None.
_REPLACED = math.inf  # Also added or deleted. Writes to a new tensor are not counted.


class Edits(NamedTuple):
    """How far a rank's program has come with its edits."""

    counts: Counts
    is_queued: bool  # Its device may not have made them yet.
    is_gathering: bool  # It is inside state_dict() itself.


class EditCounter:
    """The number of writes to each value of the state since zerorng last changed it.

    Ranks that run one program have equal counts at equal points of it, so the counts say whether a peer is behind or
    ahead. It keeps none of the state's memory.
    """

    def __init__(self, entries: Entries, device: torch.device) -> None:
        self._entries, self._device = entries, device
        self.version: int | None = None  # That of the state whose edits are being counted.
        self._watched: list[tuple[ShardedParam, dict[Any, _Trace]]] = []
        self._carried: Counts = {}
        self._stream: torch.Stream | None = None  # The program's.
        self._marker: tuple[Counts, torch.Event] | None = None
        self._is_gathering = False
        self._lock = threading.RLock()  # The state server's thread asks too.

    @contextlib.contextmanager
    def uncounted(self, params: ParamTable, version: int) -> Iterator[None]:
        """A stretch in which zerorng itself replaces values. The counts then go on, or start if `version` is new."""
        with self._lock:
            self._carried, self._watched, self.version = self.counts(version), [], version
        yield
        with without_subclass_functions():
            watched = [(param, _traces(self._entries.get(param.tensor, {}))) for param in params]
        with self._lock:
            self._watched, self._marker = watched, None
            if self._device.type != "cpu":
                self._stream = torch.accelerator.current_stream(self._device)

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False

    def counts(self, version: int) -> Counts:
        """For the places that have been edited, and no others."""
        with self._lock, without_subclass_functions():
            if version != self.version:
                return {}
            counts = dict(self._carried)
            for param, before in self._watched:
                now = dict(self._entries.get(param.tensor, {}))
                for key in before.keys() | now.keys():
                    if count := _writes(*before[key], now[key]) if key in before and key in now else _REPLACED:
                        counts[param.index, key] = counts.get((param.index, key), 0) + count
            return counts

    def report(self, version: int) -> Edits:
        """For the state server's thread. It never waits for the program's stream, which may wait for the asker."""
        with self._lock:
            counts = self.counts(version)
            if not counts or self._stream is None:
                return Edits(counts, False, self._is_gathering)
            if self._marker is None or self._marker[0] != counts:
                self._marker = counts, self._stream.record_event()
            return Edits(counts, not self._marker[1].query(), self._is_gathering)


def _traces(entry: dict[Any, Any]) -> dict[Any, _Trace]:
    return {
        key: (weakref.ref(value), version_of(value)) if isinstance(value, torch.Tensor) else (value, None)
        for key, value in entry.items()
    }


def _writes(before: Any, version: int | None, now: Any) -> float:
    if version is None:
        return 0 if now is before else _REPLACED
    return version_of(now) - version if now is not None and now is before() else _REPLACED
