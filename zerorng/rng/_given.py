"""Seeds that the program gave. None is dropped or replaced without a notice."""

from __future__ import annotations

import itertools
import random

import numpy as np
import torch

from zerorng._compat import cpu_generator
from zerorng._messages import warn
from zerorng.rng import _generators
from zerorng.rng._lineage import LONG_SEARCH_WORDS, SHORT_SEARCH_WORDS, words_between
from zerorng.rng._tokens import is_token
from zerorng.rng._tracker import tracker

_STEPS_WATCHED = 2  # after a manual seed: the one that it lasts for, and the next


class GivenSeeds:
    """The seed that the program gave to zerorng, and those that it gave to the generators behind zerorng's back."""

    def __init__(self) -> None:
        self.restart(None)

    def restart(self, seed: int | None, *, is_kept: bool = False) -> None:
        """Begin a run whose generators have just been seeded. `seed` is None if the program didn't choose it."""
        self._seed, self._is_kept = seed, is_kept
        self._host_at_start = None if tracker.run is None else _generators.get_host_state()
        self._replaced_by: set[int] = set()
        self._last_state_dict: tuple[int, int] | None = None  # the seed and clock of the last one loaded
        self._has_told_of_manual_seed = self._has_told_of_replay = False
        self._steps_left = 0
        self._lapsed: int | None = None  # a manual seed that the last re-keying ended
        self._keyed: _generators.TorchState | None = None  # torch's generators just after that

    def earlier_seed(self) -> int | None:
        """The seed that the program set before it called `init` with none."""
        if not is_token(initial_seed := torch.initial_seed()):
            return initial_seed if cpu_generator.is_programs_seed(initial_seed) else _fresh_numpy_seed()
        return self._seed if tracker.run is not None and tracker.run.building else None

    def outranks(self, saved_seed: int | None) -> bool:
        """Whether a load must leave out a random state of this seed."""
        return self._is_kept and tracker.run is not None and saved_seed != self._seed

    def conflict(self, saved_seed: int | None, source: str) -> str | None:
        """A notice if loading `source` replaces the given seed, unless the program has heard it."""
        if self._seed is None or saved_seed in (None, self._seed, *self._replaced_by):
            return None
        return (
            f"{source} has seed {saved_seed}, which replaces the seed={self._seed} that this run was given. To start a "
            f"new run from it, call zerorng.init(seed={self._seed}, keep_seed=True). To resume it, give "
            f"seed={saved_seed} or none."
        )

    def note_loaded(self, saved_seed: int | None) -> None:
        if saved_seed is not None:
            self._replaced_by.add(saved_seed)
        self._steps_left, self._lapsed = 0, None

    def note_state_dict(self, seed: int, clock: int) -> bool:
        """Note an optimizer's state that is being loaded, and return whether the last one was the same."""
        last, self._last_state_dict = self._last_state_dict, (seed, clock)
        return last == (seed, clock)

    def tell_of_replay(self) -> None:
        if not self._has_told_of_replay:
            self._has_told_of_replay = True
            warn(
                "This optimizer state has been loaded before, and it holds the position of the random streams, so the "
                "same shuffles and masks come again. For new ones, as in each fold, call zerorng.init(seed=another, "
                "keep_seed=True) before loading. To repeat them, call zerorng.init() with the same seed."
            )

    def optimizer_built(self, seed: int | None) -> None:
        """Tell of the seeds that building an optimizer is about to drop."""
        run = tracker.seeded_run()
        if seed not in (None, run.seed, self._seed):
            self._seed = seed
            self._replaced_by.add(run.seed)
            warn(
                f"The optimizer's seed={seed} has no effect: a checkpoint of seed {run.seed} was loaded before. To "
                f"start a new run from it, call zerorng.init(seed={seed}, keep_seed=True) first."
            )
        if run.building and (call := self._other_seeding(run.seed)) is not None:
            self._tell_of_manual_seed(call, "building the optimizer")
        self._steps_left, self._lapsed = 0, None

    def _other_seeding(self, run_seed: int) -> str | None:
        if (manual := tracker.manual_seed()) is not None:
            return None if manual == run_seed else f"torch.manual_seed({manual})"
        if self._host_at_start is None or tracker.seeded_run().draws == "same":  # Those go on as they were seeded.
            return None
        now = _generators.get_host_state()
        numpy = np.random.RandomState(run_seed % 2**32).get_state(legacy=False)
        starts = [self._host_at_start, _generators.HostState(random.Random(run_seed).getstate(), numpy)]
        unexplained = {"random.seed()": 0, f"np.random.seed({'' if (n := _fresh_numpy_seed()) is None else n})": 1}
        for limit, start in itertools.product((0, SHORT_SEARCH_WORDS, LONG_SEARCH_WORDS), starts):
            counts = words_between(start, now, limit)
            if not (unexplained := {call: kind for call, kind in unexplained.items() if counts[kind] is None}):
                return None
        return next(iter(unexplained))

    def before_rekeying(self) -> None:
        """Tell if a manual seed has lapsed, and draws have followed that the program took to be its own."""
        if self._has_told_of_manual_seed:
            return
        if (manual := tracker.manual_seed()) is not None:
            run = tracker.seeded_run()
            is_watched = run.before_loop is None and manual != run.seed and not run.building
            self._lapsed, self._steps_left = (manual, _STEPS_WATCHED) if is_watched else (None, 0)
        elif self._steps_left and self._keyed is not None and _has_drawn(self._keyed):
            self._tell_of_manual_seed(f"torch.manual_seed({self._lapsed})", "the next step or micro-batch")

    def after_rekeying(self, *, is_step: bool = False) -> None:
        if self._steps_left:
            self._steps_left -= is_step
            self._keyed = _generators.get_torch_state()

    def _tell_of_manual_seed(self, call: str, end: str) -> None:
        self._has_told_of_manual_seed, self._steps_left, self._lapsed = True, 0, None
        warn(
            f"{call} came after zerorng was seeded, and held only until {end}. Dropout masks and all later draws "
            f"follow zerorng's seed={tracker.seeded_run().seed}, whatever it was given. Pass your seed to "
            "zerorng.init(seed=...) in its place, or seed one block `with zerorng.rng.seeded(seed):`."
        )


def _fresh_numpy_seed() -> int | None:
    """What `np.random.seed` was given, which shows only until the next draw."""
    state = _generators.get_host_state().numpy
    if state["bit_generator"] != "MT19937":
        return None
    key = state["state"]["key"]
    return key[0] if key == np.random.RandomState(key[0]).get_state()[1].tolist() else None  # type: ignore[index]


def _has_drawn(keyed: _generators.TorchState) -> bool:
    state = tracker.last_state()
    if state.passes or (state.masks and state.masks.made):
        return True
    return any(_generators.moved_since(keyed, loaders=1))


given = GivenSeeds()
