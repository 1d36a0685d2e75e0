"""Telling whether Python's and NumPy's generators have drawn since some state, or have been seeded anew."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zerorng.rng._generators import HostState

_SEARCHED_WORDS = (2**11, 2**22)  # a short search first; more draws than the long one count as a seeding


def follows(now: HostState, then: HostState) -> bool:
    """Whether draws alone lead from `then` to `now`."""
    return None not in words_between(then, now)


def words_between(then: HostState, now: HostState) -> tuple[int | None, int | None]:
    """How many 32-bit words Python's and NumPy's generators have drawn, or None for one that has been seeded.

    Another bit generator than NumPy's default is taken to have drawn none.
    """
    is_twister = now.numpy["bit_generator"] == then.numpy["bit_generator"] == "MT19937"
    numpy = _distance(_numpy_words(then), _numpy_words(now)) if is_twister else 0
    return _distance(then.python[1], now.python[1]), numpy


def _numpy_words(state: HostState) -> tuple[int, ...]:
    return (*state.numpy["state"]["key"], state.numpy["state"]["pos"])


def _distance(earlier: Sequence[int], later: Sequence[int]) -> int | None:
    if later == earlier:
        return 0
    first, second = _outputs(later, 2)
    for count in _SEARCHED_WORDS:
        words = _outputs(earlier, count)
        if (places := np.flatnonzero((words[:-1] == first) & (words[1:] == second))).size:
            return int(places[0])
    return None


def _outputs(twister: Sequence[int], count: int) -> np.ndarray:
    """The next words of a Mersenne Twister, given as its 624 words and its position."""
    key, scratch = np.array(twister[:-1], np.uint32), np.random.MT19937(0)
    np.random.RandomState(scratch).set_state(("MT19937", key, twister[-1], 0, 0.0))
    return scratch.random_raw(count)
