"""zerorng's own keywords, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from zerorng.comm._limits import parse_chunk_bytes, parse_timeout
from zerorng.comm._transports.choice import TRANSPORTS
from zerorng.rng import _hooks as rng_hooks

ELEMENTS, TENSORS, NONE = PARTITIONS = ("elements", "tensors", "none")  # from the most sharded to the least


@dataclass(frozen=True)
class Options:
    """zerorng's own keywords, which every rank must agree on. docs/options.md explains each."""

    max_chunk_bytes: int | None
    max_grad_norm: float | None
    seed: int | None
    nonfinite: str
    partition: str | None
    transport: str
    timeout: float | None
    check_every: int | None
    overlap_gather: bool

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        limit, clip, every = given["max_chunk_bytes"], given["max_grad_norm"], given["check_every"]
        if clip is not None and (isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not float(clip) > 0):
            raise ValueError(f"max_grad_norm={clip!r} must be a number above 0. For no clipping, pass None.")
        if every is not None and (isinstance(every, bool) or not isinstance(every, int) or every < 1):
            raise ValueError(f"check_every={every!r} must be a number of steps, at least 1. For no checks, pass None.")
        if not isinstance(given["overlap_gather"], bool):
            raise ValueError(f"overlap_gather={given['overlap_gather']!r} must be True or False.")
        rng_hooks.check_optimizer_seed(given["seed"])
        return cls(
            max_chunk_bytes=None if limit is None else parse_chunk_bytes(limit),
            max_grad_norm=None if clip is None else float(clip),
            seed=None if given["seed"] is None else int(given["seed"]),
            nonfinite=_one_of("nonfinite", given["nonfinite"], ("skip", "raise")),
            partition=_one_of("partition", given["partition"], (None, *PARTITIONS)),
            transport=_one_of("transport", given["transport"], TRANSPORTS),
            timeout=parse_timeout(given["timeout"]),
            check_every=every,
            overlap_gather=given["overlap_gather"],
        )


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    return value
