"""The `zerorng_options` argument that every integration takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from zerorng.optim._options import Options
from zerorng.rng import _hooks as rng_hooks
from zerorng.rng._keys import check_count

OF_THE_TRAINER = ("draws", "per_exchange", "same_bits", "linear_backward")  # The others are the optimizer's.
_NAMES = (*(field.name for field in dataclasses.fields(Options)), *OF_THE_TRAINER)


def check_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the keywords for `ShardedOptimizer`, which checks their values when it is built, and the others."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f'zerorng_options={given!r} must be a dict, such as {{"max_chunk_bytes": "16MiB"}}.')
    if "process_group" in given:
        raise ValueError(
            "zerorng_options can't take a process_group: the framework makes every rank a replica. Leave it out."
        )
    if unknown := [name for name in given if name not in _NAMES]:
        raise ValueError(
            f"zerorng_options has the unknown key {unknown[0]!r}. It takes {', '.join(_NAMES)}. "
            "Give hyperparameters to the optimizer, as without zerorng."
        )
    rng_hooks.check_draws(given.get("draws"))
    check_count("per_exchange", given.get("per_exchange", 1), 1)
    for name in ("same_bits", "linear_backward"):
        if not isinstance(given.get(name, True), bool):
            raise ValueError(f"{name}={given[name]!r} must be True or False.")
    return dict(given)
