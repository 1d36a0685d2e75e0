"""Having Lightning's training loaders give each step the same micro-batches on any number of ranks."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from zerorng.data import MicrobatchSampler
from zerorng.integrations import _conditions
from zerorng.integrations._dealing import check_own_sampler, is_ragged
from zerorng.integrations._windows import Windows, run_order
from zerorng.integrations._worker_draws import have_workers_drawn, watch_workers
from zerorng.rng import _generators


class _WindowBatches(BatchSampler):
    """A rank's batches, cut from its samples of each step as they would be if every micro-batch had a rank to itself.

    A `DistributedSampler` deals single samples, so consecutive ones make other batches on another number of ranks.
    """

    trainer: Any
    per_exchange: int
    done = 0  # How many batches of the next epoch a resumed run has had already.

    def __iter__(self) -> Iterator[list[int]]:
        done, self.done = self.done, 0
        yield from itertools.islice(self._whole_epoch(), done, None)

    def _whole_epoch(self) -> Iterator[list[int]]:
        batches = super().__iter__()
        while window := list(itertools.islice(batches, self.trainer.accumulate_grad_batches)):
            if len(window[-1]) < self.batch_size:  # On several ranks that is a ragged end, whatever is done here.
                yield from window
            else:
                samples, size = list(itertools.chain(*window)), len(window)
                yield from (samples[position::size] for position in run_order(size, self.per_exchange))


def in_windows(loader: Any, trainer: Any, windows: Windows, wrapper_class: type) -> Any:
    """A copy of a training loader that a `DistributedSampler` deals for, or Lightning's `wrapper_class`."""
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if type(batches) is not BatchSampler or type(batches.sampler) not in (DistributedSampler, wrapper_class):
        return loader
    regrouped = _WindowBatches(batches.sampler, batches.batch_size, batches.drop_last)
    regrouped.trainer, regrouped.per_exchange = trainer, windows.per_exchange
    loader = copy.copy(loader)
    vars(loader).update(batch_sampler=regrouped, _iterator=None)  # A built loader refuses the first assignment.
    watch_workers(loader)
    return loader


def recount_batches(checkpoint: dict[str, Any], saved_ranks: int, ranks: int) -> None:
    """Count the batches that a checkpoint has behind it as this number of ranks would have."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for counts in (progress["total"], progress["current"]):
        ready = counts["ready"]  # The stages that its last batch had not reached stay one behind.
        counts.update({stage: math.ceil(ready * saved_ranks / ranks) - (ready - n) for stage, n in counts.items()})


def resume_epoch(trainer: Any) -> None:
    """Have a resumed run's loader go on with the batch that comes next.

    Lightning would start the epoch's data anew. It has also started the loader's workers on the first epoch's order.
    """
    loop, loaders = trainer.fit_loop, training_loaders(trainer)
    batches: Any = getattr(loaders[0], "batch_sampler", None) if len(loaders) == 1 else None
    if not isinstance(batches, _WindowBatches):
        return
    epochs, progress = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    is_over = progress.is_last_batch or progress.current.processed >= trainer.num_training_batches
    batches.done = 0 if is_over else progress.current.processed
    cast(DistributedSampler, batches.sampler).set_epoch(max(epochs.processed, epochs.started * is_over))
    with _generators.preserved():
        iter(loop._data_fetcher)  # noqa: SLF001


def training_loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)  # noqa: SLF001


def check_loader(loader: Any, windows: Windows, *, last_batch: int | None) -> None:
    """Tell if a training loader deals otherwise than it would on one rank. `last_batch` counts a finished epoch's."""
    batches = getattr(loader, "batch_sampler", None)
    if have_workers_drawn(loader):
        windows.conditions.tell(_conditions.DRAWS)
    if isinstance(batches, MicrobatchSampler):
        check_own_sampler(batches, windows)
    elif not isinstance(batches, _WindowBatches):
        is_stream = isinstance(getattr(loader, "dataset", None), IterableDataset)
        windows.conditions.tell(_conditions.OWN_DEALING, what="iterable data set" if is_stream else "own sampler")
    elif last_batch is not None and _has_ragged_end(batches, last_batch):
        windows.conditions.tell(_conditions.RAGGED)


def _has_ragged_end(batches: _WindowBatches, taken: int) -> bool:
    if taken != len(batches) and min(taken, len(batches)) % batches.trainer.accumulate_grad_batches:
        return True  # limit_train_batches has ended it in mid-step, or a longer loader has had it start again there.
    if taken < len(batches):
        return False
    sampler: Any = batches.sampler
    samples, ranks = len(sampler.dataset), sampler.num_replicas
    is_padded_to_more = len(batches) * ranks > samples // batches.batch_size
    return is_padded_to_more or is_ragged(samples, batches.batch_size, ranks, drop_last=batches.drop_last)
