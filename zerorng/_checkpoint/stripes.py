"""Which file holds which elements of a tensor, in a form whose size does not depend on the number of files."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Run(NamedTuple):
    """Consecutive elements of a tensor, in one file."""

    file: int
    start: int
    stop: int


class Stripe(NamedTuple):
    """`runs` consecutive runs of `length` elements from `start` on, in the files `file`, `file + stride` and so on."""

    start: int
    file: int
    length: int
    runs: int = 1
    stride: int = 0

    @property
    def stop(self) -> int:
        return self.start + self.runs * self.length


def stripes_of(runs: Iterable[Run]) -> list[Stripe]:
    """Runs that follow each other, as few stripes. An even split among evenly spaced ranks takes at most four."""
    stripes: list[Stripe] = []
    for file, start, stop in runs:
        last = stripes[-1] if stripes else None
        if last and last.length == stop - start and (last.runs == 1 or file == last.file + last.runs * last.stride):
            stripes[-1] = Stripe(last.start, last.file, last.length, last.runs + 1, (file - last.file) // last.runs)
        else:
            stripes.append(Stripe(start, file, stop - start))
    return stripes


def runs_between(stripes: list[Stripe], start: int, stop: int) -> Iterator[Run]:
    """The whole runs that hold any of the elements [start, stop)."""
    while start < stop:
        stripe = stripes[bisect.bisect_right(stripes, start, key=lambda stripe: stripe.start) - 1]
        number = (start - stripe.start) // stripe.length
        first = stripe.start + number * stripe.length
        start = first + stripe.length
        yield Run(stripe.file + number * stripe.stride, first, start)
