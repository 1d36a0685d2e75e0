"""Ending accelerators' process groups at exit, in one order on every rank.

NCCL's shutdown may wait for the group's other ranks, so two ranks that end two groups in different orders hang. The
order is the program's groups first, since it may have destroyed them itself, and then zerorng's. That comes after all
control connections have closed, when no peer needs anything else of this rank.
"""

import ctypes
import multiprocessing.util
import threading

import torch.distributed as dist

from zerorng._compat.exits import exit_error
from zerorng._messages import logger

_PRIORITY = -10  # An endpoint's is 0, and higher ones run first.


class _Shutdown:
    """The groups that are to end with this process."""

    def __init__(self) -> None:
        self._groups: list[dist.ProcessGroup] = []
        self._timeout_s = 0.0
        self._has_failed = False
        self._finalizer: multiprocessing.util.Finalize | None = None

    def arm(self, timeout_s: float) -> None:
        """Have the program's groups destroyed at exit, within this time or a longer one that was given before."""
        if self._finalizer is None or not self._finalizer.still_active():
            self._finalizer = multiprocessing.util.Finalize(None, self._run, exitpriority=_PRIORITY)
        self._timeout_s = max(self._timeout_s, timeout_s)

    def add(self, group: dist.ProcessGroup) -> None:
        """Take one of zerorng's groups, which all of its ranks hand in at the same point of their exit."""
        self._groups.append(group)

    def abandon(self, group: dist.ProcessGroup) -> None:
        """Take a group that has lost a rank. From now on nothing is shut down, since that rank would not take part."""
        # A group's destructor waits for work in flight, which a stalled peer will never finish.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        self._has_failed = True

    def _run(self) -> None:
        if self._has_failed or exit_error() is not None:
            return  # torch's destructors abort the groups, which waits for nobody.
        thread = threading.Thread(target=self._end_groups, name="zerorng-shutdown", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # Python 3.12 starts no threads at exit.
            self._end_groups()
        else:
            thread.join(self._timeout_s)

    def _end_groups(self) -> None:
        try:
            if dist.is_initialized():
                dist.destroy_process_group()
            for group in self._groups:
                group.shutdown()
        except RuntimeError as error:
            logger.warning("A process group could not be shut down at exit, after the program had ended: %s", error)


shutdown = _Shutdown()
