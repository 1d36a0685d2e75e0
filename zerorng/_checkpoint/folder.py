"""A checkpoint's folder: making a save appear all at once, and deleting only what zerorng wrote.

Every file is written once, from start to end, and a save's data files have names of their own. A save over a checkpoint
is committed by its manifest. So is one to a new folder on an object store; elsewhere that is made under a hidden name
and renamed. Only rank 0 changes the folder.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import stat
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from zerorng._checkpoint import disk, manifest
from zerorng._checkpoint.errors import CheckpointError
from zerorng._messages import warn_once

_OUR_FILE = re.compile(r"rank-\d{5,}-([0-9a-f]{16})\.safetensors|manifest-([0-9a-f]{16})\.tmp")
_OUR_FOLDER = re.compile(r"\.zerorng-[0-9a-f]{16}-[0-9a-f]{16}\.tmp")
# It is in a folder while a save or a deletion is under way. An object store shows other hosts no empty folder.
_MARKER = "unfinished.zerorng"
_STILL_OPEN = (".nfs", ".fuse_hidden")  # What a mount renames a deleted file to, until its last reader closes it.


@dataclass(frozen=True)
class Draft:
    """A save that is not committed yet."""

    path: Path
    id: str
    is_new: bool  # There was no folder at `path`.
    is_hidden: bool  # It is written beside `path`.

    @property
    def folder(self) -> Path:
        return _hidden(self.path, self.id) if self.is_hidden else self.path

    @property
    def marker(self) -> Path:
        """A rank that can't find this file is on another file system."""
        return self.folder / _MARKER

    def file(self, rank: int) -> Path:
        return self.folder / manifest.file_name(self.id, rank)

    @staticmethod
    def begin(path: Path) -> Draft:
        """Check that `path` may be written, and make the folder that the ranks are to write to."""
        disk.refresh(path)
        if os.path.lexists(path) and not path.is_dir():
            raise CheckpointError(f"{path} is a file, and a checkpoint is a folder. Give another path.")
        if disk.exists(path / manifest.NAME) and not is_checkpoint(path):
            raise CheckpointError(f"{path} holds a {manifest.NAME} that is not zerorng's. Give another path.")
        save_id, is_new = os.urandom(8).hex(), not disk.exists(path)
        draft = Draft(path, save_id, is_new, is_hidden=is_new and _make_hidden(path, save_id))
        if not draft.is_hidden:
            path.mkdir(parents=True, exist_ok=True)
            if is_abandoned(path):
                _delete_files(path, lambda _: True)
            draft._delete_unlisted()
            _mark(path)
        return draft

    def commit(self, fields: dict[str, Any]) -> int:
        """Make the draft the checkpoint at `path`, and return its `order`."""
        text = manifest.serialize(order := _next_order(self.path.parent), fields)
        if len(text) > manifest.MAX_BYTES:
            raise CheckpointError(f"The manifest would have {len(text)} bytes. Store large values as tensors.")
        # Never give up a good checkpoint for one that would not load.
        for listed in manifest.parse(text, self.folder / manifest.NEXT).files:
            if not disk.await_file(self.folder / listed.name, listed.size):
                raise CheckpointError(f"Rank 0 sees {listed.name} unfinished. Do the hosts share a file system?")
        disk.flush_folder(self.folder)
        disk.write_new(self.folder / manifest.NEXT, text)
        _promote(self.folder)
        with contextlib.suppress(OSError):
            self.marker.unlink()
        if self.is_hidden and not disk.try_rename(self.folder, self.path):
            _move_by_file(self.folder, self.path)
        if self.is_new:
            disk.flush_folder(self.path.parent)
        with contextlib.suppress(OSError):
            _delete_files(self.path, lambda save_id: save_id != self.id)
        return order

    def await_commit(self, order: int) -> None:
        """On another rank: give this host's cache a little time to show the commit, so that the next call finds it."""
        for pause_s in (0, *disk.PAUSES_S):
            time.sleep(pause_s)
            with contextlib.suppress(OSError):
                for folder in (self.path.parent, self.path) if pause_s else ():
                    disk.children(folder)  # An object store's mount refreshes what it lists.
                if manifest.peek_order(self.path) == order:
                    return

    def abandon(self) -> None:
        """Give the space back. What is left, a later save or prune deletes."""
        with contextlib.suppress(OSError):
            if self.is_hidden:
                _delete_folder(self.folder)
                return
            self._delete_unlisted()
            self.marker.unlink(missing_ok=True)
            if self.is_new:
                self.path.rmdir()

    def _delete_unlisted(self) -> None:
        """Delete the files of saves that never committed. If the manifest is unreadable, which they are is unknown."""
        if manifest.locate(self.path).name == manifest.NEXT:
            _promote(self.path)
        (self.path / manifest.NEXT).unlink(missing_ok=True)
        if not disk.exists(self.path / manifest.NAME):
            _delete_files(self.path, lambda save_id: save_id == self.id)
        elif len({save_id for _, save_id in _our_files(self.path)}) > 1:
            with contextlib.suppress(CheckpointError):
                committed = manifest.read(self.path).id
                _delete_files(self.path, lambda save_id: save_id != committed)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, good or damaged."""
    try:
        if not disk.exists(manifest.locate(path)):
            return False
    except PermissionError as error:
        if path.name != "lost+found":
            warn_once(f"{path} is passed over: {error.strerror}. If it is a checkpoint, mend its permissions.")
        return False
    return manifest.peek_order(path) is not None or has_data_files(path)


def is_abandoned(path: Path) -> bool:
    """Whether a folder holds only what a killed save or deletion has left, unless one is under way."""
    if not disk.exists(path / _MARKER):
        return False
    found = manifest.locate(path)
    return found not in disk.children(path) and not disk.exists(found)  # Either answer may come from a cache.


def has_data_files(path: Path) -> bool:
    return disk.exists(path) and bool(_our_files(path))


def is_link(path: Path) -> bool:
    """In one look, since a background save may rename its folder at any time."""
    try:
        return stat.S_ISLNK(os.stat(path, follow_symlinks=False).st_mode)
    except disk.ABSENT:
        return False


def identity(path: Path) -> str:
    """What is equal for a folder and every link to it."""
    return os.path.realpath(path, strict=True)


def visible_children(run: Path) -> list[Path]:
    """All that is in a folder, but for unfinished saves."""
    return [path for path in disk.children(run) if not _OUR_FOLDER.fullmatch(path.name)]


def checkpoints_in(run: Path, *others: Path) -> list[Path]:
    """The checkpoints in `run` and among `others`, newest first. One with no readable age may be the newest."""
    paths = filter(is_checkpoint, [*visible_children(run), *others])
    found = [(manifest.peek_order(path) or math.inf, not is_link(path), path) for path in paths]
    return [path for *_, path in sorted(found, reverse=True)]


def delete(path: Path) -> None:
    """Delete a checkpoint. It stops being one at the first step; files that others put in it stay."""
    names = {child.name for child in disk.children(path) if not child.name.startswith(_STILL_OPEN)}
    is_all_ours = all(map(_OUR_FILE.fullmatch, names - {manifest.NAME, manifest.NEXT, _MARKER}))
    hidden = _hidden(path, os.urandom(8).hex())
    if is_all_ours and not disk.is_fuse(path) and disk.try_rename(path, hidden):
        _delete_folder(hidden)
        return
    with contextlib.suppress(OSError):  # The disk may be full.
        _mark(path)
    _delete_folder(path)


def delete_leftovers(run: Path, busy: Path | None) -> None:
    """Delete what killed saves and deletions have left in `run`. The folder `busy` is being written, or moved."""
    for path in disk.children(run):
        with contextlib.suppress(OSError):
            is_busy = busy is not None and (path.name == busy.name or busy.name.startswith(_hidden_prefix(path)))
            is_spared = is_busy or is_link(path)
            if not is_spared and (_OUR_FOLDER.fullmatch(path.name) or is_abandoned(path)):
                _delete_folder(path)


def _make_hidden(path: Path, save_id: str) -> bool:
    """Make a marked, hidden folder beside `path`, if this mount can later rename it in one step."""
    for old in disk.children(path.parent):
        with contextlib.suppress(OSError):
            if _OUR_FOLDER.fullmatch(old.name) and old.name.startswith(_hidden_prefix(path)) and not is_link(old):
                _delete_folder(old)
    missing = [folder for folder in path.parents if not disk.exists(folder)]
    path.parent.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        disk.flush_folder(folder.parent)
    if disk.is_fuse(path.parent):
        return False
    trial = _hidden(path, os.urandom(8).hex())
    trial.mkdir()
    try:
        _mark(trial)
        return disk.try_rename(trial, _hidden(path, save_id))
    finally:
        with contextlib.suppress(OSError):
            if disk.exists(trial):
                _delete_folder(trial)


def _mark(folder: Path) -> None:
    with contextlib.suppress(FileExistsError), open(folder / _MARKER, "x") as file:
        file.write("zerorng is saving or deleting here, or was killed while it did.\n")


def _promote(folder: Path) -> None:
    """Make the next manifest the manifest. With no rename, it stands in while that is deleted and written anew."""
    coming, current = folder / manifest.NEXT, folder / manifest.NAME
    if not disk.try_rename(coming, current):
        text = coming.read_bytes()
        disk.flush_folder(folder)
        current.unlink(missing_ok=True)
        disk.write_new(current, text)
        disk.flush_folder(folder)
        with contextlib.suppress(OSError):  # A mount may forbid deleting.
            coming.unlink()
    disk.flush_folder(folder)


def _move_by_file(folder: Path, path: Path) -> None:
    """Reveal a checkpoint on a mount that renames only folders with few files. The manifest goes last."""
    path.mkdir()
    _mark(path)
    for file in [*(file for file, _ in _our_files(folder)), folder / manifest.NAME]:
        disk.flush_folder(path)
        os.rename(file, path / file.name)
    disk.flush_folder(path)
    with contextlib.suppress(OSError):
        (path / _MARKER).unlink()
        folder.rmdir()


def _hidden(path: Path, save_id: str) -> Path:
    return path.parent / f"{_hidden_prefix(path)}{save_id}.tmp"


def _hidden_prefix(path: Path) -> str:
    return f".zerorng-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}-"


def _next_order(run: Path) -> int:
    """The time, unless this host's clock is behind that of one which saved beside it."""
    orders = [time.time_ns()]
    with contextlib.suppress(OSError, CheckpointError):  # That is no reason to lose a save.
        for path in disk.patiently(lambda: disk.children(run)):
            with contextlib.suppress(CheckpointError):
                orders.append((disk.patiently(functools.partial(manifest.peek_order, path)) or 0) + 1)
    return max(orders)


def _our_files(folder: Path) -> list[tuple[Path, str]]:
    """Each with the id of its save."""
    return [(path, found[1] or found[2]) for path in disk.children(folder) if (found := _OUR_FILE.fullmatch(path.name))]


def _delete_files(folder: Path, is_stale: Callable[[str], bool]) -> None:
    for path, save_id in _our_files(folder):
        if is_stale(save_id):
            path.unlink(missing_ok=True)


def _delete_folder(folder: Path) -> None:
    """Delete all that is ours in a folder, the manifests first and the marker last."""
    for name in (manifest.NEXT, manifest.NAME):
        (folder / name).unlink(missing_ok=True)
    _delete_files(folder, lambda _: True)
    (folder / _MARKER).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Others' files stay, and an object store's folder goes with its last file.
        folder.rmdir()
