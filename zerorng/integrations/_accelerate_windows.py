"""Having Accelerate's loaders give each step the same batches on any number of ranks, or telling why they don't."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

import torch
from accelerate.data_loader import (
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
    get_sampler,
)
from accelerate.state import GradientState
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset

from zerorng import _layout
from zerorng.data import MicrobatchSampler
from zerorng.integrations import _conditions
from zerorng.integrations._accelerate_data import batch_sampler_of, shard_of
from zerorng.integrations._dealing import check_own_sampler, is_ragged
from zerorng.integrations._windows import Windows, run_order
from zerorng.integrations._worker_draws import have_workers_drawn, watch_workers


class _InRuns:
    """What a prepared loader gains: `run_order` in each window, and a memory of where its shuffle began.

    The first batch of a window is the same in either order, and the script's use of it shows whether the loader is one
    for training. Any other keeps its order.
    """

    per_exchange: int
    has_started_window = False
    epoch_start: torch.Tensor | None = None  # The state of its sampler's generator.
    end_of_dataloader: bool
    gradient_state: Any

    def __iter__(self) -> Iterator[Any]:
        if (generator := _shuffling_generator(self)) is not None:
            self.epoch_start = generator.get_state()
        batches = super().__iter__()  # type: ignore[misc]
        for batch in batches:
            self.has_started_window = False
            yield batch
            if self.has_started_window and 1 < self.per_exchange < self.gradient_state.num_steps:
                yield from self._rest_of_window(batches)

    def _rest_of_window(self, batches: Iterator[Any]) -> Iterator[Any]:
        rest: dict[int, Any] = {}
        while len(rest) + 1 < self.gradient_state.num_steps and not self.end_of_dataloader:
            rest[len(rest) + 1] = next(batches)
        is_the_end = self.end_of_dataloader
        for position in run_order(len(rest) + 1, self.per_exchange)[1:]:
            self.end_of_dataloader = is_the_end and len(rest) == 1
            yield rest.pop(position)


class _Shard(_InRuns, DataLoaderShard):
    """A loader with which each rank reads its own batches."""


class _Dispatcher(_InRuns, DataLoaderDispatcher):
    """A loader with which rank 0 reads for all."""

    def __iter__(self) -> Iterator[Any]:
        """Its batches are slices of one tensor. Matrix products round differently at addresses that are not aligned."""
        for batch in super().__iter__():
            yield recursively_apply(torch.clone, batch)


def adopt_loader(loader: Any, per_exchange: int) -> None:
    """Change a loader that Accelerate has just prepared."""
    kind = {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader))
    if kind is not None:
        vars(object)["__class__"].__set__(loader, kind)  # Accelerate hides `__class__` behind a property.
        loader.per_exchange = 1 if is_in_runs_already(loader) else per_exchange
        watch_workers(loader.base_dataloader)


def is_in_runs_already(loader: Any) -> bool:
    return isinstance(batch_sampler_of(loader), MicrobatchSampler)


def seed_sampler_as_for_several_ranks(loader: Any) -> None:
    """On several ranks Accelerate gives a shuffling sampler a generator of its own. On one it would not."""
    if (
        not isinstance(loader.dataset, IterableDataset)
        and getattr(sampler := get_sampler(loader), "generator", 0) is None
    ):
        seed = int(torch.empty((), dtype=torch.int64).random_().item())
        sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seed)


def note_microbatch(loader: Any, position: int, size: int, windows: Windows) -> None:
    """Tell the loader that is being read that `accumulate` has taken its latest batch."""
    if isinstance(loader, _InRuns):
        loader.has_started_window = position == 0
    elif loader is not None and 1 < windows.per_exchange < size and not is_in_runs_already(loader):
        windows.conditions.tell(_conditions.UNORDERED, even_alone=True, per_exchange=windows.per_exchange)


def check_loader(loader: Any, windows: Windows) -> None:
    """Tell if the loader that training reads deals otherwise than it would on one rank."""
    if loader is None:
        return
    ranks, shard = _layout.world()[1], shard_of(loader)
    if have_workers_drawn(loader):
        windows.conditions.tell(_conditions.DRAWS)
    if is_in_runs_already(loader):
        check_own_sampler(batch_sampler_of(loader), windows)
    elif ranks == 1:
        return
    elif shard is not None and shard.num_processes != ranks:
        windows.conditions.tell(_conditions.OWN_DEALING, what="batch sampler")
    elif (
        shard is None
        and not isinstance(loader, DataLoaderDispatcher)
        and type(loader.dataset) is not IterableDatasetShard
    ):
        windows.conditions.tell(_conditions.OWN_DEALING, what="sharded data set")
    elif loader.end_of_dataloader and _has_ragged_end(loader, shard, ranks):
        windows.conditions.tell(_conditions.RAGGED)


def _has_ragged_end(loader: Any, shard: Any, ranks: int) -> bool:
    """An end that can't be measured counts as ragged."""
    if shard is not None:
        batches = shard.batch_sampler
        if shard.batch_size is None or not isinstance(samples := getattr(batches, "sampler", None), Sized):
            return not isinstance(batches, Sized) or len(batches) % ranks > 0
        size, drop_last, is_split = shard.batch_size, shard.drop_last, shard.split_batches
    elif isinstance(loader, DataLoaderDispatcher):
        size, drop_last, is_split = batch_sampler_of(loader).batch_size, loader._drop_last, loader.split_batches  # noqa: SLF001
        if not drop_last:
            return bool(loader.remainder != size * (1 if is_split else ranks))
        samples = loader.dataset
    else:
        dealer = loader.dataset
        samples, size, drop_last, is_split = dealer.dataset, dealer.batch_size, dealer.drop_last, dealer.split_batches
    if not isinstance(samples, Sized):
        return True
    return is_ragged(len(samples), size // ranks if is_split else size, ranks, drop_last=drop_last)


def shuffle_states(loaders: list[Any]) -> list[torch.Tensor | None]:
    """For each loader, the state from which its sampler makes the order of the epoch that a resumed run begins with."""
    active = [each for each in GradientState().dataloader_references if each is not None]
    midway = [each.dataset for each in active if not each.end_of_dataloader]
    states = []
    for loader in loaders:
        generator, is_midway = _shuffling_generator(loader), any(loader.dataset is each for each in midway)
        states.append(None if generator is None else loader.epoch_start if is_midway else generator.get_state())
    return states


def load_shuffle_states(loaders: list[Any], states: list[torch.Tensor | None]) -> None:
    for loader, state in zip(loaders, states, strict=False):
        if state is not None and (generator := _shuffling_generator(loader)) is not None:
            generator.set_state(state)
            loader.epoch_start = state


def _shuffling_generator(loader: Any) -> torch.Generator | None:
    """The generator whose state decides the next epoch's order, if one does."""
    sampler = getattr(batch_sampler_of(loader), "sampler", None) if isinstance(loader, _InRuns) else None
    generator = None if isinstance(sampler, SeedableRandomSampler) else getattr(sampler, "generator", None)
    return generator if isinstance(generator, torch.Generator) else None
