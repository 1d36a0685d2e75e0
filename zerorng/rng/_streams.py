"""Streams and their keys, as pure data: no generator is touched here."""

from __future__ import annotations

from typing import NamedTuple

from zerorng._layout import Layout
from zerorng.rng._keys import derive

COORDINATES = ("replica", "sp", "pp", "tp", "rank")


class Stream(NamedTuple):
    """A stream's definition: what its key depends on."""

    varies_over: tuple[str, ...]  # in the order of COORDINATES
    clocked: bool = True
    seed: int | None = None  # in place of the run's

    def varies(self, coordinate: str) -> bool:
        return coordinate in self.varies_over or "rank" in self.varies_over


BUILT_IN = {
    "init": Stream(("pp",), clocked=False),
    "dropout": Stream(("replica", "sp", "pp")),
    "tensor": Stream(("replica", "sp", "pp", "tp")),
    "data": Stream(("replica",)),
    "expert": Stream(("rank",)),
    "shared": Stream(()),
}


class Coordinates(NamedTuple):
    """A rank's coordinates in the device mesh. Sizes are left out, so that no key depends on them."""

    rank: int = 0
    dp: int = 0
    sp: int = 0
    pp: int = 0
    tp: int = 0

    @classmethod
    def of(cls, layout: Layout) -> Coordinates:
        return cls(layout.rank, layout.dp_rank, layout.sp_rank, layout.pp_rank, layout.tp_rank)


class Interval(NamedTuple):
    """The part of a run between two re-keyings of the generators: a step, a micro-batch, or the building of models."""

    seed: int
    clock: int = 0
    microbatch: int | None = None
    building: bool = False  # before the first optimizer, at clock 0
    salt: str = ""  # sets a sample's or a DataLoader worker's streams apart from the run's


class MaskCounter(NamedTuple):
    """The counter from which `zerorng.nn` masks get their keys.

    It starts afresh whenever the generators do, but ignores their draws.
    """

    key: str  # the one that the generators were started on
    made: int = 0


class TrackerState(NamedTuple):
    """An immutable snapshot of the tracker: all that decides the next fork's numbers, and the next `zerorng.nn` mask.

    A token names it (see _tokens.py), so a new field must also go into the token's text.
    """

    interval: Interval
    coords: Coordinates
    stream: str
    scope: str = ""  # the labelled fork around this point, whose entries are counted apart
    counts: tuple[tuple[str, int], ...] = ()  # entries so far, sorted by stream
    pinned: tuple[tuple[str, str], ...] = ()  # keys that set_stream_state put in place of the derived ones
    borrowed: bool = False  # `coords` are another rank's, as in a replay
    passes: int | None = None  # forward passes that drew; None unless the host's generators are common to all replicas
    masks: MaskCounter | None = None  # None while the user's own seed is in force

    def count(self, name: str) -> int:
        return dict(self.counts).get(name, 0)

    def with_count(self, name: str, count: int) -> TrackerState:
        return self._replace(counts=tuple(sorted((dict(self.counts) | {name: count}).items())))


def stream_key(state: TrackerState, name: str, stream: Stream, *, clocked: bool = False) -> str:
    """A hash of the seed, the clock, the name and the coordinates that the stream varies over."""
    interval, coords = state.interval, state.coords
    looping = interval.microbatch is not None
    replica = interval.microbatch if looping else coords.dp
    values = {
        "replica": replica,
        "sp": coords.sp,
        "pp": coords.pp,
        "tp": coords.tp,
        # The rank that would hold micro-batch i if each had a replica to itself.
        "rank": [replica, coords.sp, coords.pp, coords.tp] if looping else coords.rank,
    }
    return derive(
        "stream",
        interval.seed if stream.seed is None else stream.seed,
        [interval.clock, looping] if stream.clocked or clocked else None,
        name,
        [[coordinate, values[coordinate]] for coordinate in stream.varies_over],
        interval.salt,
    )


def entries_key(state: TrackerState, name: str, stream: Stream) -> str:
    """The key from which a stream's counted entries come.

    It changes whenever the count restarts, so no entry repeats. A stream without a clock keeps its count from step
    to step, but not into a micro-batch.
    """
    if pinned := dict(state.pinned).get(name):
        return pinned
    key = stream_key(state, name, stream, clocked=state.interval.microbatch is not None)
    return derive(key, "entries", state.scope, stream.clocked and state.interval.building)


def common_key(interval: Interval) -> str:
    """The key of the CPU generator under `draws="same"`, outside forward passes. All ranks have it."""
    return derive("common", interval.seed, interval.clock, interval.salt)
