"""Using a file system that may fail for a moment, answer from a cache, or lack operations, as network mounts do.

Only "no such file" ever means that one is absent.
"""

from __future__ import annotations

import contextlib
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
_NO_FLUSH = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS}
# gcsfuse refuses a folder with EMFILE.
_NO_RENAME = _NO_FLUSH | {errno.EXDEV, errno.EPERM, errno.EEXIST, errno.EMFILE}


class OutageError(CheckpointError):
    """The error for a file system that has kept failing."""


def exists(path: Path) -> bool:
    """Unlike `os.path.exists`, it raises when it can't tell."""
    try:
        os.stat(path)
    except OSError as error:
        if isinstance(error, ABSENT) or error.errno == errno.ELOOP:
            return False
        raise
    return True


def refresh(folder: Path) -> None:
    """Have this host forget which names it found missing in a folder. NFS checks its cache when one is opened."""
    for is_last_try in (False, True):
        try:
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        except FileNotFoundError:
            if not is_last_try and folder.parent != folder:
                refresh(folder.parent)
                continue
        except OSError as error:
            if is_outage(error) and not isinstance(error, PermissionError):
                raise
        return


def await_file(path: Path, size: int | None = None) -> bool:
    """Whether a file that another host has just written is seen here, with that size, once caches have had time."""
    with contextlib.suppress(OSError):  # Opening is the last resort: it makes some mounts fetch the whole file.
        if size in (None, os.stat(path).st_size):
            return True
    for pause_s in (0, *PAUSES_S):
        time.sleep(pause_s)
        try:
            children(path.parent)  # An object store's mount refreshes what it lists.
            with open(path, "rb") as file:  # NFS refreshes the size of what is opened.
                if size in (None, os.fstat(file.fileno()).st_size):
                    return True
        except OSError as error:
            if not isinstance(error, ABSENT) and error.errno != errno.ESTALE:
                raise
    return False


def children(folder: Path) -> list[Path]:
    with contextlib.suppress(*ABSENT):
        return list(folder.iterdir())
    refresh(folder)
    try:
        return list(folder.iterdir())
    except ABSENT:
        return []


def is_outage(error: BaseException) -> bool:
    """Whether an error says that the file system failed, and so says nothing about a checkpoint."""
    cause = error if isinstance(error, OSError) and not isinstance(error, CheckpointError) else error.__cause__
    return isinstance(cause, OSError) and cause.errno not in (None, errno.ELOOP) and not isinstance(cause, ABSENT)


def is_fuse(folder: Path) -> bool:
    """Whether a folder is on a FUSE mount. Those of object stores rename a folder file by file, if at all."""
    device = os.stat(folder).st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    return any(line.split()[2] == number and line.partition(b" - ")[2].startswith(b"fuse") for line in mounts)


def try_rename(path: Path, target: Path) -> bool:
    """Rename a file or a folder, over any file that is there, unless this mount can't."""
    try:
        os.rename(path, target)
    except OSError as error:
        if error.errno in _NO_RENAME:
            return False
        # NFS sends a request again if the reply is lost, and the second one finds the work done.
        if not (isinstance(error, FileNotFoundError) and exists(target) and not exists(path)):
            raise
    return True


def write_new(path: Path, data: bytes) -> None:
    descriptor = create(path)
    try:
        write_all(descriptor, data)
        flush(descriptor)
    finally:
        os.close(descriptor)


def create(path: Path) -> int:
    """A descriptor for writing a file that does not exist yet."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def flush(descriptor: int) -> None:
    """Make a file durable. A mount that has no such call does so when the file is closed."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_FLUSH:
            raise


def flush_folder(folder: Path) -> None:
    """Make the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_RENAME:  # An object store has no folders to flush.
            raise
    finally:
        os.close(descriptor)


def patiently(look: Callable[[], _Result]) -> _Result:
    """The result of something that only reads, tried again after an outage."""
    for pause_s in (*PAUSES_S, None):
        try:
            return look()
        except (OSError, CheckpointError) as error:
            if not is_outage(error) or isinstance(error, OutageError):
                raise
            if pause_s is None or isinstance(error.__cause__ or error, PermissionError):
                raise OutageError(
                    f"{str(error).rstrip('.')}. That says nothing about the checkpoints, so none was passed over or "
                    "deleted. Check the mount and its permissions, or move a checkpoint that can't be read away."
                ) from error.__cause__ or error
            time.sleep(pause_s)
    raise AssertionError("The last try returns or raises.")
