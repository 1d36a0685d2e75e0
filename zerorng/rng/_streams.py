"""Streams and their keys, as pure data: no generator is touched here."""

from __future__ import annotations

from typing import NamedTuple

from zerorng._layout import Layout
from zerorng.rng._keys import derive

COORDINATES = ("replica", "sp", "pp", "tp", "rank")


class Stream(NamedTuple):
    """What a stream's key depends on."""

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


class Place(NamedTuple):
    """A rank's coordinates. Sizes are left out, so that no key depends on them."""

    rank: int = 0
    dp: int = 0
    sp: int = 0
    pp: int = 0
    tp: int = 0

    @classmethod
    def of(cls, layout: Layout) -> Place:
        return cls(layout.rank, layout.dp_rank, layout.sp_rank, layout.pp_rank, layout.tp_rank)


class Moment(NamedTuple):
    """The stretch of a run between two re-keyings."""

    seed: int
    clock: int = 0
    microbatch: int | None = None
    building: bool = False  # before the first optimizer, at clock 0
    salt: str = ""  # sets a sample's or a DataLoader worker's streams apart from the run's


class Masks(NamedTuple):
    """Where the `zerorng.nn` masks stand. They start afresh whenever the generators do, but ignore their draws."""

    key: str  # the one that the generators were started on
    made: int = 0


class Frame(NamedTuple):
    """All that decides which numbers the next fork, and the next `zerorng.nn` mask, give."""

    moment: Moment
    place: Place
    stream: str
    scope: str = ""  # the labelled fork around this point, whose entries are counted apart
    counts: tuple[tuple[str, int], ...] = ()  # entries so far, sorted by stream
    pinned: tuple[tuple[str, str], ...] = ()  # keys that set_stream_state put in place of the derived ones
    borrowed: bool = False  # `place` is not this process's own
    masks: Masks | None = None  # None while the user's own seed is in force

    def count(self, name: str) -> int:
        return dict(self.counts).get(name, 0)

    def with_count(self, name: str, count: int) -> Frame:
        return self._replace(counts=tuple(sorted((dict(self.counts) | {name: count}).items())))


def stream_key(frame: Frame, name: str, stream: Stream, *, clocked: bool = False) -> str:
    """A hash of the seed, the clock, the name and the coordinates that the stream varies over."""
    moment, place = frame.moment, frame.place
    looping = moment.microbatch is not None
    replica = moment.microbatch if looping else place.dp
    values = {
        "replica": replica,
        "sp": place.sp,
        "pp": place.pp,
        "tp": place.tp,
        # The rank that would hold micro-batch i if each had a replica to itself.
        "rank": [replica, place.sp, place.pp, place.tp] if looping else place.rank,
    }
    return derive(
        "stream",
        moment.seed if stream.seed is None else stream.seed,
        [moment.clock, looping] if stream.clocked or clocked else None,
        name,
        [[coordinate, values[coordinate]] for coordinate in stream.varies_over],
        moment.salt,
    )


def entries_key(frame: Frame, name: str, stream: Stream) -> str:
    """The key from which a stream's counted entries come.

    It changes whenever the count restarts, so no entry repeats. A stream without a clock keeps its count from step
    to step, but not into a micro-batch.
    """
    if pinned := dict(frame.pinned).get(name):
        return pinned
    key = stream_key(frame, name, stream, clocked=frame.moment.microbatch is not None)
    return derive(key, "entries", frame.scope, stream.clocked and frame.moment.building)
