"""Noticing that a loader's workers draw from the global generators, which are seeded by the worker and the rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from zerorng import _layout
from zerorng.rng import _generators


class _WatchedCollator:
    """A loader's `collate_fn`, which in a worker also looks whether anything has drawn since the batch before."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.__wrapped__ = collate
        self.has_drawn = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        self._last: Any = None

    def __call__(self, samples: Any) -> Any:
        batch = self.__wrapped__(samples)
        if torch.utils.data.get_worker_info() is not None and not self.has_drawn:
            last, self._last = self._last, (_generators.torch_digest(), _generators.get_host_state())
            if last not in (None, self._last):
                self.has_drawn.fill_(True)
        return batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


def watch_workers(loader: Any) -> None:
    """Change a loader that is not the script's own. Only rank 0 of several would speak, so only it watches."""
    rank, ranks = _layout.world()
    if loader.num_workers and rank == 0 and ranks > 1 and not isinstance(loader.collate_fn, _WatchedCollator):
        loader.collate_fn = _WatchedCollator(loader.collate_fn)


def have_workers_drawn(loader: Any) -> bool:
    collate = getattr(loader, "collate_fn", None)
    return isinstance(collate, _WatchedCollator) and bool(collate.has_drawn)
