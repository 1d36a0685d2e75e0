"""Keeping Accelerate's data loaders right when replicas draw different numbers."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderShard, SeedableRandomSampler, prepare_data_loader
from torch.utils.data import BatchSampler, SequentialSampler

from zerorng import _layout, rng
from zerorng.data import MicrobatchSampler
from zerorng.integrations._seeding import in_common_order
from zerorng.rng import _hooks as rng_hooks


class _CommonOrderShard(BatchSamplerShard):
    """A rank's share of an order of batches that is the same on all ranks, whichever generator the sampler uses.

    Accelerate counts only epochs that reach their end, so one that was cut short is counted here. A look at the first
    batch, which one rank may take alone, is no epoch.
    """

    loader_number: int
    read_ahead: int  # How many batches the loader takes before it gives its first.
    order_epoch = 0
    _cut_short = 0  # How often this epoch has been.
    _started_at: tuple[int, int] | None = None  # The seed and the clock at the last start, if it may count.
    _batches_read = 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.order_epoch:
            self.order_epoch, self._cut_short, self._started_at = epoch, 0, None

    def continue_epoch(self) -> None:
        """Have the next iterator repeat the order of the last."""
        self._started_at = None

    def __iter__(self) -> Iterator[Any]:
        now = rng_hooks.seed_and_clock()
        if self._started_at is not None and (now != self._started_at or self._batches_read > self.read_ahead):
            self._cut_short += 1
        self._started_at, self._batches_read = now, 0
        labels = [self.loader_number, self.order_epoch] + ["cut short", self._cut_short] * (self._cut_short > 0)
        for batch in in_common_order(super().__iter__, *labels):
            self._batches_read += 1
            yield batch
        self.set_epoch(self.order_epoch + 1)


def is_split_already(loader: Any) -> bool:
    """Whether this is an unprepared loader that gives each rank its own batches."""
    is_prepared = isinstance(loader, DataLoaderShard)
    return not is_prepared and isinstance(getattr(loader, "batch_sampler", None), MicrobatchSampler)


def prepare_whole(loader: Any, accelerator: Any, device_placement: bool | None) -> Any:
    """Prepare a loader as for a job of one rank."""
    prepared = prepare_data_loader(
        loader,
        accelerator.device,
        num_processes=1,
        process_index=0,
        put_on_device=accelerator.device_placement if device_placement is None else device_placement,
        dispatch_batches=False,
        non_blocking=accelerator.non_blocking,
    )
    prepared._is_accelerate_prepared = True  # noqa: SLF001
    return prepared


def shard_of(loader: Any) -> BatchSamplerShard | None:
    """The part of a prepared loader that picks this rank's batches; None for an iterable dataset, or one rank."""
    parts = (getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None))
    return next((part for part in parts if isinstance(part, BatchSamplerShard)), None)


def keep_order_common(loader: Any, number: int) -> None:
    """Protect a prepared loader whose sampler may shuffle with a global generator."""
    shard: Any = shard_of(loader)
    if type(shard) is not BatchSamplerShard:
        return
    batches = shard.batch_sampler
    if type(batches) is BatchSampler and type(batches.sampler) in (SequentialSampler, SeedableRandomSampler):
        return
    if type(batches) is BatchSampler and getattr(batches.sampler, "generator", None) is not None:
        return
    shard.__class__ = _CommonOrderShard
    shard.loader_number, shard.read_ahead = number, 2 + loader.num_workers * (loader.prefetch_factor or 0)


def continue_epoch(loader: Any) -> None:
    """Note that the loader's next iterator resumes an epoch, and so needs the order that it had."""
    if isinstance(shard := shard_of(loader), _CommonOrderShard):
        shard.continue_epoch()


def spare_default_generator(loader: Any) -> None:
    """Starting a loader draws a seed for its workers. In mid-epoch the unbroken run made no such draw."""
    inner = getattr(loader, "base_dataloader", loader)
    if (seed_and_clock := rng_hooks.seed_and_clock()) is not None and inner.generator is None:
        inner.generator = rng.generator("resumed loader", *seed_and_clock, _layout.world()[0])
