"""zerorng's own keywords, checked."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

from zerorng.comm._choice import TRANSPORTS
from zerorng.comm._limits import parse_chunk_bytes, parse_timeout
from zerorng.rng import _hooks as rng_hooks

ELEMENTS, TENSORS = PARTITIONS = ("elements", "tensors")


@dataclass(frozen=True)
class Options:
    """What every rank must agree on. docs/options.md explains each."""

    max_chunk_bytes: int | None
    max_grad_norm: float | None
    seed: int | None
    nonfinite: str
    partition: str | None
    transport: str
    timeout: float | None
    check_every: int | None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Options:
        limit, clip, every = given["max_chunk_bytes"], given["max_grad_norm"], given["check_every"]
        if clip is not None and (isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not float(clip) > 0):
            raise ValueError(f"max_grad_norm={clip!r} must be a number above 0. For no clipping, pass None.")
        if every is not None and (isinstance(every, bool) or not isinstance(every, int) or every < 1):
            raise ValueError(f"check_every={every!r} must be a number of steps, at least 1. For no checks, pass None.")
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
        )


def _one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")
    return value


def check_group(group: dict[str, Any], where: str, defaults: dict[str, Any]) -> None:
    """Refuse hyperparameters that no optimizer can work with, and options that a group can't have."""
    lr = group.get("lr")
    # Schedules that end at zero may undershoot it by a rounding error.
    if (isinstance(lr, numbers.Real) or hasattr(lr, "item")) and not -1e-12 <= float(lr) < math.inf:  # type: ignore[arg-type]
        raise ValueError(f"lr={lr} in {where} is not a learning rate. Give a finite number, 0 or above.")
    for name in ("differentiable", "capturable"):
        if group.get(name):
            raise ValueError(
                f"{name}=True in {where} can't work: a sharded step exchanges data with other processes, which "
                "neither autograd nor a CUDA graph can record. Leave it out."
            )
    for name in ("max_grad_norm", "max_chunk_bytes"):
        if name in group and name not in defaults:
            raise ValueError(
                f"{name}={group[name]!r} in {where} would have no effect. Give it to the optimizer itself."
            )
