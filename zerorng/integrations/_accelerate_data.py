"""Keeping Accelerate's data loaders right when replicas draw different numbers."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, SeedableRandomSampler
from torch.utils.data import BatchSampler, SequentialSampler

from zerorng import _layout, rng
from zerorng.integrations._seeding import in_common_order
from zerorng.rng import _hooks as rng_hooks


class _CommonOrderShard(BatchSamplerShard):
    """A rank's share of an order of batches that is the same on all ranks, whichever generator the sampler uses."""

    loader_number: int
    order_epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.order_epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        yield from in_common_order(super().__iter__, self.loader_number, self.order_epoch)
        self.order_epoch += 1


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
    shard.loader_number = number


def spare_default_generator(loader: Any) -> None:
    """Starting a loader draws a seed for its workers. In mid-epoch the unbroken run made no such draw."""
    inner = getattr(loader, "base_dataloader", loader)
    if (seed_and_clock := rng_hooks.seed_and_clock()) is not None and inner.generator is None:
        inner.generator = rng.generator("resumed loader", *seed_and_clock, _layout.world()[0])
