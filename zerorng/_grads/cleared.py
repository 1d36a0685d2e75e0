"""Gradients that the program has kept past `zero_grad()`."""

import weakref

import numpy as np
import torch

from zerorng._grads.placeholder import Source
from zerorng._grads.shards import GradShards
from zerorng._plan.masks import Flags


class ClearedGrads:
    """This rank's slices of the cleared gradients that its program still refers to, for as long as it does.

    Most are never read again, like a list of `p.grad` that is left over from clipping, so none is gathered ahead. All
    ranks count a parameter's clears alike, and that *generation* names a gradient.
    """

    def __init__(self) -> None:
        self._generations = np.zeros(0, dtype=np.int64)
        self._sources = weakref.WeakValueDictionary[tuple[int, int], Source]()
        self._slices = weakref.WeakKeyDictionary[Source, torch.Tensor]()

    def extend(self, count: int) -> None:
        self._generations = np.pad(self._generations, (0, count))

    def keep(self, source: Source) -> None:
        """Keep a gradient whose clear has been logged, and is yet to be made."""
        index = source.param.index
        source.clear(generation := self._generations.item(index))
        self._sources[index, generation] = source

    def before_clear(self, shards: GradShards, chosen: Flags) -> None:
        """Copy the slices that are wanted."""
        for (index, generation), source in list(self._sources.items()):
            if chosen[index] and generation == self._generations[index] and not np.isnan(shards.divisor(index)):
                self._slices[source] = shards.values(index) / shards.divisor(index)
        self._generations = self._generations + chosen

    def own_slice(self, index: int, generation: int) -> torch.Tensor | None:
        source = self._sources.get((index, generation))
        return None if source is None else self._slices.get(source)

    def forget_awaited(self) -> None:
        """Give up those whose clears have been logged, with a log that will not be applied."""
        for key in [key for key, source in self._sources.items() if source not in self._slices]:
            del self._sources[key]
