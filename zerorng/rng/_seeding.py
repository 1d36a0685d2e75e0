"""Seeding the whole process, and seeds that follow from the run's."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from zerorng import _layout
from zerorng._compat import cpu_generator
from zerorng._compat.compiler import outside_compiler
from zerorng.rng import _hooks
from zerorng.rng._keys import as_seed, check_count, check_seed, derive, encode_labels
from zerorng.rng._streams import Coordinates, Interval
from zerorng.rng._tracker import tracker


def seed_all(seed: int, *, stream: str = "init") -> None:
    """Seed Python, NumPy, torch and the accelerator, and restart the streams at clock 0. `0 <= seed < 2**64`.

    Give every rank the same seed. They all draw alike from `init`, to build models, until an optimizer is built or
    `advance()` is called. If the models are built already, pass `stream="dropout"`.
    """
    layout = _layout.current()
    if _layout.installed() is None and not dist.is_initialized() and os.environ.get("RANK", "").isdecimal():
        rank = int(os.environ["RANK"])  # the launcher has said which rank this will be
        layout = dataclasses.replace(layout, rank=rank, dp_rank=rank)
    is_given = cpu_generator.is_programs_seed(check_seed(seed))  # A framework may pass on the one that torch drew.
    _hooks.start(seed, layout, stream=stream, draws=_hooks.declared_draws(), is_given=is_given)
    tracker.seeded_run().place(Coordinates.of(layout), is_known=_layout.installed() is not None)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every generator alike on all ranks for a block, then put them and the tracker back as they were."""
    interval, (coords, _) = Interval(check_seed(seed)), tracker.own_coords()
    with tracker.preserved():
        tracker.begin(interval, coords, "shared")
        yield


def advance() -> None:
    """End a step, for a loop with no zerorng optimizer: tick the clock, re-key, and leave `init` for `dropout`."""
    tracker.seeded_run()
    _hooks.step_finished()


def reset() -> None:
    """Forget the seed and every added stream. zerorng then leaves the generators alone, as before seeding."""
    _hooks.stop()


def random_seed(*, bits: int = 63) -> int:
    """A fresh seed from the operating system. No generator is read or moved, and each rank gets its own.

    `np.random.seed` takes up to 32 `bits`, and a library that wants a C int 31.
    """
    return secrets.randbits(_check_bits(bits))


@outside_compiler
def seed_for(*labels: Any, bits: int = 63) -> int:
    """A seed that depends on the run's seed and `labels` alone.

    `np.random.seed` takes up to 32 `bits`, and a library that wants a C int 31.
    """
    return as_seed(_labelled_key(labels)) >> (63 - _check_bits(bits))


def _check_bits(bits: Any) -> int:
    if (number := check_count("bits", bits, 1)) > 63:
        raise ValueError(f"bits={number} is too many. Pass at most 63, so that the seed fits an int64.")
    return number


@outside_compiler
def generator(*labels: Any, device: torch.device | str | None = None) -> torch.Generator:
    """A new generator that depends on the run's seed and `labels` alone. It is on the CPU by default.

    Prefer it to `manual_seed(seed_for(...))`, of which a CPU generator keeps 32 bits.
    """
    key, made = _labelled_key(labels), torch.Generator("cpu" if device is None else device)
    if made.device.type == "cpu":
        return made.set_state(cpu_generator.cpu_state(key, as_seed(key)))
    return made.manual_seed(as_seed(key))


def _labelled_key(labels: tuple[Any, ...]) -> str:
    # Not the run's seed: a checkpointed region may be recomputed after the `seeded` block around it has ended.
    return derive("labelled", tracker.state().interval.seed, encode_labels(labels))
