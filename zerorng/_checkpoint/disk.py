"""Asking a file system that may fail for a moment, as NFS does. Only "no such file" ever means that one is absent."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from zerorng._checkpoint.errors import CheckpointError

_Result = TypeVar("_Result")

ABSENT = (FileNotFoundError, NotADirectoryError)
PAUSES_S = (0.1, 0.5, 2.0)  # between tries
_UNSUPPORTED = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EPERM}


def exists(path: Path, *, follow_symlinks: bool = True) -> bool:
    """Unlike `os.path.exists`, it raises when it can't tell."""
    try:
        os.stat(path, follow_symlinks=follow_symlinks)
    except OSError as error:
        if isinstance(error, ABSENT) or error.errno == errno.ELOOP:
            return False
        raise
    return True


def children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except ABSENT:
        return []


def is_outage(error: BaseException) -> bool:
    """Whether an error says that the file system failed, and so says nothing about a checkpoint."""
    cause = error if isinstance(error, OSError) and not isinstance(error, CheckpointError) else error.__cause__
    return isinstance(cause, OSError) and cause.errno not in (None, errno.ELOOP) and not isinstance(cause, ABSENT)


def is_unsupported(error: OSError) -> bool:
    """Whether a mount lacks the operation, as those of object stores lack some on folders."""
    return error.errno in _UNSUPPORTED


def patiently(look: Callable[[], _Result]) -> _Result:
    """The result of something that only reads, tried again after an outage."""
    for pause_s in (*PAUSES_S, None):
        try:
            return look()
        except (OSError, CheckpointError) as error:
            if not is_outage(error):
                raise
            if pause_s is None or isinstance(error.__cause__ or error, PermissionError):
                raise CheckpointError(
                    f"{str(error).rstrip('.')}. That says nothing about the checkpoints, so none was passed over or "
                    "deleted. Check the mount and its permissions, or move a checkpoint that can't be read away."
                ) from error.__cause__ or error
            time.sleep(pause_s)
    raise AssertionError("The last try returns or raises.")
