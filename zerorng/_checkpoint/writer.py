"""The two steps of a save: agreeing on who writes what, then writing and committing."""

from __future__ import annotations

import errno
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from zerorng._checkpoint import datafile, disk, places
from zerorng._checkpoint.capture import Capture, class_of, kind_of, with_states
from zerorng._checkpoint.collective import NOT_SHARED, CollectiveCall, as_path, require_equal
from zerorng._checkpoint.datafile import Fragment
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.folder import Draft
from zerorng._checkpoint.manifest import STATEFUL
from zerorng._checkpoint.stripes import Run, stripes_of
from zerorng.comm._launch import warn_if_unjoined

_SHARE_BYTES = 32 << 20  # A replicated tensor is dealt out to its holders in fragments of up to this size.


class Save:
    """One save on one rank. Building it is collective: it refuses what can't be stored, then makes the folder."""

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
        self.draft = Draft(self._path, plan["id"], plan["is_new"], plan["is_hidden"])
        capture = self._capture
        self._speaks_for = [name for name in objects if plan["speakers"][name][capture.keys[name]] == call.rank]
        self._annexed = [name for name in self._speaks_for if call.rank in plan["loners"][name]]
        listed = set(plan["shares"]).union(*(ids for name, ids in capture.ids.items() if name not in self._annexed))
        self._annexed_ids = capture.described.keys() - listed if call.rank else set()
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
            order = call.run(self._write, self._commit)
        except BaseException:
            self.abandon()
            raise
        finally:
            self._fragments = []
        if self._rank:
            self.draft.await_commit(order)

    def abandon(self) -> None:
        if self._rank == 0:
            self.draft.abandon()

    def _plan(self, reports: list[dict[str, Any]]) -> dict[str, Any]:
        require_equal([report["path"] for report in reports], "paths")
        require_equal([{name: kind for name, (kind, _) in report["objects"].items()} for report in reports], "objects")
        speakers: dict[str, dict[str, int]] = {}  # For each variant of each object, the first rank that holds it.
        loners: dict[str, list[int]] = {}  # For each object, the ranks after 0 that share their variant with none.
        objects = {}
        for name, (kind, class_name) in reports[0]["objects"].items():
            keys = [report["keys"][name] for report in reports]
            numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
            speakers[name] = {key: rank for rank, key in reversed(list(enumerate(keys)))}
            holders = Counter(keys)
            loners[name] = [rank for rank, key in enumerate(keys) if rank and holders[key] == 1]
            is_common = all(report["objects"][name][1] == class_name for report in reports)
            objects[name] = {
                "kind": kind,
                "class": class_name if is_common else "",
                "ranks": [numbers[k] for k in keys],
            }
        layout = places.from_reports([report["place"] for report in reports])
        shares = deal([report["held"] for report in reports], [report["own_bytes"] for report in reports])
        try:
            draft = Draft.begin(self._path)
        except OSError as error:
            raise _unwritable(self._path, error) from error
        self._fields = {"id": draft.id, "torch": str(torch.__version__), "layout": layout.to_json(), "objects": objects}
        where = {"id": draft.id, "is_new": draft.is_new, "is_hidden": draft.is_hidden}
        return where | {"speakers": speakers, "loners": loners, "shares": shares}

    def _write(self) -> dict[str, Any]:
        """Write this rank's file, and return what the manifest needs of it."""
        path, capture = self.draft.file(self._rank), self._capture
        try:
            if self._rank and not disk.await_file(self.draft.marker):
                raise CheckpointError(f"{self.draft.marker}, which rank 0 has just made, is not there. {NOT_SHARED}")
            file = datafile.write(path, self._fragments, self._annex() if self._rank else None)
        except OSError as error:
            raise _unwritable(path, error) from error
        return self._tensor_report(annexed=False) | {
            "file": file._asdict(),
            "variants": {name: None if name in self._annexed else capture.variants[name] for name in self._speaks_for},
            "states": {name: states for name, states in capture.states.items() if name not in self._annexed},
        }

    def _annex(self) -> dict[str, Any]:
        capture = self._capture
        objects = {name: capture.variants[name] for name in self._annexed}
        for name in objects.keys() & capture.states.keys():
            objects[name] = with_states(objects[name], capture.states[name])
        tensors = tensor_table({self._rank: self._tensor_report(annexed=True)})
        return {"objects": objects, "random": capture.random, "tensors": tensors}

    def _tensor_report(self, *, annexed: bool) -> dict[str, Any]:
        """This rank's runs, and the dtype and shape of the tensors that begin here."""
        runs = [fragment[:3] for fragment in self._fragments if (fragment.id in self._annexed_ids) == annexed]
        firsts, described = {key for key, start, _ in runs if start == 0}, self._capture.described
        empty = {key for key, what in described.items() if 0 in what["shape"] and (key in self._annexed_ids) == annexed}
        return {
            "runs": runs,
            "tensors": {key: what for key, what in described.items() if key in firsts or key in empty},
        }

    def _commit(self, reports: list[dict[str, Any]]) -> int:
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
            "random": random | {"variants": [self._capture.random] + [None] * (len(reports) - 1)},
            "files": [report["file"] for report in reports],
            "tensors": tensor_table(dict(enumerate(reports))),
        }
        try:
            return self.draft.commit(self._fields | fields)
        except OSError as error:
            raise _unwritable(f"The manifest of {self._path}", error) from error


def tensor_table(reports: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """The field `tensors`, from the `runs` and `tensors` that some ranks have reported."""
    runs = defaultdict(list)
    for rank, report in reports.items():
        for key, start, stop in report["runs"]:
            runs[key].append(Run(rank, start, stop))
    return {
        key: what | {"stripes": stripes_of(sorted(runs[key], key=lambda run: run.start))}
        for report in reports.values()
        for key, what in report["tensors"].items()
    }


def _unwritable(what: object, error: OSError) -> CheckpointError:
    hint = " Saving over a checkpoint needs the right to delete files." if error.errno == errno.EPERM else ""
    return CheckpointError(f"{what} can't be written: {error}.{hint}")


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
