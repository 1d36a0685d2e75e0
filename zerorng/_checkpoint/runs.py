"""A run's folder of checkpoints: finding the newest good one, and deleting old ones."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from zerorng._checkpoint import folder
from zerorng._checkpoint.collective import CollectiveCall, as_path, require_equal
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import NewerFormatError
from zerorng._checkpoint.reader import Checkpoint
from zerorng._checkpoint.saving import await_background, folder_being_written
from zerorng._messages import warn


def latest_checkpoint(run: str | os.PathLike[str]) -> Path | None:
    """The newest good checkpoint in the folder `run`, or None if there is none yet. Every rank must call it.

    `run` itself counts if it is a checkpoint. The ranks check every byte between them, and damaged checkpoints are
    passed over with a warning. If all are damaged it raises, so that a run never starts afresh by accident.
    """
    call = CollectiveCall.enter("zerorng.latest_checkpoint()", "")

    def listed() -> list[str]:
        await_background()
        root = as_path(run)
        return [str(path.relative_to(root)) for path in folder.checkpoints_in(root, root)]

    def agreed(lists: list[list[str]]) -> list[str]:
        require_equal(lists, f"lists of the checkpoints in {run}, so the hosts may not share a file system")
        return lists[0]

    names = call.run(listed, agreed)
    problems: list[str] = []
    for path in (Path(run, name) for name in names):
        problem = call.run(functools.partial(_damage, path, call), lambda found: next(filter(None, found), None))
        if problem is None:
            for passed_over in problems:
                warn(f"{path} is the newest good checkpoint. {passed_over}")
            return path
        problems.append(problem)
    if problems:
        raise CheckpointError(f"Every checkpoint in {run} is damaged. Move them away to start afresh. {problems[0]}")
    return None


def _damage(path: Path, call: CollectiveCall) -> str | None:
    try:
        with Checkpoint(path) as checkpoint:
            checkpoint.verify(call.rank, call.size)
    except CheckpointError as error:
        # Neither says that the checkpoint is bad, and going back to an older one would lose work.
        if isinstance(error, NewerFormatError) or isinstance(error.__cause__, PermissionError):
            raise
        return str(error)
    return None


def prune_checkpoints(run: str | os.PathLike[str], keep: int) -> list[Path]:
    """Delete all but the newest `keep` checkpoints in the folder `run`, and return their paths.

    Every rank must call it. Only zerorng's own files are deleted. A checkpoint with a missing or truncated file does
    not count towards `keep`, nor does a background save that is still running.
    """
    call = CollectiveCall.enter("zerorng.prune_checkpoints()", "")

    def asked() -> list[Any]:
        if type(keep) is not int or keep < 1:
            raise CheckpointError(f"keep={keep!r} must be a whole number, at least 1.")
        return [str(as_path(run)), keep]

    def prune(requests: list[Any]) -> list[str]:
        require_equal(requests, "arguments")
        return [path.name for path in _prune(as_path(run), keep)]

    return [Path(run, name) for name in call.run(asked, prune)]


def _prune(run: Path, keep: int) -> list[Path]:
    busy = folder_being_written()
    folder.delete_leftovers(run, lambda name: busy is None or name != busy.name)
    found = folder.checkpoints_in(run)
    linked = {path.resolve() for path in run.iterdir() if path.is_symlink()} if found else set()
    deleted = []
    for path in found:
        if path.is_symlink() or (busy is not None and path.resolve() == busy.resolve()):
            continue
        try:
            with Checkpoint(path) as checkpoint:
                if keep:
                    checkpoint.check_files()
                    keep -= 1
                    continue
        except CheckpointError:
            continue  # It is newer than those kept, or which files are its own is unknown.
        if path.resolve() not in linked:
            folder.delete(path)
            deleted.append(path)
    return deleted
