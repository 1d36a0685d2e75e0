"""A checkpoint as files that `torch.load(weights_only=True)` reads, in one process."""

from __future__ import annotations

import argparse
import datetime
import itertools
import os
import shutil
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from zerorng._checkpoint import disk
from zerorng._checkpoint.choice import Choice
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import VALUE
from zerorng._checkpoint.places import DP, INIT, PP, SP, TP, Places
from zerorng._checkpoint.reader import Checkpoint
from zerorng._compat.modules import METADATA
from zerorng._layout import DIMENSIONS
from zerorng.optim._access import CLOCK, SEED, for_file


def export(checkpoint: Checkpoint, out: Path, names: list[str], report: Callable[[str], None]) -> None:
    """Write `out/NAME.pt` for each object, with DTensors and optimizer slices joined. One is in memory at a time.

    An object that differed between ranks in a way that can't be joined gets a file for each part, such as
    `model.pp1.pt`. No file is overwritten.
    """
    if unknown := [name for name in names if name not in checkpoint.manifest.objects]:
        raise CheckpointError(f"{checkpoint.path} has no {unknown[0]}. It has {list(checkpoint.manifest.objects)}.")
    parts = {
        out / f"{quote(name, safe='')}{suffix}.pt": choice
        for name in names
        for suffix, choice in _parts(checkpoint, name).items()
    }
    if taken := [path for path in parts if os.path.lexists(path)]:
        raise CheckpointError(f"{taken[0]} exists already. Delete it, or give another folder.")
    checkpoint.check_files()
    out.mkdir(parents=True, exist_ok=True)
    for path, choice in parts.items():
        state = _plain(for_file(choice.decode()) if choice.variant.is_sharded else choice.decode())
        if choice.variant.is_sharded and (found := seed_and_clock(checkpoint)) is not None:
            state["param_groups"][0] |= dict(zip((SEED, CLOCK), found, strict=True))
        temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        try:
            with open(temporary, "xb") as file:
                torch.save(state, file)
            if not disk.try_rename(temporary, path):
                shutil.copyfile(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)
        for line in [f"Wrote {path}", *choice.notices]:
            report(line)


def seed_and_clock(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """None if the run gave no seed."""
    saved = checkpoint.manifest
    try:
        tracker = Choice(checkpoint, "the random state", saved.random, saved.places, 0).decode(lambda *_: None)[
            "tracker"
        ]
        return None if tracker is None else (int(tracker["seed"]), int(tracker["clock"]))
    except (LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The random state in {checkpoint.path} is damaged: {error!r}.") from error


def _parts(checkpoint: Checkpoint, name: str) -> dict[str, Choice]:
    """The fewest parts that lose nothing but a replica's buffers, by the suffix of their file."""

    def split_along(*dimensions: int) -> dict[str, Choice]:
        sizes = [size if d in dimensions else 1 for d, size in enumerate(checkpoint.manifest.places.sizes)]
        places = Places(INIT, list(itertools.product(*map(range, sizes))))
        return {
            "".join(f".{DIMENSIONS[d]}{place[d]}" for d in dimensions if sizes[d] > 1): Choice(
                checkpoint, name, entry, places, rank
            )
            for rank, place in enumerate(places.coordinates)
        }

    entry = checkpoint.manifest.objects[name]
    for dimensions in [(), (PP,), (PP, TP)]:
        try:
            parts = split_along(*dimensions)
        except CheckpointError:
            continue
        if entry.kind != VALUE or not any(choice.notices for choice in parts.values()):
            return parts
    return split_along(DP, SP, PP, TP)


def _plain(value: Any) -> Any:
    """The nearest value that `weights_only=True` allows."""
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        value = vars(value)
    if isinstance(value, dict):
        items = {_plain(key): _plain(item) for key, item in value.items()}
        plain: Any = type(value)(items) if isinstance(value, OrderedDict | Counter) else items
        if hasattr(value, METADATA):
            setattr(plain, METADATA, _plain(getattr(value, METADATA)))
        return plain
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain, value))
    if isinstance(value, deque | frozenset | range):
        return tuple(map(_plain, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return str(value) if isinstance(value, Path | datetime.datetime | str) else value
