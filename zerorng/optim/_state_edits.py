"""Counting a program's edits of `optimizer.state`, which no other rank hears of."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import versions_of
from zerorng._grads.params import ParamTable
from zerorng.optim._state_format import Entries

Place = tuple[int, Any]  # A parameter's index, and a key of its entry.
Counts = dict[Place, int]
METHOD = -1  # In the place of an index: the key is the name of a method of the class's that has edited the state.
_NO_ENTRY: dict[Any, Any] = {}
_GONE = object()
_REPLACED = 2**32  # Also added or deleted. It is more than any number of writes to the old value.


class Edits(NamedTuple):
    """How far a rank's program has come with its edits."""

    counts: Counts
    keys: set[Any]  # All that its entries have.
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
        self.through_data: set[int] = set()  # The parameters of whose slices the program has taken `data`.
        self._baseline: _Baseline | None = None
        self._carried: Counts = {}
        self._stream: torch.Stream | None = None  # The program's.
        self._marker: tuple[Counts, torch.Event] | None = None
        self._is_gathering = False
        self._lock = threading.RLock()  # The state server's thread asks too.

    @contextlib.contextmanager
    def uncounted(self, params: ParamTable, version: int) -> Iterator[None]:
        """A stretch in which zerorng itself replaces values. The counts then go on, or start if `version` is new."""
        with self._lock:
            if version != self.version:
                self.through_data.clear()
            self._carried, self._baseline, self.version = self.counts(version), None, version
        try:
            yield
        finally:
            baseline = _Baseline(params, self._entries)
            with self._lock:
                self._baseline, self._marker = baseline, None
                if self._device.type != "cpu":
                    self._stream = torch.accelerator.current_stream(self._device)

    @contextlib.contextmanager
    def as_one_edit(self, params: ParamTable, method: str) -> Iterator[None]:
        """Inside `uncounted`: a call that counts once if it writes at all, since it sees only the holders' entries."""
        baseline = _Baseline(params, self._entries)
        yield
        if any(baseline.writes()):
            with self._lock:
                self._carried[METHOD, method] = self._carried.get((METHOD, method), 0) + 1

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        self._is_gathering = True
        try:
            yield
        finally:
            self._is_gathering = False

    def counts(self, version: int) -> Counts:
        """For the places that have been edited, and no others."""
        with self._lock:
            if version != self.version:
                return {}
            counts = dict(self._carried)
            for place, count in self._baseline.writes() if self._baseline else ():
                counts[place] = counts.get(place, 0) + count
            return counts

    def report(self, version: int) -> Edits:
        """For the state server's thread. It never waits for the program's stream, which may wait for the asker."""
        with self._lock:
            counts = self.counts(version)
            if counts and self._stream is not None and (self._marker is None or self._marker[0] != counts):
                self._marker = counts, self._stream.record_event()
            is_queued = self._marker is not None and bool(counts) and not self._marker[1].query()
        entries = [entry for entry in list(self._entries.values()) if isinstance(entry, dict)]
        return Edits(counts, set().union(*entries), is_queued, self._is_gathering)


class _Baseline:
    """What some entries held at one time. Every step makes one, so it is flat lists, with no object for each value."""

    def __init__(self, params: ParamTable, entries: Entries) -> None:
        self._params, self._entries = params, entries
        own = [entries.get(param.tensor, _NO_ENTRY) for param in params]
        values = [value for entry in own for value in entry.values()]
        self._lengths, self._keys = list(map(len, own)), list(chain.from_iterable(own))
        self._versions = versions_of(values)
        pairs = zip(values, self._versions, strict=True)
        self._values = [value if version is None else weakref.ref(value) for value, version in pairs]

    def writes(self) -> Iterator[tuple[Place, int]]:
        """The places that have been edited since, and how often."""
        rows = zip(self._keys, self._values, self._versions, strict=True)
        for param, length in zip(self._params, self._lengths, strict=True):
            entry = dict(self._entries.get(param.tensor, _NO_ENTRY))
            for key, before, version in islice(rows, length):
                now = entry.pop(key, _GONE)
                is_same = now is before if version is None else now is not None and now is before()
                if count := _version(now) - (version or 0) if is_same else _REPLACED + _version(now):
                    yield (param.index, key), count
            yield from (((param.index, key), _REPLACED + _version(now)) for key, now in entry.items())


def _version(value: Any) -> int:
    return versions_of([value])[0] or 0
