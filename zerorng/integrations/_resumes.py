"""What a framework's checkpoint lacks for a resume on another number of ranks."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zerorng import _layout
from zerorng.integrations import _conditions
from zerorng.integrations._windows import Windows
from zerorng.rng import _hooks as rng_hooks

_FILE = "zerorng_run.pt"
_MUST_STAY = {
    "microbatches": ("a number of micro-batches a step", "Accumulate so that its product with the ranks is as it was."),
    "batch_size": ("a batch size for each device", "Keep that, and change the accumulation instead."),
    "per_exchange": ("a per_exchange", "Keep it."),
    "threads": ("a thread count", "Give every launch the same OMP_NUM_THREADS."),
}


def describe_run(windows: Windows, accumulation: int, device: torch.device, batch_size: int | None = None) -> Any:
    """The number of ranks, and what must stay as it is when that changes."""
    ranks = _layout.world()[1]
    threads = torch.get_num_threads() if device.type == "cpu" else None
    fixed = {"microbatches": ranks * accumulation, "per_exchange": windows.per_exchange, "threads": threads}
    return {"ranks": ranks, "batch_size": batch_size} | fixed


def is_resized(saved: Mapping[str, Any] | None) -> bool:
    return saved is not None and saved["ranks"] != _layout.world()[1]


def compare_runs(saved: Mapping[str, Any], now: Mapping[str, Any], windows: Windows) -> bool:
    """Tell of what has changed along with the number of ranks, and return whether a step has as many batches."""
    for name, (what, cure) in _MUST_STAY.items():
        if saved[name] != now[name] and None not in (saved[name], now[name]):
            values = {"what": what, "then": saved[name], "now": now[name], "cure": cure}
            windows.conditions.tell(_conditions.RESUMED, even_alone=True, **values)
    return bool(saved["microbatches"] == now["microbatches"])


def save_run(folder: str | os.PathLike[str], run: Mapping[str, Any]) -> None:
    """Add a file to a checkpoint, with this rank's random state."""
    torch.save({**run, "random": rng_hooks.local_state()}, Path(folder, _FILE))


def load_run(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """None for a checkpoint that the stock class wrote, or zerorng 0.1.0."""
    path = Path(folder, _FILE)
    return torch.load(path, weights_only=True) if path.is_file() else None


def load_resized_generators(state: Any) -> None:
    """Go on from rank 0's random state. The framework would restore the generators of some ranks, and not others."""
    if not rng_hooks.keeps_seed_against(state):
        rng_hooks.load_resharded_state(state)
