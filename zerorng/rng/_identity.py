"""Naming a micro-batch's randomness, and entering it again."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from zerorng.rng import _forward
from zerorng.rng._keys import check_count, check_seed
from zerorng.rng._registry import streams
from zerorng.rng._saved import describe_streams, parse_streams
from zerorng.rng._streams import BUILT_IN, Coordinates, Interval
from zerorng.rng._tracker import tracker


@dataclass(frozen=True)
class Identity:
    """A record of all that this rank's draws depend on, from the start of the present micro-batch or step."""

    seed: int
    clock: int
    microbatch: int | None
    rank: int
    dp_rank: int
    sp_rank: int
    pp_rank: int
    tp_rank: int
    stream: str  # the one that was current at that start
    _stream_seeds: tuple[tuple[str, int], ...] = field(repr=False)
    _added_streams: str = field(repr=False)  # as JSON, so that the record can be hashed
    _has_same_draws: bool = field(default=False, repr=False)

    @property
    def stream_seeds(self) -> dict[str, int]:
        """What `rng.streams()` gave."""
        return dict(self._stream_seeds)

    def as_dict(self) -> dict[str, Any]:
        """The record as values that JSON can hold. `rng.replay` takes this too."""
        plain = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        plain |= {"draws": "same"} if self._has_same_draws else {}
        return plain | {"stream_seeds": self.stream_seeds, "added_streams": json.loads(self._added_streams)}


def identity() -> Identity:
    """A record to log beside a micro-batch. Taking it draws nothing."""
    state, seeds = tracker.state(bind=False), tuple(streams().items())
    interval, added = state.interval, json.dumps(describe_streams())
    stream, same = tracker.seeded_run().first_stream, tracker.seeded_run().draws == "same"
    return Identity(interval.seed, interval.clock, interval.microbatch, *state.coords, stream, seeds, added, same)


@contextlib.contextmanager
def replay(record: Identity | Mapping[str, Any]) -> Iterator[None]:
    """Draw as that rank did from the start of that micro-batch or step, then put everything back.

    It needs no process group and no seed. Python's and NumPy's generators repeat a micro-batch's draws, and
    outside one are only seeded.
    """
    fields = record.as_dict() if isinstance(record, Identity) else record
    try:
        microbatch = None if fields["microbatch"] is None else check_count("microbatch", fields["microbatch"])
        clock, stream = check_count("clock", fields["clock"]), fields["stream"]
        interval = Interval(check_seed(fields["seed"]), clock, microbatch, building=stream == "init" and clock == 0)
        coords = Coordinates(
            *(check_count(name, fields[name]) for name in ("rank", "dp_rank", "sp_rank", "pp_rank", "tp_rank"))
        )
        added, logged = parse_streams(fields["added_streams"]), dict(fields["stream_seeds"])
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"This is not an identity ({error!r}). Pass rng.identity() or its as_dict().") from error
    with tracker.preserved():
        tracker.use_streams(BUILT_IN | added)
        is_same = fields.get("draws") == "same"
        tracker.begin(interval, coords, stream, borrowed=True, draws="same" if is_same else None)
        if is_same:
            _forward.start_watching()
        if streams() != logged:
            raise ValueError(
                "This identity's stream seeds don't follow from its other fields. It was edited, or taken inside a "
                "data set, or a log rounded its 64-bit integers. Store as_dict() with json.dumps."
            )
        tracker.tokens.mark_boundary()
        try:
            yield
        finally:
            tracker.tokens.mark_boundary()
