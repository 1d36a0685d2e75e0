"""Which samples make up each micro-batch, and which micro-batches are this replica's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from zerorng import _layout
from zerorng._layout import Layout
from zerorng.data._shuffle import shuffled
from zerorng.rng._keys import check_count, check_seed, derive
from zerorng.rng._tracker import tracker

_WINDOW = 4096  # positions of the shuffle worked out at a time


class SampleIndex(int):
    """A sample's index that also carries a seed and an epoch, to a `SeededDataset` in any worker.

    It is an `int`, so any other data set accepts it too.
    """

    seed: int
    epoch: int

    def __new__(cls, index: int, seed: int, epoch: int) -> SampleIndex:
        self = super().__new__(cls, index)
        self.seed, self.epoch = seed, epoch
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleIndex, (int(self), self.seed, self.epoch)


class MicrobatchSampler(Sampler[list[int]]):
    """A `batch_sampler` that yields this replica's micro-batches in the order of `zerorng.microbatches(microbatches)`.

    Epochs follow one another, each shuffled anew, from `start_step` up to `stop_step` or for ever. What micro-batch
    `i` of a step holds does not depend on the number of replicas. A step may cover two epochs, so no sample is
    dropped or repeated; with `drop_last`, an epoch ends at its last whole step instead. `dataset` may be a length.

    `seed` and `layout` default to the run's at the time that iteration starts, so a loaded seed counts.
    """

    def __init__(
        self,
        dataset: Sized | int,
        microbatch_size: int,
        microbatches: int,
        *,
        start_step: int = 0,
        stop_step: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        layout: Layout | None = None,
    ) -> None:
        if not isinstance(dataset, Sized) and not hasattr(dataset, "__index__"):
            raise TypeError(f"dataset is a {type(dataset).__name__}, which has no length. Pass a map-style data set.")
        self._length = check_count("len(dataset)", len(dataset) if isinstance(dataset, Sized) else dataset, 1)
        if self._length >= 2**63:
            raise ValueError(f"len(dataset)={self._length} is too large. Pass fewer than 2**63 samples.")
        self._microbatch_size = check_count("microbatch_size", microbatch_size, 1)
        self._microbatches = check_count("microbatches", microbatches, 1)
        self._start_step = check_count("start_step", start_step)
        self._stop_step = None if stop_step is None else check_count("stop_step", stop_step)
        self._shuffle, self._layout = shuffle, layout
        self._seed = None if seed is None else check_seed(seed)
        self._step_size = self._microbatch_size * self._microbatches
        self._epoch_size = self._length - (self._length % self._step_size if drop_last else 0)
        if self._epoch_size == 0:
            raise ValueError(
                f"With drop_last=True, {self._length} samples don't fill one step of {self._step_size}. "
                "Use smaller or fewer micro-batches, or drop_last=False."
            )

    def epoch_of(self, step: int) -> int:
        """The epoch in which `step` begins."""
        return check_count("step", step) * self._step_size // self._epoch_size

    def indices(self, step: int, microbatch: int) -> list[int]:
        """The samples of one micro-batch, whichever replica it falls to."""
        if check_count("microbatch", microbatch) >= self._microbatches:
            raise ValueError(f"microbatch={microbatch} is past the end. A step has {self._microbatches}, from 0.")
        return self._indices(self._run_seed(), check_count("step", step), microbatch)

    def __iter__(self) -> Iterator[list[int]]:
        seed, own = self._run_seed(), self._own_microbatches()
        if not own:  # an endless search for none would hang
            return iter(())
        stop = self._stop_step
        steps = itertools.count(self._start_step) if stop is None else range(self._start_step, stop)
        return (self._indices(seed, step, microbatch) for step in steps for microbatch in own)

    def __len__(self) -> int:
        if self._stop_step is None:
            raise TypeError("This sampler is endless, so it has no length. Give it stop_step.")
        return len(range(self._start_step, self._stop_step)) * len(self._own_microbatches())

    def _run_seed(self) -> int:
        return tracker.seeded_run().seed if self._seed is None else self._seed

    def _own_microbatches(self) -> range:
        layout = self._layout or _layout.current()
        return range(layout.dp_rank, self._microbatches, layout.dp_size)

    def _indices(self, seed: int, step: int, microbatch: int) -> list[int]:
        first = step * self._step_size + microbatch * self._microbatch_size
        indices: list[int] = []
        for position in range(first, first + self._microbatch_size):
            epoch, index = divmod(position, self._epoch_size)
            if self._shuffle:
                index = _window(seed, epoch, self._length, index // _WINDOW)[index % _WINDOW]
            indices.append(SampleIndex(index, seed, epoch))
        return indices


@functools.lru_cache(maxsize=8)
def _window(seed: int, epoch: int, length: int, number: int) -> list[int]:
    return shuffled(derive("shuffle", seed, epoch), length, number * _WINDOW, min((number + 1) * _WINDOW, length))
