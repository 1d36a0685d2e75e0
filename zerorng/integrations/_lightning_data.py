"""Having Lightning's training loaders give each step the same micro-batches on any number of ranks."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from zerorng.data import MicrobatchSampler
from zerorng.integrations import _conditions
from zerorng.integrations._dealing import check_own_sampler, is_ragged
from zerorng.integrations._windows import Windows, run_order
from zerorng.integrations._worker_draws import have_workers_drawn, watch_workers


class _WindowBatches(BatchSampler):
    """A rank's batches, cut from its samples of each step as they would be if every micro-batch had a rank to itself.

    A `DistributedSampler` deals single samples, so consecutive ones make other batches on another number of ranks.
    """

    trainer: Any
    per_exchange: int

    def __iter__(self) -> Iterator[list[int]]:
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
    if taken < len(batches):  # limit_train_batches
        return bool(taken % batches.trainer.accumulate_grad_batches)
    sampler: Any = batches.sampler
    samples, ranks = len(sampler.dataset), sampler.num_replicas
    is_padded_to_more = len(batches) * ranks > samples // batches.batch_size
    return is_padded_to_more or is_ragged(samples, batches.batch_size, ranks, drop_last=batches.drop_last)
