"""Telling whether Python's and NumPy's generators have drawn since some state, or have been seeded anew."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zerorng.rng._generators import HostState

SHORT_SEARCH_WORDS = 2**22  # More draws than a search covers count as a seeding.
LONG_SEARCH_WORDS = 2**27  # for a program's set-up, which may make its data; it takes a second
_FIRST_WORDS, _MOST_WORDS_AT_ONCE = 2**11, 2**20


def follows(now: HostState, then: HostState) -> bool:
    """Whether draws alone lead from `then` to `now`."""
    return None not in words_between(then, now)


def words_between(then: HostState, now: HostState, limit: int = SHORT_SEARCH_WORDS) -> tuple[int | None, int | None]:
    """How many 32-bit words Python's and NumPy's generators have drawn, or None for one that has been seeded.

    Another bit generator than NumPy's default is taken to have drawn none.
    """
    is_twister = now.numpy["bit_generator"] == then.numpy["bit_generator"] == "MT19937"
    numpy = _distance(_numpy_words(then), _numpy_words(now), limit) if is_twister else 0
    return _distance(then.python[1], now.python[1], limit), numpy


def _numpy_words(state: HostState) -> tuple[int, ...]:
    return (*state.numpy["state"]["key"], state.numpy["state"]["pos"])


def _distance(earlier: Sequence[int], later: Sequence[int], limit: int) -> int | None:
    if later == earlier:
        return 0
    (first, second), twister = _twister(later).random_raw(2), _twister(earlier)
    passed, words = 0, twister.random_raw(_FIRST_WORDS)
    while not (places := np.flatnonzero((words[:-1] == first) & (words[1:] == second))).size:
        if (passed := passed + len(words) - 1) >= limit:
            return None
        words = np.concatenate([words[-1:], twister.random_raw(_MOST_WORDS_AT_ONCE)])
    return passed + int(places[0])


def _twister(words: Sequence[int]) -> np.random.MT19937:
    """A Mersenne Twister, given its 624 words and its position."""
    key, scratch = np.array(words[:-1], np.uint32), np.random.MT19937(0)
    np.random.RandomState(scratch).set_state(("MT19937", key, words[-1], 0, 0.0))
    return scratch
