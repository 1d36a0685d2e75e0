"""Keeping Accelerate's data loaders right when replicas draw different numbers."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderShard,
    SeedableRandomSampler,
    SkipBatchSampler,
    prepare_data_loader,
)
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, Sampler, SequentialSampler

from zerorng import _layout, rng
from zerorng.data import MicrobatchSampler
from zerorng.integrations._seeding import in_common_order
from zerorng.rng import _hooks as rng_hooks


class _CommonOrder(Sampler[Any]):
    """An order of batches that is the same on all ranks and any number of them, whichever generator the sampler uses.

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
        self._go_to(epoch)

    def _go_to(self, epoch: int) -> None:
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
        self._go_to(self.order_epoch + 1)


class _CommonOrderShard(_CommonOrder, BatchSamplerShard):
    """A rank's share of that order."""


class _Whole(Sampler[Any]):
    """What stands for a batch sampler on one rank, where Accelerate leaves that as it is."""

    def __init__(self, batches: Any) -> None:
        self.whole = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.whole)

    def __len__(self) -> int:
        return len(self.whole)

    def __getattr__(self, name: str) -> Any:
        if name == "whole":
            raise AttributeError(name)
        return getattr(self.whole, name)


class _CommonOrderWhole(_CommonOrder, _Whole):
    """All of that order."""

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.whole, "set_epoch"):
            self.whole.set_epoch(epoch)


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
    return next((part for part in map(_unskipped, parts) if isinstance(part, BatchSamplerShard)), None)


def batch_sampler_of(loader: Any) -> Any:
    """The batch sampler that a prepared loader had before, if any."""
    if (shard := shard_of(loader)) is not None:
        return shard.batch_sampler
    batches = _unskipped(getattr(loader, "batch_sampler", None))
    return batches.whole if isinstance(batches, _Whole) else batches


def _unskipped(batches: Any) -> Any:
    while isinstance(batches, SkipBatchSampler):
        batches = batches.batch_sampler
    return batches


def keep_order_common(loader: Any, number: int, *, even_alone: bool) -> None:
    """Protect a prepared loader whose sampler may shuffle with a global generator."""
    batches = batch_sampler_of(loader)
    if type(batches) is BatchSampler and type(batches.sampler) in (SequentialSampler, SeedableRandomSampler):
        return
    if type(batches) is BatchSampler and getattr(batches.sampler, "generator", None) is not None:
        return
    order: Any = shard_of(loader)
    if type(order) is BatchSamplerShard:
        order.__class__ = _CommonOrderShard
    elif even_alone and order is None and _reads_plain_batches(loader):
        order = vars(loader.base_dataloader)["batch_sampler"] = _CommonOrderWhole(batches)
    else:
        return
    order.loader_number, order.read_ahead = number, 2 + loader.num_workers * (loader.prefetch_factor or 0)


def _reads_plain_batches(loader: Any) -> bool:
    if not isinstance(loader, DataLoaderShard) or type(loader.base_dataloader) is not DataLoader:
        return False
    is_left_alone = isinstance(loader.batch_sampler, MicrobatchSampler | _Whole | SkipBatchSampler | None)
    return not is_left_alone and not isinstance(loader.dataset, IterableDataset)


def continue_epoch(loader: Any) -> None:
    """Note that the loader's next iterator resumes an epoch, and so needs the order that it had."""
    for order in (shard_of(loader), getattr(loader, "batch_sampler", None)):
        if isinstance(order, _CommonOrder):
            order.continue_epoch()


def spare_default_generator(loader: Any) -> None:
    """Starting a loader draws a seed for its workers. In mid-epoch the unbroken run made no such draw."""
    inner = getattr(loader, "base_dataloader", loader)
    if (seed_and_clock := rng_hooks.seed_and_clock()) is not None and inner.generator is None:
        inner.generator = rng.generator("resumed loader", *seed_and_clock, _layout.world()[0])
