"""Keeping a DataLoader's workers alive through signals that are sent to the whole job.

torchrun and a terminal signal a rank's process group, and Slurm every process. A worker that dies of it makes torch
raise in the rank, at whatever line that has reached. No public hook reaches the loaders that a framework builds.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

_sheltered: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache  # once for each callback
def shelter_workers_from(signals: Callable[[], set[int]]) -> None:
    """Have every worker that starts from now on ignore what `signals()` then gives."""
    start = _MultiProcessingDataLoaderIter.__init__

    @functools.wraps(start)
    def start_sheltered(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        if not (ignored := signals()):
            start(iterator, loader, *args, **kwargs)
            return
        own_init = loader.worker_init_fn
        # A fork server would keep the blocked signals for good, and pass them on to every process that it makes.
        is_served = (loader.multiprocessing_context or multiprocessing).get_start_method() == "forkserver"
        loader.worker_init_fn = functools.partial(_ignore_in_worker, ignored, own_init)
        try:
            with _blocked(set() if is_served else ignored):  # A worker inherits that, until it has its handlers.
                start(iterator, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = own_init
        if signal.SIGTERM in ignored:  # That is how torch ends a worker that is stuck, and Python any at exit.
            _end_workers_at_exit(multiprocessing.current_process().pid)
            for worker in iterator._workers:
                worker.terminate = worker._popen.kill
                _sheltered.add(worker)

    _MultiProcessingDataLoaderIter.__init__ = start_sheltered  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def _blocked(signals: set[int]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignore_in_worker(signals: set[int], own_init: Callable[[int], None] | None, worker_id: int) -> None:
    for number in signals:
        signal.signal(number, lambda *_: None)  # Programs that the worker runs would inherit SIG_IGN.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    if own_init is not None:
        own_init(worker_id)


@functools.cache  # once a process
def _end_workers_at_exit(_: int | None) -> None:
    def end() -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report their deaths.
        for worker in list(_sheltered):
            worker.terminate()

    multiprocessing.util.Finalize(None, end, exitpriority=0)  # Just before Python waits for its daemons to end.
