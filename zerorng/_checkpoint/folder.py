"""A checkpoint's folder: making a save appear all at once, and deleting only what zerorng wrote.

Every save's files have names of their own, so none is ever overwritten. One rename commits it: of the manifest if
the folder exists, and otherwise of a hidden folder beside it. All of this runs on rank 0.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from zerorng._checkpoint import manifest
from zerorng._checkpoint.errors import CheckpointError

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
        if (path / manifest.NAME).exists() and not is_checkpoint(path):
            raise CheckpointError(f"{path} holds a {manifest.NAME} that is not zerorng's. Give another path.")
        return Draft(path, os.urandom(8).hex(), is_new=not path.exists())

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
            os.rename(self.folder, self.path)
            _flush(self.path.parent)
        with contextlib.suppress(OSError):
            _delete_files(self.path, lambda save_id: save_id != self.id)

    def abandon(self) -> None:
        """Give the space back. What is left, a later save or prune deletes."""
        with contextlib.suppress(OSError):
            if self.is_new:
                _delete_folder(self.folder)
            else:
                self._delete_unlisted()

    def _delete_unlisted(self) -> None:
        """Delete the files of saves that never committed. If the manifest is unreadable, which they are is unknown."""
        if not (self.path / manifest.NAME).exists():
            _delete_files(self.path, lambda save_id: save_id == self.id)
        elif len({save_id for _, save_id in _our_files(self.path)}) > 1:
            with contextlib.suppress(CheckpointError):
                committed = manifest.read(self.path).id
                _delete_files(self.path, lambda save_id: save_id != committed)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint, good or damaged."""
    return os.path.exists(path / manifest.NAME) and (manifest.peek_order(path) is not None or bool(_our_files(path)))


def checkpoints_in(run: Path, *others: Path) -> list[Path]:
    """The checkpoints in `run` and among `others`, newest first. One with no readable age may be the newest."""
    paths = [path for path in [*_children(run), *others] if not _OUR_FOLDER.fullmatch(path.name)]
    found = [
        (manifest.peek_order(path) or math.inf, not path.is_symlink(), path) for path in paths if is_checkpoint(path)
    ]
    return [path for *_, path in sorted(found, reverse=True)]


def delete(path: Path) -> None:
    """Delete a checkpoint. It stops being one at the first step; files that others put in it stay."""
    if len(_children(path)) > len(_our_files(path)) + 1:
        (path / manifest.NAME).unlink()
        _delete_files(path, lambda _: True)
    else:
        _delete_folder(path.rename(_hidden(path, os.urandom(8).hex())))


def delete_leftovers(run: Path, is_stale: Callable[[str], bool]) -> None:
    """Delete the hidden folders that killed saves and deletions left in `run`."""
    for path in _children(run):
        if _OUR_FOLDER.fullmatch(path.name) and not path.is_symlink() and is_stale(path.name):
            with contextlib.suppress(OSError):
                _delete_folder(path)


def _hidden(path: Path, save_id: str) -> Path:
    return path.parent / f"{_hidden_prefix(path)}{save_id}.tmp"


def _hidden_prefix(path: Path) -> str:
    return f".zerorng-{xxhash.xxh3_64_hexdigest(os.fsencode(path.name))}-"


def _next_order(run: Path) -> int:
    """The time, unless this host's clock is behind that of one which saved beside it."""
    with contextlib.suppress(OSError):
        return max([time.time_ns(), *((manifest.peek_order(path) or 0) + 1 for path in _children(run))])
    return time.time_ns()


def _children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def _our_files(folder: Path) -> list[tuple[Path, str]]:
    """Each with the id of its save."""
    return [(path, found[1] or found[2]) for path in _children(folder) if (found := _OUR_FILE.fullmatch(path.name))]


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
    finally:
        os.close(descriptor)
