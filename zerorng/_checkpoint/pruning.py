"""Deleting a run's old checkpoints."""

from __future__ import annotations

import functools
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from zerorng._checkpoint import disk, folder
from zerorng._checkpoint.collective import CollectiveCall, as_path, require_equal
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.reader import Checkpoint
from zerorng._checkpoint.runs import damage_of, is_numbered
from zerorng._checkpoint.saving import folder_being_written
from zerorng._messages import warn


def prune_checkpoints(run: str | os.PathLike[str], keep: int) -> list[Path]:
    """Delete all but the newest `keep` checkpoints in the folder `run`, and return their paths.

    Every rank must call it. Checkpoints that hold different objects are counted apart, and one with no number in its
    name, such as `best`, stays if others have numbers. Nothing is deleted until every byte of a newer checkpoint has
    been checked. One that is known to be damaged does not count towards `keep`, nor does a background save that is
    still running. Only zerorng's own files are deleted.
    """
    call = CollectiveCall.enter("zerorng.prune_checkpoints()", "")

    def asked() -> list[Any]:
        if type(keep) is not int or keep < 1:
            raise CheckpointError(f"keep={keep!r} must be a whole number, at least 1.")
        return [str(as_path(run)), keep]

    def survey(requests: list[Any]) -> list[list[Any]]:
        require_equal(requests, "arguments")
        return disk.patiently(functools.partial(_find_series, as_path(run)))

    doomed = [name for series in call.run(asked, survey) for name in _surplus(call, as_path(run), series, keep)]
    return [as_path(run) / name for name in call.run(lambda: None, lambda _: _delete(as_path(run), doomed))]


def _find_series(run: Path) -> list[list[tuple[str, bool]]]:
    """Checkpoints that can stand in for each other, newest first, as `(name, whether its files are all there)`."""
    busy, series = folder_being_written(), defaultdict(list)
    found = [path for path in folder.checkpoints_in(run) if not folder.is_link(path)]
    has_numbers = any(map(is_numbered, found))
    for path in found:
        if (busy is not None and path.resolve() == busy.resolve()) or (has_numbers and not is_numbered(path)):
            continue
        objects = None
        try:
            with Checkpoint(path) as checkpoint:
                objects = frozenset(checkpoint.manifest.objects)
                checkpoint.check_files()
            series[objects].append((path.name, True))
        except CheckpointError as error:
            if disk.is_outage(error):
                raise
            if objects is not None:  # Else which files are its own is unknown.
                series[objects].append((path.name, False))
    return list(series.values())


def _surplus(call: CollectiveCall, run: Path, series: list[Any], keep: int) -> list[str]:
    """The names of those that are older than the `keep` that stay, of which the first is proved good. Collective."""
    whole = [place for place, (_, is_whole) in enumerate(series) if is_whole]
    while len(whole) >= keep and whole[keep - 1] + 1 < len(series):
        if (damage := damage_of(call, run / series[whole[0]][0])) is None:
            return [name for name, _ in series[whole[keep - 1] + 1 :]]
        warn(f"An older checkpoint is kept in place of a damaged one. {damage}")
        whole.pop(0)
    return []


def _delete(run: Path, names: list[str]) -> list[str]:
    folder.delete_leftovers(run, folder_being_written())
    links = disk.patiently(lambda: [path for path in disk.children(run) if folder.is_link(path)])
    linked = disk.patiently(lambda: {folder.identity(path) for path in links if disk.exists(path)})
    unlinked = disk.patiently(lambda: [name for name in names if folder.identity(run / name) not in linked])
    for name in unlinked:
        folder.delete(run / name)
    return unlinked
