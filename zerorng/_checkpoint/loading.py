"""`load`: every rank reads and checks what it needs, all agree, and only then does anything change."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch

from zerorng._checkpoint import places, restore
from zerorng._checkpoint.choice import Choice
from zerorng._checkpoint.collective import CollectiveCall, as_path, require_equal
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import VALUE
from zerorng._checkpoint.places import Places
from zerorng._checkpoint.reader import Checkpoint
from zerorng._checkpoint.saving import await_background
from zerorng._checkpoint.wrappers import owner_of_state
from zerorng._messages import warn
from zerorng.comm._control.registry import regroup_after_errors
from zerorng.optim import _access
from zerorng.rng import _hooks as rng_hooks


def load(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """Restore `objects` and the random state from a checkpoint, and return its plain values. Every rank must call it.

    The number of replicas may differ from the one that saved. Saved objects that are not named here are not read.
    """
    regroup_after_errors()
    return _Load(CollectiveCall.enter("zerorng.load()", _UNCHANGED), path, objects, with_random=True).run()


def load_without_rng(path: str | os.PathLike[str], /, **objects: Any) -> dict[str, Any]:
    """As `load`, but the seed, the clock and all generators stay as they are: for a new run from old weights."""
    regroup_after_errors()
    return _Load(CollectiveCall.enter("zerorng.load_without_rng()", _UNCHANGED), path, objects, with_random=False).run()


_UNCHANGED = "Nothing was changed."


class _Load:
    """One load on one rank, in phases that all ranks pass together."""

    def __init__(self, call: CollectiveCall, path: Any, objects: dict[str, Any], with_random: bool) -> None:
        self._call, self._path, self._objects, self._with_random = call, path, objects, with_random
        self._restores: list[restore.Restore] = []
        self._values: dict[str, Any] = {}
        self._stack = contextlib.ExitStack()

    def run(self) -> dict[str, Any]:
        call = self._call
        with self._stack:
            now = Places.from_json(call.run(self._open, self._compare))
            notices = call.run(lambda: self._prepare(now), self._merge_notices)
            try:
                call.run(self._attempt)
            except BaseException:
                for prepared in reversed(self._restores):
                    prepared.undo()
                raise
            outcome = "The objects are partly loaded: load again before training."
            CollectiveCall(call.channel, call.name, outcome).run(self._complete)
        for notice in notices:
            warn(notice)
        return self._values

    def _open(self) -> dict[str, Any]:
        await_background()
        self._checkpoint = self._stack.enter_context(Checkpoint(as_path(self._path)))
        place = places.own_report(self._objects)
        return {"path": str(self._path), "id": self._checkpoint.manifest.id, "names": sorted(self._objects)} | place

    def _compare(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        if len({report["id"] for report in reports}) > 1:
            require_equal([report["path"] for report in reports], "paths")
            raise CheckpointError(
                f"Ranks see different checkpoints at {self._path}, so the hosts do not share a file system there, or "
                "another job is saving to it."
            )
        require_equal([report["names"] for report in reports], "objects")
        return places.from_reports(reports).to_json()

    def _prepare(self, now: Places) -> dict[str, Any]:
        checkpoint, rank = self._checkpoint, self._call.rank
        saved = checkpoint.manifest.objects
        if unknown := [name for name in self._objects if name not in saved]:
            raise CheckpointError(f"{checkpoint.path} has no {', '.join(unknown)}. It has {list(saved)}.")
        checkpoint.check_files(rank, self._call.size)
        notices, sources = [], []
        for name, entry in saved.items():
            if name not in self._objects and entry.kind != VALUE:
                continue
            choice, target = Choice(checkpoint, name, entry, now, rank), self._objects.get(name)
            target = owner_of_state(target) if choice.variant.is_sharded else target
            if name in self._objects:
                self._restores.append(restore.prepare(choice, target, self._objects))
            if entry.kind == VALUE and not hasattr(target, "load_state_dict"):
                self._values[name] = target if isinstance(target, torch.Tensor) else choice.decode()
            if _access.is_sharded(target) and entry.kind != VALUE:
                sources.append([name, _access.config(target).topology.data[0], choice.variant_number])
            notices += choice.notices
        if self._with_random:
            notices += self._prepare_random(now)
        return {"notices": notices, "sources": sources}

    def _prepare_random(self, now: Places) -> list[str]:
        checkpoint, then = self._checkpoint, self._checkpoint.manifest.places
        own = then.counterpart(now, self._call.rank)
        self._is_same_layout = own is not None
        self._random = Choice(checkpoint, "the random state", checkpoint.manifest.random, then, own or 0).decode()
        try:
            rng_hooks.check_local_state(self._random)
        except ValueError as error:
            raise CheckpointError(f"{error} zerorng.load_without_rng() leaves it out.") from error
        if rng_hooks.keeps_seed_against(self._random):
            self._with_random = False
            return []
        conflict = rng_hooks.seed_conflict(self._random, str(checkpoint.path))
        return ([conflict] if conflict else []) + ([] if self._is_same_layout else self._layout_notices(then, now))

    def _layout_notices(self, then: Places, now: Places) -> list[str]:
        change = f"{self._checkpoint.path} was saved on {then}, and is loaded on {now}."
        if self._random["tracker"] is None:
            return [f"{change} That run gave zerorng no seed, so the generators are left as they are."]
        if rng_hooks.has_common_generators(self._random):
            return [
                f"{change} Draws inside zerorng.microbatches(), and those that all replicas share, are the saved "
                "run's. Dropout masks outside that loop are each replica's own, so they follow the new layout."
            ]
        return [
            f"{change} Random streams go on from the saved seed and clock, so draws inside zerorng.microbatches() are "
            "those of the saved run. Python's and NumPy's generators are derived afresh: their draws, and torch's "
            "outside that loop, are not bit for bit the saved run's."
        ]

    def _merge_notices(self, reports: list[dict[str, Any]]) -> list[str]:
        chosen: dict[tuple[str, int], int] = {}
        for name, group, source in (row for report in reports for row in report["sources"]):
            if chosen.setdefault((name, group), source) != source:
                raise CheckpointError(
                    f"Ranks that share {name} now held different optimizers when it was saved. Build it with the "
                    "same process_group and layout."
                )
        return list(dict.fromkeys(notice for report in reports for notice in report["notices"]))

    def _attempt(self) -> None:
        for prepared in self._restores:
            prepared.attempt()

    def _complete(self) -> None:
        for prepared in self._restores:
            prepared.complete()
        if self._with_random:  # Last, in case an object drew numbers as it loaded.
            (rng_hooks.load_local_state if self._is_same_layout else rng_hooks.load_resharded_state)(self._random)
