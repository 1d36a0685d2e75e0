"""Recognising a shuffle or a split of the data among a program's draws, by its not coming again at the next step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from zerorng._compat import cpu_generator
from zerorng.rng import _generators
from zerorng.rng._lineage import words_between

_STEPS_COMPARED = 3
_LEAST_WORDS = 16  # Fewer are a seed or an id.
_TIMES_A_STEP = 2.5  # A first step may also fetch the second one's batch.


class Shuffles:
    """The evidence for shuffles from the host's default generators. Mixup and augmentation draw at every step instead.

    torch's permutations are heard of directly. Python's and NumPy's show only in how far the generators have moved.
    """

    def __init__(self) -> None:
        self._longest = 0
        self._steps_since_longest: int | None = None  # None once that length has come again
        self._host_states: list[_generators.HostState] = []

    def optimizer_built(self) -> None:
        self._host_states = [_generators.get_host_state()]

    def generators_replaced(self) -> None:
        self._host_states = []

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
        if self._host_states:
            self._host_states.append(_generators.get_host_state())
            if len(self._host_states) > _STEPS_COMPARED:
                states, self._host_states = self._host_states, []
                return _busier_at_first(states)
        return None


def _busier_at_first(states: list[_generators.HostState]) -> str | None:
    by_step = list(map(words_between, states, states[1:]))
    for name, (first, *later) in zip(("Python", "NumPy"), zip(*by_step, strict=True), strict=True):
        if first is not None and None not in later and first > _LEAST_WORDS + _TIMES_A_STEP * max(later):
            return f"Something before the first step, such as a shuffle, drew from {name}'s global generator"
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
