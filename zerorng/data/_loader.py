"""A stock DataLoader, put together so that its batches depend on the seed and the step alone."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from zerorng._layout import Layout
from zerorng.data._sampler import FROM_THE_START, MicrobatchSampler
from zerorng.data._seeded import SeededCollate, SeededDataset

_OWN_OPTIONS = ("batch_size", "sampler", "batch_sampler", "generator")


def loader(
    dataset: Any,
    microbatch_size: int,
    microbatches: int,
    *,
    per_exchange: int = 1,
    start_step: int = FROM_THE_START,
    stop_step: int | None = None,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
    layout: Layout | None = None,
    label: str | None = None,
    start_sample: int | None = None,
    check: bool = True,
    **options: Any,
) -> DataLoader:
    """A `DataLoader` over a `SeededDataset` and a `MicrobatchSampler`, with `collate_fn` seeded too.

    `options` go to `DataLoader`, and the other arguments to the sampler. Neither making an iterator nor reading from
    it, in any thread, moves the caller's generators.
    """
    if taken := [name for name in _OWN_OPTIONS if name in options]:
        raise TypeError(f"zerorng.data.loader sets {taken[0]} itself. Leave it out, or build a DataLoader by hand.")
    if not options.get("in_order", True):
        raise ValueError("in_order=False would hand a micro-batch another's samples. Leave it out.")
    seeded = dataset if isinstance(dataset, SeededDataset) else SeededDataset(dataset)
    sampler = MicrobatchSampler(
        seeded.dataset,
        microbatch_size,
        microbatches,
        per_exchange=per_exchange,
        start_step=start_step,
        stop_step=stop_step,
        shuffle=shuffle,
        drop_last=drop_last,
        seed=seed,
        layout=layout,
        label=label,
        start_sample=start_sample,
        check=check,
    )
    collate = SeededCollate(options.pop("collate_fn", None) or default_collate)
    # An iterator draws a seed for its workers. From the default generator, that would shift the dropout masks of a
    # resumed run, which makes its iterator at another step.
    return DataLoader(seeded, batch_sampler=sampler, collate_fn=collate, generator=torch.Generator(), **options)
