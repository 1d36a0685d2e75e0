"""Augmentation whose draws depend on the sample and the epoch, and not on which process loads it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, default_collate

from zerorng.data._sampler import SampleIndex
from zerorng.data._threads import call_seeded, pass_started
from zerorng.rng._keys import SEED_LIMIT, check_count, derive
from zerorng.rng._streams import Coordinates, Interval
from zerorng.rng._tracker import tracker


class _Samples(list):
    """A list of samples on its way to `collate_fn`, which also carries their indices."""

    indices: list[SampleIndex]


class SeededDataset(Dataset):
    """A wrapper of a map-style data set, whose random draws depend on the run's seed, the epoch and the index alone.

    It seeds torch, Python and NumPy for each sample, and puts the caller's generators back afterwards.
    A `MicrobatchSampler` supplies the epoch; with any other sampler, call `set_epoch`. Wrap the outermost data set,
    since `Subset` and its like replace the indices. A thread other than the training one reads in a forked process.
    """

    def __init__(self, dataset: Any) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset is a {type(dataset).__name__}, which has no indices. Pass a map-style data set.")
        self.dataset = dataset
        self._seed_and_epoch: torch.Tensor | None = None

    def set_epoch(self, epoch: int) -> None:
        """Say which epoch plain indices belong to, before iterating. Persistent workers hear of it too."""
        signed_seed = tracker.seeded_run().seed - SEED_LIMIT // 2
        values = torch.tensor([signed_seed, check_count("epoch", epoch)], device="cpu")
        if self._seed_and_epoch is None:
            self._seed_and_epoch = values
        self._seed_and_epoch.share_memory_().copy_(values)
        pass_started()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        samples = _Samples()
        samples.indices = [self._with_epoch(index) for index in indices]
        samples += call_seeded(self, self._read, self._read_unseeded, samples.indices)
        return samples

    def _read_unseeded(self, indices: list[SampleIndex]) -> list[Any]:
        return [self.dataset[int(index)] for index in indices]

    def _read(self, indices: list[SampleIndex]) -> list[Any]:
        samples = []
        with tracker.preserved(keep_tokens=False):
            for index in indices:
                _begin(index.seed, "sample", index.epoch, int(index))
                samples.append(self.dataset[int(index)])
        return samples

    def _with_epoch(self, index: int) -> SampleIndex:
        if isinstance(index, SampleIndex):
            return index
        if self._seed_and_epoch is None:
            raise ValueError(
                f"SeededDataset got the plain index {index!r}, and doesn't know the epoch. Read it through a "
                "MicrobatchSampler with no Subset in between, or call its set_epoch(epoch) first."
            )
        signed_seed, epoch = self._seed_and_epoch.tolist()
        index = operator.index(index)
        if index < -len(self):
            raise IndexError(f"The index {index} is out of range for {len(self)} samples.")
        return SampleIndex(index + len(self) if index < 0 else index, signed_seed + SEED_LIMIT // 2, epoch)


class SeededCollate:
    """A `collate_fn` that seeds `collate` by the batch's indices and epochs, for mixup, token masking and the like."""

    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> Any:
        if self._collate is default_collate:  # which draws nothing
            return default_collate(list(samples))
        return call_seeded(self, self._seed_and_collate, lambda batch: self._collate(list(batch)), samples)

    def _seed_and_collate(self, samples: _Samples) -> Any:
        indices = samples.indices
        with tracker.preserved(keep_tokens=False):
            _begin(indices[0].seed, "collate", [[index.epoch, int(index)] for index in indices])
            return self._collate(list(samples))


def _begin(seed: int, *what: Any) -> None:
    """Start streams that know nothing of the rank or the clock, so that `rng.fork` works in a data set too."""
    tracker.begin(Interval(seed, salt=derive(*what)), Coordinates(), "data")
