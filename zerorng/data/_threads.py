"""Seeded work for a thread other than the one that trains, such as a prefetch thread.

All threads share torch's, Python's and NumPy's global generators. A thread that seeded them for a sample would take
the model's draws and rewind them, and no lock can cover the model's draws. So such a thread hands the work to a forked
process of its own, as a `DataLoader` does to a worker, and gets the same bits back.
"""

from __future__ import annotations

import contextlib
import gc
import os
import pickle
import signal
import threading
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch

from zerorng.rng import _generators
from zerorng.rng._tracker import tracker

_START_LIMITS_S = (1, 2, 4, 60)
_WHY = (
    "zerorng.data read this in a forked process, because a thread other than the training one asked for it, and "
    "threads share the random generators. Samples must be on the CPU and picklable, as for num_workers=1."
)
_local = threading.local()


def call_with_own_generators(owner: Any, function: Callable[[Any, Any], Any], argument: Any) -> Any:
    """`function(owner, argument)`, in a place where it may seed the global generators and put them back."""
    if _owns_generators():
        return function(owner, argument)
    children = vars(_local).setdefault("children", weakref.WeakKeyDictionary())  # They end with the thread or owner.
    child = children.pop(owner, None) or _Child(lambda value: function(owner, value))
    succeeded, result = child.call(argument)
    children[owner] = child  # Not after an interrupted call, whose answer may yet arrive.
    if not succeeded:
        raise result
    return result


def _owns_generators() -> bool:
    if torch.utils.data.get_worker_info() is not None or getattr(_local, "is_child", False):
        return True
    run = tracker.run
    return threading.get_ident() == (threading.main_thread().ident if run is None else run.thread)


class _Child:
    """A forked process that calls one function on request. It is ended when this object is dropped."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        # A fork that catches another thread in mid-draw inherits a locked generator, and is made again.
        for limit_s in _START_LIMITS_S:
            self._connection, theirs = Pipe()
            if (pid := os.fork()) == 0:
                self._connection.close()
                _serve(theirs, function)
            theirs.close()
            end = weakref.finalize(self, _end, pid, os.getpid())
            if self._connection.poll(limit_s):
                self._receive()
                return
            end()
        raise RuntimeError(f"The process did not start. {_WHY} Read the loader in the training thread.")

    def call(self, argument: Any) -> tuple[bool, Any]:
        """Whether the function returned, and its result or its exception."""
        with contextlib.suppress(ConnectionError):  # The wait for the answer reports it.
            self._connection.send_bytes(pickle.dumps(argument))
        return pickle.loads(self._receive())

    def _receive(self) -> bytes:
        try:
            return self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"The process died. {_WHY}") from None


def _end(pid: int, parent: int) -> None:
    if os.getpid() == parent:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _serve(connection: Connection, function: Callable[[Any], Any]) -> NoReturn:
    try:
        gc.freeze()  # The parent's garbage is the parent's to finalise.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The parent may want to finish its step.
            signal.signal(number, signal.SIG_IGN)
        torch.set_num_threads(1)
        _local.is_child = True
        with _generators.preserved():  # takes every generator's lock
            pass
        connection.send_bytes(b"")
        while True:
            connection.send_bytes(_answer(function, connection.recv_bytes()))
    finally:
        os._exit(0)


def _answer(function: Callable[[Any], Any], request: bytes) -> bytes:
    try:
        return pickle.dumps((True, function(pickle.loads(request))))
    except Exception as error:
        note = f"{_WHY}\n{traceback.format_exc()}"
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(repr(error))
        copy.add_note(note)
        return pickle.dumps((False, copy))
