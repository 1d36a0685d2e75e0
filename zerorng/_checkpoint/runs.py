"""Finding the checkpoint that a run is to resume from."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from zerorng._checkpoint import disk, folder, manifest
from zerorng._checkpoint.collective import CollectiveCall, as_path, require_equal
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import OPTIMIZER, NewerFormatError
from zerorng._checkpoint.reader import Checkpoint
from zerorng._checkpoint.saving import await_background
from zerorng._messages import warn


def latest_checkpoint(run: str | os.PathLike[str]) -> Path | None:
    """The newest good checkpoint in the folder `run`, or None if there is none yet. Every rank must call it.

    `run` itself counts if it is a checkpoint. One with no optimizer, such as a best model, counts only if none has one.
    The ranks check every byte between them, and damaged checkpoints are passed over with a warning. If all are damaged,
    or the file system fails, it raises, so that a run never starts afresh by accident.
    """
    call = CollectiveCall.enter("zerorng.latest_checkpoint()", "")

    def listed() -> list[str]:
        await_background()
        root = as_path(run)
        return [str(path.relative_to(root)) for path in disk.patiently(lambda: folder.checkpoints_in(root, root))]

    def agreed(lists: list[list[str]]) -> list[str]:
        require_equal(lists, f"lists of the checkpoints in {run}, so the hosts may not share a file system")
        return lists[0]

    paths = [as_path(run) / name for name in call.run(listed, agreed)]
    problems: list[str] = []
    models: list[Path] = []
    for path in paths:
        if call.ask_root(functools.partial(_is_only_a_model, path, paths)):
            models.append(path)
            continue
        if (problem := damage_of(call, path)) is None:
            alike = [model for model in models if re.sub(r"\d+", "", model.name) == re.sub(r"\d+", "", path.name)]
            for passed_over in problems + [f"{model} is newer, but has no optimizer." for model in alike[:1]]:
                warn(f"{path} is the newest good checkpoint. {passed_over}")
            return path
        problems.append(problem)
    if problems:
        raise CheckpointError(f"Every checkpoint in {run} is damaged. Move them away to start afresh. {problems[0]}")
    if hint := call.ask_root(lambda: _near_miss(as_path(run))):
        warn(f"There is no checkpoint to resume from in {run}, but {hint}")
    return None


def damage_of(call: CollectiveCall, path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything, once the ranks have checked every byte between them."""

    def own_share() -> str | None:
        try:
            with Checkpoint(path) as checkpoint:
                checkpoint.verify(call.rank, call.size)
        except CheckpointError as error:
            # Neither says that the checkpoint is bad, and going back to an older one would lose work.
            if isinstance(error, NewerFormatError) or disk.is_outage(error):
                raise
            return str(error)
        return None

    first: str | None = call.run(own_share, lambda found: max(found, key=bool))
    return first


def is_numbered(path: Path) -> bool:
    """Whether a checkpoint's name is one of a sequence, unlike `best` or `final`."""
    return any(map(str.isdigit, path.name))


def _is_only_a_model(path: Path, others: list[Path]) -> bool:
    """Whether a checkpoint has no optimizer, nor any value under the name that another one's optimizer has."""
    own = _kinds(path)
    if own is None or OPTIMIZER in own.values():
        return False
    return any(
        kind == OPTIMIZER and name not in own for other in others for name, kind in (_kinds(other) or {}).items()
    )


def _kinds(path: Path) -> dict[str, str] | None:
    """The kind of each saved object, by name; None if the manifest can't say."""
    try:
        return {name: entry.kind for name, entry in manifest.read(path).objects.items()}
    except CheckpointError as error:
        if disk.is_outage(error):
            raise
        return None


def _near_miss(run: Path) -> str | None:
    """What suggests that the user expects a checkpoint in a folder that has none."""
    for path in [run, *sorted(folder.visible_children(run))]:
        if folder.is_link(path) and not disk.exists(path):
            return f"{path} is a link to {os.readlink(path)}, which is not there. Mount it, or remove the link."
        try:
            if folder.has_data_files(path):
                return (
                    f"{path} has a checkpoint's data files and no {manifest.NAME}. If it is a copy, copy that too. If "
                    "it is what a killed save has left, delete it."
                )
            if path != run and (deeper := folder.checkpoints_in(path)):
                return f"there is one a folder deeper, at {deeper[0]}. To resume from that, give {path}."
        except PermissionError:
            continue  # Listing the checkpoints has warned of it.
    return None
