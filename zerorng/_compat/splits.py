"""Hearing of `torch.utils.data.random_split`, however the program imported it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import dataset


@functools.cache  # once for each callback
def before_default_random_split(callback: Callable[[], None]) -> None:
    """Call `callback` whenever `random_split` is about to draw from the default generator.

    It is the only user of its module's name `randperm`, so nothing else pays for this.
    """
    randperm = dataset.randperm

    def watched(*args: Any, generator: torch.Generator | None = None, **kwargs: Any) -> torch.Tensor:
        if generator is None or generator is torch.default_generator:
            callback()
        return randperm(*args, generator=generator, **kwargs)

    dataset.randperm = watched
