"""Telling whether Python's and NumPy's generators have only drawn since some state, or have been seeded anew."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from zerorng.rng._generators import HostState

_SEARCHED_WORDS = (2**11, 2**22)  # a short search first; more draws than the long one count as a seeding


def follows(now: HostState, then: HostState) -> bool:
    """Whether draws alone lead from `then` to `now`. Another bit generator than NumPy's default is taken on trust."""
    pairs = [(now.python[1], then.python[1])]
    if now.numpy["bit_generator"] == then.numpy["bit_generator"] == "MT19937":
        pairs.append((_numpy_words(now), _numpy_words(then)))
    return all(later == earlier or _is_ahead(later, earlier) for later, earlier in pairs)


def _numpy_words(state: HostState) -> tuple[int, ...]:
    return (*state.numpy["state"]["key"], state.numpy["state"]["pos"])


def _is_ahead(later: Sequence[int], earlier: Sequence[int]) -> bool:
    first, second = _outputs(later, 2)
    searches = (_outputs(earlier, count) for count in _SEARCHED_WORDS)
    return any(((words[:-1] == first) & (words[1:] == second)).any() for words in searches)


def _outputs(twister: Sequence[int], count: int) -> np.ndarray:
    """The next words of a Mersenne Twister, given as its 624 words and its position."""
    key, scratch = np.array(twister[:-1], np.uint32), np.random.MT19937(0)
    np.random.RandomState(scratch).set_state(("MT19937", key, twister[-1], 0, 0.0))
    return scratch.random_raw(count)
