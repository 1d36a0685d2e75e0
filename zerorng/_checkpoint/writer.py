"""The two steps of a save: agreeing on who writes what, then writing and committing."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from zerorng._checkpoint import datafile, places
from zerorng._checkpoint.capture import Capture, class_of, kind_of, with_states
from zerorng._checkpoint.collective import NOT_SHARED, CollectiveCall, as_path, require_equal
from zerorng._checkpoint.datafile import Fragment
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.folder import Draft
from zerorng._checkpoint.manifest import STATEFUL
from zerorng.comm._launch import warn_if_unjoined

_SHARE_BYTES = 32 << 20  # A replicated tensor is dealt out to its holders in fragments of up to this size.


class Save:
    """One save on one rank. Building it is collective: it refuses what can't be stored, then makes the empty files."""

    def __init__(self, call: CollectiveCall, path: Any, objects: dict[str, Any], first: Callable[[], None]) -> None:
        warn_if_unjoined(call.name)
        self._rank = call.rank
        self._fields: dict[str, Any] = {}  # The manifest so far, on rank 0.

        def report() -> dict[str, Any]:
            first()
            self._path, self._capture = as_path(path).absolute(), Capture(objects)
            return {
                "path": str(as_path(path)),
                "objects": {name: [kind_of(objects[name]), class_of(objects[name])] for name in objects},
                "place": places.own_report(objects),
                "keys": self._capture.keys,
                "held": {key: [tensor.numel(), tensor.itemsize] for key, tensor in self._capture.held.items()},
                "own_bytes": sum(fragment.size for fragment in self._capture.fragments),
            }

        plan = call.run(report, self._plan)
        self.draft = Draft(self._path, plan["id"], plan["is_new"])
        capture = self._capture
        self._speaks_for = [name for name in objects if plan["speakers"][name][capture.keys[name]] == call.rank]
        self._fragments = capture.fragments
        for key, tensor in capture.held.items():
            shares = plan["shares"].get(key, [[call.rank, 0, tensor.numel()]])
            mine = [(start, stop) for rank, start, stop in shares if rank == call.rank and stop > start]
            self._fragments += [Fragment(key, start, stop, tensor, skip=start) for start, stop in mine]
        capture.held, capture.fragments = {}, []

    def copy(self) -> None:
        """Take copies of what this rank will write, so that training may change the originals."""
        self._fragments = [
            Fragment(fragment.id, fragment.start, fragment.stop, fragment.elements().to("cpu", copy=True))
            for fragment in self._fragments
        ]

    def finish(self, call: CollectiveCall) -> None:
        try:
            call.run(self._write, self._commit)
        except BaseException:
            self.abandon()
            raise
        finally:
            self._fragments = []

    def abandon(self) -> None:
        if self._rank == 0:
            self.draft.abandon()

    def _plan(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        require_equal([report["path"] for report in reports], "paths")
        require_equal([{name: kind for name, (kind, _) in report["objects"].items()} for report in reports], "objects")
        speakers: dict[str, dict[str, int]] = {}  # For each variant of each object, the first rank that holds it.
        objects = {}
        for name, (kind, class_name) in reports[0]["objects"].items():
            keys = [report["keys"][name] for report in reports]
            numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
            speakers[name] = {key: rank for rank, key in reversed(list(enumerate(keys)))}
            is_common = all(report["objects"][name][1] == class_name for report in reports)
            objects[name] = {
                "kind": kind,
                "class": class_name if is_common else "",
                "ranks": [numbers[k] for k in keys],
            }
        layout = places.from_reports([report["place"] for report in reports])
        shares = deal([report["held"] for report in reports], [report["own_bytes"] for report in reports])
        draft = Draft.at(self._path)
        self._fields = {"id": draft.id, "torch": str(torch.__version__), "layout": layout.to_json(), "objects": objects}
        try:
            draft.begin(len(reports))
        except OSError as error:
            draft.abandon()
            raise CheckpointError(f"{self._path} can't be written: {error}.") from error
        return {"id": draft.id, "is_new": draft.is_new, "speakers": speakers, "shares": shares}

    def _write(self) -> dict[str, Any]:
        path, capture = self.draft.file(self._rank), self._capture
        try:
            file, runs = datafile.write(path, self._rank, self._fragments)
        except FileNotFoundError as error:
            raise CheckpointError(f"{path}, which rank 0 has just made, is not there. {NOT_SHARED}") from error
        except OSError as error:
            raise CheckpointError(f"{path} can't be written: {error}.") from error
        firsts = {key for key, run in runs if run.start == 0}
        return {
            "file": file._asdict(),
            "runs": runs,
            "tensors": {key: what for key, what in capture.described.items() if key in firsts or 0 in what["shape"]},
            "variants": {name: capture.variants[name] for name in self._speaks_for},
            "states": capture.states,
            "random": capture.random,
        }

    def _commit(self, reports: list[dict[str, Any]]) -> None:
        tensors = {key: what | {"runs": []} for report in reports for key, what in report["tensors"].items()}
        for key, run in sorted((pair for report in reports for pair in report["runs"]), key=lambda pair: pair[1][1]):
            tensors[key]["runs"].append(run)
        for name, entry in self._fields["objects"].items():
            entry["variants"] = [report["variants"][name] for report in reports if name in report["variants"]]
            states: dict[int, list[Any]] = defaultdict(list)
            for number, report in zip(entry["ranks"], reports, strict=True):
                if name in report["states"]:
                    states[number] += report["states"][name]
            for number, entries in states.items():
                entry["variants"][number] = with_states(entry["variants"][number], entries)
        random = {"kind": STATEFUL, "class": "", "ranks": list(range(len(reports)))}
        fields = {
            "random": random | {"variants": [report["random"] for report in reports]},
            "files": [report["file"] for report in reports],
            "tensors": tensors,
        }
        try:
            self.draft.commit(self._fields | fields)
        except OSError as error:
            raise CheckpointError(f"The manifest of {self._path} can't be written: {error}.") from error


def deal(held: list[dict[str, list[int]]], loads: list[int]) -> dict[str, list[list[int]]]:
    """[rank, start, stop] for the fragments of each tensor that several ranks hold, so that all write about as much.

    `held` has each rank's tensors as [numel, itemsize], and `loads` the bytes that it must write besides.
    """
    holders = defaultdict(list)
    for rank, tensors in enumerate(held):
        for key in tensors:
            holders[key].append(rank)
    loads, shared = list(loads), defaultdict(list)
    for key, ranks in holders.items():
        numel, itemsize = held[ranks[0]][key]
        if len(ranks) == 1:
            loads[ranks[0]] += numel * itemsize
        else:
            shared[tuple(ranks)].append((key, numel, itemsize))
    shares: dict[str, list[list[int]]] = {}
    for group, tensors_of_group in shared.items():
        queue = sorted((loads[rank], rank) for rank in group)
        for key, numel, itemsize in sorted(tensors_of_group, key=lambda tensor: -tensor[1] * tensor[2]):
            shares[key], step = [], _SHARE_BYTES // itemsize
            for start in range(0, numel, step):
                stop, rank = min(start + step, numel), queue[0][1]
                loads[rank] += (stop - start) * itemsize
                heapq.heapreplace(queue, (loads[rank], rank))
                shares[key].append([rank, start, stop])
    return shares
