"""`save` and `save_in_background`."""

from __future__ import annotations

import ctypes
import multiprocessing.util
import os
import sys
import threading
from pathlib import Path
from typing import Any

from zerorng._checkpoint.collective import CollectiveCall
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.interruptions import minding_interruptions
from zerorng._checkpoint.wrappers import owner_of_state
from zerorng._checkpoint.writer import Save
from zerorng._messages import logger, warn
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE
from zerorng.comm._control.registry import open_channel

_LEAST_TIMEOUT_S = 1800.0
_SAVE, _IN_BACKGROUND = "zerorng.save()", "zerorng.save_in_background()"
_OUTCOME = "Earlier checkpoints are intact."
_latest: BackgroundSave | None = None


def save(path: str | os.PathLike[str], /, **objects: Any) -> None:
    """Write `objects` and the random state to the folder `path`. Every rank must call it.

    An object with `state_dict` is saved by its state; anything else must be a plain value. When the call returns
    the checkpoint is on the disk. Until then `path` holds what it held before, whatever happens.
    """
    with minding_interruptions(_SAVE):
        call = CollectiveCall.enter(_SAVE, _OUTCOME)
        Save(call, path, _unwrapped(objects), first=_report_last_failure).finish(call)


def save_in_background(path: str | os.PathLike[str], /, **objects: Any) -> BackgroundSave:
    """As `save`, but return as soon as this rank has copied its share. A thread writes the copy.

    The next save or load waits for it, and so does the end of the program. If it fails and `wait()` is never
    called, the next save warns of that. If there is no next save, the program ends with status 1.
    """
    global _latest
    with minding_interruptions(_IN_BACKGROUND):
        call = CollectiveCall.enter(_IN_BACKGROUND, _OUTCOME)
        begun = Save(call, path, _unwrapped(objects), first=_report_last_failure)
    try:
        call.run(begun.copy)
        channel = _channel_beside(call)
    except BaseException:
        begun.abandon()
        raise
    _latest = BackgroundSave(begun, CollectiveCall(channel, call.name, _OUTCOME))
    return _latest


def _channel_beside(call: CollectiveCall) -> Channel:
    """The thread's own channel. It closes with the main one, after the save that is using it."""
    endpoint = open_channel(call.channel.ranks, "save", call.channel.timeout_s).endpoint
    call.channel.endpoint.subscribe(CLOSE, await_background)
    call.channel.endpoint.subscribe(CLOSE, endpoint.close)
    # Training's timeout says nothing about how long a disk may take.
    return Channel(endpoint, max(endpoint.default_timeout_s, _LEAST_TIMEOUT_S))


class BackgroundSave:
    """A save that may still be running. Its methods are not collective."""

    def __init__(self, begun: Save, team: CollectiveCall) -> None:
        self.path: Path = begun.draft.path
        self._folder = begun.draft.folder
        self._error: Exception | None = None
        self._is_reported = False
        self._ended = threading.Event()
        # Before the channels close at exit, also in a child of multiprocessing, which never runs atexit.
        self._at_exit = multiprocessing.util.Finalize(None, self._ended.wait, exitpriority=10)
        self._last_at_exit = multiprocessing.util.Finalize(None, self._fail_the_program, exitpriority=-1000)
        threading.Thread(target=self._run, args=(begun, team), name="zerorng-save").start()

    def done(self) -> bool:
        """Whether it has ended, well or badly."""
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is on the disk, or raise what stopped it."""
        self._ended.wait()
        self._is_reported = True
        self._last_at_exit.cancel()
        if self._error is not None:
            raise self._error

    def _fail_the_program(self) -> None:
        """At exit, where an exception would leave the status 0. All else that happens at exit still does."""
        if self._error is None:
            return
        if multiprocessing.parent_process() is None:  # The C library calls _exit(1) once Python has shut down.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        else:  # A child of multiprocessing is about to end in this way.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(1)

    def _run(self, begun: Save, call: CollectiveCall) -> None:
        try:
            begun.finish(call)
        except Exception as error:
            self._error = error
            if call.rank == 0:
                logger.error("%s was not saved. %s", self.path, error)
        finally:
            self._ended.set()
            self._at_exit.cancel()


def await_background() -> None:
    if _latest is not None:
        _latest._ended.wait()


def folder_being_written() -> Path | None:
    return None if _latest is None or _latest.done() else _latest._folder


def _report_last_failure() -> None:
    await_background()
    if _latest is not None and not _latest._is_reported:
        try:
            _latest.wait()
        except CheckpointError as error:
            warn(f"The save before this one, to {_latest.path}, was lost: {error}")


def _forget() -> None:
    global _latest
    _latest = None


os.register_at_fork(after_in_child=_forget)  # The thread does not live on in a forked child.


def _unwrapped(objects: dict[str, Any]) -> dict[str, Any]:
    return {name: owner_of_state(value) for name, value in objects.items()}
