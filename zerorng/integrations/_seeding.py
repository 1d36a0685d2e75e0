"""Starting the random streams from a framework's seed, and keeping samplers equal on all ranks afterwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from zerorng import _layout, rng
from zerorng._engine.registry import gather_from_world
from zerorng.rng import _hooks as rng_hooks
from zerorng.rng._tracker import tracker

_Item = TypeVar("_Item")


def start_streams(seed: int | None) -> int:
    """Seed the streams, and return the seed in force. Every rank must call it.

    With no `seed`, the last one that the script set on rank 0 counts. That is torch's, which `set_seed` and
    `seed_everything` set, unless the generators are on zerorng's streams already: then those go on.
    """
    layout = _layout.current()
    if layout.dp_size != layout.world_size:
        raise ValueError(
            f"zerorng.init() made {layout.dp_size} replica(s) of {layout.world_size} ranks, but the framework gives "
            "every rank its own batches. Leave out tensor_parallel= and mesh=, or write the training loop yourself."
        )
    in_force = tracker.run.seed if tracker.run is not None and tracker.tokens.named() is not None else None
    if seed is None:
        seed = torch.initial_seed() if in_force is None else in_force
    views = gather_from_world([seed, in_force], "seeding the framework's ranks")
    chosen: int = views[0][0]
    if any(running != chosen for _, running in views):
        added = dict(tracker.streams)
        rng.seed_all(chosen)
        tracker.use_streams(added)
    return chosen


def start_training() -> None:
    """Give each replica its own numbers, as building an optimizer does."""
    rng_hooks.optimizer_built(None, _layout.current())


def in_common_order(start: Callable[[], Iterable[_Item]], *labels: Any) -> Iterator[_Item]:
    """Run a sampler with the global generators equal on all ranks, and set by the seed and `labels` alone.

    Frameworks run the whole sampler on every rank, and deal out its order. One that shuffles with a global generator
    would otherwise give each replica another order, so that an epoch repeats some samples and leaves out others.
    """
    if not rng_hooks.is_seeded():
        yield from start()
        return
    items, end = None, object()
    for place in itertools.count():
        with rng.seeded(rng.seed_for("sampler", *labels, place)):
            items = iter(start()) if items is None else items
            item: Any = next(items, end)
        if item is end:
            return
        yield item
