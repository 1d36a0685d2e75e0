"""Seeded work for a thread other than the one that trains, such as a prefetch thread.

All threads share torch's, Python's and NumPy's global generators. A thread that seeded them for a sample would take
the model's draws and rewind them, and no lock can cover the model's draws. So such a thread hands the work to a forked
process of its own, as a `DataLoader` does to a worker, and gets the same bits back. What a forked process
can't do, such as use a GPU, is done in the thread with no seeding.
"""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import os
import pickle
import signal
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import torch

from zerorng._messages import warn
from zerorng.rng import _generators
from zerorng.rng._tracker import tracker

_START_LIMITS_S = (1, 2, 4, 60)
_local = threading.local()
_numbers = itertools.count()
_newest_pass = next(_numbers)


def pass_started() -> None:
    """Have threads fork anew, so that they see the data set as it is now, as a new iterator's workers do."""
    global _newest_pass
    _newest_pass = next(_numbers)


def call_seeded(owner: Any, seeded: Callable[[Any], Any], unseeded: Callable[[Any], Any], argument: Any) -> Any:
    """`seeded(argument)`, in a place where it may seed the global generators; failing that, `unseeded(argument)`."""
    if _owns_generators():
        return seeded(argument)
    readers = vars(_local).setdefault("readers", weakref.WeakKeyDictionary())  # They end with the thread or owner.
    number, child = readers.pop(owner, (None, None))
    if number != _newest_pass:
        number, child = _newest_pass, _Child(seeded)
    if child is None:
        readers[owner] = number, None
        return unseeded(argument)
    succeeded, result = child.call(argument)
    readers[owner] = number, child  # Not after an interrupted call, whose answer may yet arrive.
    if succeeded:
        return result
    value = unseeded(argument)  # The data set's own errors are raised here.
    readers[owner] = number, None
    _tell_once(result)
    return value


def _tell_once(reason: str) -> None:
    if not getattr(_local, "is_told", False):
        _local.is_told = True
        warn(
            "zerorng.data can't seed what this thread reads. Threads share the random generators, so it tried to "
            f"read this in a forked process, which failed with {reason}. If the data set or collate_fn draws, the run "
            "will not repeat. Read the loader in the training thread, or return picklable data on the CPU."
        )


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
            with contextlib.suppress(EOFError):
                if self._connection.poll(limit_s):
                    self._connection.recv_bytes()
                    return
            end()

    def call(self, argument: Any) -> tuple[bool, Any]:
        """Whether the function's result arrived, and that result or else the reason."""
        try:
            self._connection.send_bytes(_dumps(argument))
            return pickle.loads(self._connection.recv_bytes())
        except Exception as error:
            return False, repr(error)


class _Pickler(pickle.Pickler):
    """A pickler that writes a view's own elements. Python's writes all of the tensor that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if value.device.type != "cpu":
            raise TypeError(f"a tensor is on {value.device}")
        is_dense = value.layout == torch.strided and not value.is_nested
        if is_dense and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def _dumps(value: Any) -> bytes:
    _Pickler(written := io.BytesIO()).dump(value)
    return written.getvalue()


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
        return _dumps((True, function(pickle.loads(request))))
    except Exception as error:
        return pickle.dumps((False, repr(error)))
