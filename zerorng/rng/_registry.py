"""Adding, listing and inspecting streams."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from zerorng.rng import _generators
from zerorng.rng._keys import as_seed, check_count, check_seed, derive
from zerorng.rng._saved import describe_masks, parse_masks
from zerorng.rng._streams import COORDINATES, Stream, entries_key, stream_key
from zerorng.rng._tracker import tracker


def add_stream(
    name: str, varies_over: str | Iterable[str] = (), *, seed: int | None = None, overwrite: bool = False
) -> None:
    """Add a stream that differs between ranks only along `varies_over`: "replica", "sp", "pp", "tp" or "rank".

    With `seed`, it follows that seed in place of the run's. Call this on every rank. A stream that is overwritten
    changes at its next entry, or at the next re-keying if it is current.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"name={name!r} can't name a stream. Pass a string that is not empty.")
    asked = [varies_over] if isinstance(varies_over, str) else list(varies_over)
    wanted = ["replica" if coordinate == "dp" else coordinate for coordinate in asked]
    if unknown := [coordinate for coordinate in wanted if coordinate not in COORDINATES]:
        raise ValueError(f"varies_over names {unknown[0]!r}. Choose from {', '.join(COORDINATES)}.")
    if name in tracker.streams and not overwrite:
        raise ValueError(f"There is a stream named {name!r} already. Choose another name, or pass overwrite=True.")
    ordered = tuple(coordinate for coordinate in COORDINATES if coordinate in wanted)
    tracker.add_stream(name, Stream(ordered, seed=None if seed is None else check_seed(seed)))


def streams() -> dict[str, int]:
    """Every stream's name, and 63 bits of its key here and now. Ranks that share a stream get the same number."""
    current = tracker.state()
    return {name: as_seed(stream_key(current, name, stream)) for name, stream in tracker.streams.items()}


def get_stream_state(name: str) -> dict[str, Any]:
    """Where the stream `name` stands: its next entry and, if it is current, its generators and masks."""
    current = tracker.state()
    state: dict[str, Any] = {"key": entries_key(current, name, tracker.stream(name)), "count": current.count(name)}
    if current.stream == name:
        state["cpu"], state["accelerator"] = _generators.get_torch_state()
        state["masks"] = describe_masks(current.masks)
    return state


def set_stream_state(name: str, state: Mapping[str, Any]) -> None:
    """Make the stream `name` go on from `get_stream_state`'s result, until the next step or micro-batch."""
    tracker.stream(name)
    current = tracker.replayable_state()
    try:
        key, count = bytes.fromhex(state["key"]).hex(), check_count("count", state["count"])
        masks = parse_masks(state["masks"]) if "masks" in state else None
        if "cpu" in state:
            torch.Generator().set_state(state["cpu"])
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"This is not a stream's state ({error!r}). Pass what get_stream_state returned.") from error
    pinned = tuple(sorted((dict(current.pinned) | {name: key}).items()))
    current = current._replace(pinned=pinned).with_count(name, count)
    if current.stream != name:
        tracker.install(current, _generators.get_torch_state())
    elif "cpu" in state:
        tracker.install(current._replace(masks=masks), _generators.TorchState(state["cpu"], state.get("accelerator")))
    else:  # it was not current then, so it goes on with the entry that would have come next
        tracker.install(current.with_count(name, count + 1), derive(key, count))
