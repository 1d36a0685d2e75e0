"""Recognising a shuffle or a split of the data among a program's draws, by its not coming again at the next step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat import cpu_generator
from zerorng.rng import _generators
from zerorng.rng._lineage import LONG_SEARCH_WORDS, words_between

_STEPS_COMPARED = 3
_LEAST_WORDS = 16  # Fewer are a seed or an id.
_TIMES_A_STEP = 2.5  # A first step may also fetch the second one's batch.


class Shuffles:
    """The evidence for shuffles from the host's default generators. Mixup and augmentation draw at every step instead.

    torch's permutations are heard of directly. Python's and NumPy's show only in how far the generators have moved.
    That is measured for three steps, and from then on only if the steps leave them alone.
    """

    def __init__(self) -> None:
        self._longest = 0
        self._steps_since_longest: int | None = None  # None once that length has come again
        self._host_state: _generators.HostState | None = None  # after the last step, while it is watched
        self._words: list[tuple[int | None, ...]] = []  # what each generator drew in the last steps

    def optimizer_built(self) -> None:
        self._host_state = self._host_state or _generators.get_host_state()

    def forget_host(self) -> None:
        self._host_state, self._words = None, []

    def permuted(self, length: int) -> None:
        if length > self._longest:
            self._longest, self._steps_since_longest = length, 0
        elif length == self._longest and self._steps_since_longest:
            self._steps_since_longest = None

    def step_finished(self) -> str | None:
        """What has shuffled, if this step makes that plain."""
        if self._steps_since_longest is not None:
            self._steps_since_longest += 1
            if self._steps_since_longest == _STEPS_COMPARED:
                self._steps_since_longest = None
                return f"torch.randperm({self._longest}) drew from torch's default generator"
        return None if self._host_state is None else self._host_burst(self._host_state)

    def _host_burst(self, before: _generators.HostState) -> str | None:
        self._host_state = _generators.get_host_state()
        self._words = [*self._words, words_between(before, self._host_state, LONG_SEARCH_WORDS)][-_STEPS_COMPARED:]
        if None in self._words[-1]:  # The program has seeded one.
            self.forget_host()
        if len(self._words) < _STEPS_COMPARED:
            return None
        by_generator = [[count or 0 for count in counts] for counts in zip(*self._words, strict=True)]
        if any(all(later) for _, *later in by_generator):
            self.forget_host()
        for name, (first, *later) in zip(("Python", "NumPy"), by_generator, strict=True):
            if first > _LEAST_WORDS + _TIMES_A_STEP * max(later):
                self.forget_host()
                return f"Something between steps, such as a shuffle, drew from {name}'s global generator"
        return None


@functools.cache  # once for each callback; the kernels last as long as the result
def before_default_randperm(callback: Callable[[int], None]) -> torch.library.Library:
    """Call `callback` with the length whenever `torch.randperm` is about to draw from the CPU's default generator.

    A kernel, unlike a replaced function, is reached however the program imported it, and is unseen by compilers.
    """

    def randperm(length: int, *, generator: torch.Generator | None = None, dtype: Any = None, **options: Any) -> Any:
        if cpu_generator.is_default(generator):
            callback(length)
        options["device"] = "cpu"
        result = torch.empty(max(length, 0), dtype=dtype or torch.int64, **options)
        return torch.ops.aten.randperm.generator_out(length, generator=generator, out=result)

    library = torch.library.Library("aten", "IMPL")
    for overload in ("randperm", "randperm.generator"):
        library.impl(overload, randperm, "CPU")
    return library
