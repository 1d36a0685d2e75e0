"""Which samples make up each micro-batch, and which micro-batches are this replica's."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import Sampler

from zerorng import _layout
from zerorng._layout import Layout
from zerorng._plan.runs import runs_of
from zerorng.comm._launch import warn_if_unjoined
from zerorng.data._course import Course
from zerorng.data._shuffle import shuffled
from zerorng.data._threads import pass_started
from zerorng.data._watch import Watch
from zerorng.rng._keys import as_seed, check_count, check_seed, derive
from zerorng.rng._tracker import tracker

_WINDOW = 4096  # positions of the shuffle worked out at a time


class _Default(int):
    """An integer that can be told from an equal one that the caller passed."""


FROM_THE_START = _Default(0)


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

    Args:
        per_exchange: The loop's, which decides the replica that each micro-batch falls to.
        label: Gives this sampler its own order and sample seeds. Without it, samplers of equal length have one order.
        start_sample: Where `start_step` begins, counted over all epochs, if earlier steps had another size.
        check: Warn if `microbatches` is not the loop's count, or a resume doesn't go on where the run stopped.
    """

    def __init__(
        self,
        dataset: Sized | int,
        microbatch_size: int,
        microbatches: int,
        *,
        per_exchange: int = 1,
        start_step: int = FROM_THE_START,
        stop_step: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int | None = None,
        layout: Layout | None = None,
        label: str | None = None,
        start_sample: int | None = None,
        check: bool = True,
    ) -> None:
        if not isinstance(dataset, Sized) and not hasattr(dataset, "__index__"):
            raise TypeError(f"dataset is a {type(dataset).__name__}, which has no length. Pass a map-style data set.")
        self._length = check_count("len(dataset)", len(dataset) if isinstance(dataset, Sized) else dataset, 1)
        if self._length >= 2**63:
            raise ValueError(f"len(dataset)={self._length} is too large. Pass fewer than 2**63 samples.")
        self._microbatch_size = check_count("microbatch_size", microbatch_size, 1)
        self._microbatches = check_count("microbatches", microbatches, 1)
        self._per_exchange = min(check_count("per_exchange", per_exchange, 1), self._microbatches)
        self._start_step = check_count("start_step", start_step)
        self._stop_step = None if stop_step is None else check_count("stop_step", stop_step)
        self._shuffle, self._layout = shuffle, layout
        self._seed = None if seed is None else check_seed(seed)
        self._has_start_step, self._check = start_step is not FROM_THE_START, check
        if not isinstance(label, str | None):
            raise TypeError(f'label={label!r} is a {type(label).__name__}. Pass a string, such as "photos".')
        step_size = self._microbatch_size * self._microbatches
        origin = (0, 0) if start_sample is None else (self._start_step, check_count("start_sample", start_sample))
        self._course = Course(self._length, label or "", step_size, bool(drop_last), *origin)
        if drop_last and self._length < step_size:
            raise ValueError(
                f"With drop_last=True, {self._length} samples don't fill one step of {step_size}. "
                "Use smaller or fewer micro-batches, or drop_last=False."
            )

    def epoch_of(self, step: int) -> int:
        """The epoch in which `step` begins."""
        return self._course.position(self._check_step(step)) // self._length

    def indices(self, step: int, microbatch: int) -> list[int]:
        """The samples of one micro-batch, whichever replica it falls to."""
        if check_count("microbatch", microbatch) >= self._microbatches:
            raise ValueError(f"microbatch={microbatch} is past the end. A step has {self._microbatches}, from 0.")
        return self._indices(self._run_seed(), self._check_step(step), microbatch)

    def __iter__(self) -> Iterator[list[int]]:
        seed, own = self._run_seed(), self._own_microbatches()
        if not own:  # an endless search for none would hang
            return iter(())
        pass_started()
        stop = self._stop_step
        steps = itertools.count(self._start_step) if stop is None else range(self._start_step, stop)
        batches = (self._indices(seed, step, microbatch) for step in steps for microbatch in own)
        return self._watched(batches) if self._check else batches

    def __len__(self) -> int:
        if self._stop_step is None:
            raise TypeError("This sampler is endless, so it has no length. Give it stop_step.")
        return len(range(self._start_step, self._stop_step)) * len(self._own_microbatches())

    def _watched(self, batches: Iterable[list[int]]) -> Iterator[list[int]]:
        is_placed = self._has_start_step or self._course.first_position > 0
        watch = Watch(self._course, (self._microbatches, self._per_exchange), self._start_step if is_placed else None)
        for batch in batches:
            watch.batch_read()
            yield batch

    def _check_step(self, step: int) -> int:
        """`start_sample` says nothing of the steps before `start_step`."""
        return check_count("step", step, self._course.first_step)

    def _run_seed(self) -> int:
        seed = tracker.seeded_run().seed if self._seed is None else self._seed
        return as_seed(derive("sampler", seed, self._course.label)) if self._course.label else seed

    def _own_microbatches(self) -> list[int]:
        if self._layout is None:
            warn_if_unjoined("zerorng.data")
        layout = self._layout or _layout.current()
        return list(itertools.chain(*runs_of(self._microbatches, self._per_exchange, layout.dp_rank, layout.dp_size)))

    def _indices(self, seed: int, step: int, microbatch: int) -> list[int]:
        first = self._course.position(step) + microbatch * self._microbatch_size
        indices: list[int] = []
        for position in range(first, first + self._microbatch_size):
            epoch, index = divmod(position, self._length)
            if self._shuffle:
                index = _window(seed, epoch, self._length, index // _WINDOW)[index % _WINDOW]
            indices.append(SampleIndex(index, seed, epoch))
        return indices


@functools.lru_cache(maxsize=8)
def _window(seed: int, epoch: int, length: int, number: int) -> list[int]:
    return shuffled(derive("shuffle", seed, epoch), length, number * _WINDOW, min((number + 1) * _WINDOW, length))
