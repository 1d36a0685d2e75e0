"""A checkpoint's folder: making a save appear all at once, and deleting only what zerorng wrote.

Every save's files have names of their own, so none is ever overwritten. One rename commits it: of the manifest if
the folder exists, and otherwise of a hidden folder beside it. On a mount that can't rename folders, the files are
moved one by one, with the manifest last. All of this runs on rank 0.
"""

from __future__ import annotations

import contextlib
import errno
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


@dataclass(frozen=True)
class Draft:
    """A save that is not committed yet."""

    path: Path
    id: str
    is_new: bool

    @property
    def folder(self) -> Path:
        return _hidden(self.path, self.id) if self.is_new else self.path

    def file(self, rank: int) -> Path:
        return self.folder / manifest.file_name(self.id, rank)

    @staticmethod
    def at(path: Path) -> Draft:
        """Check that `path` may be written. Nothing is, yet."""
        if os.path.lexists(path) and not path.is_dir():
            raise CheckpointError(f"{path} is a file, and a checkpoint is a folder. Give another path.")
        if disk.exists(path / manifest.NAME) and not is_checkpoint(path):
            raise CheckpointError(f"{path} holds a {manifest.NAME} that is not zerorng's. Give another path.")
        return Draft(path, os.urandom(8).hex(), is_new=not disk.exists(path))

    def begin(self, ranks: int) -> None:
        """Make every rank's file, empty. A rank that can't find its own is on another file system."""
        if self.is_new:
            delete_leftovers(self.path.parent, lambda name: name.startswith(_hidden_prefix(self.path)))
            missing = [folder for folder in self.folder.parents if not folder.exists()]
            self.folder.mkdir(parents=True)
            for folder in missing:
                _flush(folder.parent)
        else:
            self._delete_unlisted()
        for rank in range(ranks):
            self.file(rank).touch(exist_ok=False)

    def commit(self, fields: dict[str, Any]) -> None:
        text = manifest.serialize(_next_order(self.path.parent), fields)
        if len(text) > manifest.MAX_BYTES:
            raise CheckpointError(f"The manifest would have {len(text)} bytes. Store large values as tensors.")
        temporary = self.folder / f"manifest-{self.id}.tmp"
        # Never give up a good checkpoint for one that would not load.
        for listed in manifest.parse(text, temporary).files:
            with open(self.folder / listed.name, "rb") as file:  # On NFS, only opening gives a fresh size.
                if os.fstat(file.fileno()).st_size != listed.size:
                    raise CheckpointError(f"Rank 0 sees {listed.name} unfinished. Do the hosts share a file system?")
        with open(temporary, "xb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        _flush(self.folder)
        os.replace(temporary, self.folder / manifest.NAME)
        _flush(self.folder)
        if self.is_new:
            self._reveal()
            _flush(self.path.parent)
        with contextlib.suppress(OSError):
            _delete_files(self.path, lambda save_id: save_id != self.id)

    def abandon(self) -> None:
        """Give the space back. What is left, a later save or prune deletes."""
        with contextlib.suppress(OSError):
            if self.is_new:
                if disk.exists(self.folder / manifest.NAME) and disk.exists(self.path):  # It was half moved.
                    _delete_files(self.path, lambda save_id: save_id == self.id)
                _delete_folder(self.folder)
            else:
                self._delete_unlisted()

    def _reveal(self) -> None:
        """Give the hidden folder's checkpoint its name."""
        if not _try_rename(self.folder, self.path):
            self.path.mkdir()
            for path, _ in _our_files(self.folder):
                os.rename(path, self.path / path.name)
            _flush(self.path)
            os.rename(self.folder / manifest.NAME, self.path / manifest.NAME)
            _flush(self.path)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _delete_unlisted(self) -> None:
        """Delete the files of saves that never committed. If the manifest is unreadable, which they are is unknown."""
        if not disk.exists(self.path / manifest.NAME):
            _delete_files(self.path, lambda save_id: save_id == self.id)
        elif len({save_id for _, save_id in _our_files(self.path)}) > 1:
            with contextlib.suppress(CheckpointError):
                committed = manifest.read(self.path).id
                _delete_files(self.path, lambda save_id: save_id != committed)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, good or damaged."""
    try:
        if not disk.exists(path / manifest.NAME):
            return False
    except PermissionError as error:
        if path.name != "lost+found":
            warn_once(f"{path} is passed over: {error.strerror}. If it is a checkpoint, mend its permissions.")
        return False
    return manifest.peek_order(path) is not None or has_data_files(path)


def has_data_files(path: Path) -> bool:
    return disk.exists(path) and bool(_our_files(path))


def is_link(path: Path) -> bool:
    return disk.exists(path, follow_symlinks=False) and stat.S_ISLNK(os.lstat(path).st_mode)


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
    is_all_ours, hidden = len(disk.children(path)) <= len(_our_files(path)) + 1, _hidden(path, os.urandom(8).hex())
    if is_all_ours:
        _delete_folder(hidden if _try_rename(path, hidden) else path)
    else:
        (path / manifest.NAME).unlink()
        _delete_files(path, lambda _: True)


def delete_leftovers(run: Path, is_stale: Callable[[str], bool]) -> None:
    """Delete the hidden folders that killed saves and deletions left in `run`."""
    for path in disk.children(run):
        if _OUR_FOLDER.fullmatch(path.name) and not path.is_symlink() and is_stale(path.name):
            with contextlib.suppress(OSError):
                _delete_folder(path)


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


def _try_rename(folder: Path, target: Path) -> bool:
    """Rename a folder, unless this mount can't."""
    try:
        os.rename(folder, target)
    except OSError as error:
        if disk.is_unsupported(error) or error.errno == errno.EMFILE:  # That is how gcsfuse refuses.
            return False
        raise
    return True


def _our_files(folder: Path) -> list[tuple[Path, str]]:
    """Each with the id of its save."""
    return [(path, found[1] or found[2]) for path in disk.children(folder) if (found := _OUR_FILE.fullmatch(path.name))]


def _delete_files(folder: Path, is_stale: Callable[[str], bool]) -> None:
    for path, save_id in _our_files(folder):
        if is_stale(save_id):
            path.unlink(missing_ok=True)


def _delete_folder(folder: Path) -> None:
    (folder / manifest.NAME).unlink(missing_ok=True)
    _delete_files(folder, lambda _: True)
    folder.rmdir()


def _flush(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not disk.is_unsupported(error):  # An object store has no folders to flush.
            raise
    finally:
        os.close(descriptor)
