"""zerorng's own keywords, checked."""

from __future__ import annotations

import numbers
from dataclasses import dataclass
from typing import Any

from zerorng.comm._limits import parse_chunk_bytes, parse_timeout
from zerorng.comm._transports.choice import TRANSPORTS
from zerorng.rng import _hooks as rng_hooks

ELEMENTS, TENSORS, NONE = PARTITIONS = ("elements", "tensors", "none")  # from the most sharded to the least
STATE_BITS = (32, 16, 8)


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
    state_bits: int
    offload: bool

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        limit, clip, every = given["max_chunk_bytes"], given["max_grad_norm"], given["check_every"]
        if clip is not None and (isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not float(clip) > 0):
            raise ValueError(f"max_grad_norm={clip!r} must be a number above 0. For no clipping, pass None.")
        if every is not None and (isinstance(every, bool) or not isinstance(every, int) or every < 1):
            raise ValueError(f"check_every={every!r} must be a number of steps, at least 1. For no checks, pass None.")
        for name in ("overlap_gather", "offload"):
            if not isinstance(given[name], bool):
                raise ValueError(f"{name}={given[name]!r} must be True or False.")
        if given["offload"] and given["partition"] in (TENSORS, NONE):
            raise ValueError(f"offload=True keeps slices, so it can't go with partition={given['partition']!r}.")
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
            state_bits=int(_one_of("state_bits", given["state_bits"], STATE_BITS)),
            offload=given["offload"],
        )


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    return value
