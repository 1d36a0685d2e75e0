"""`StopOnSignal`: ending a run between two steps, on all ranks, when any of them gets a signal."""

from __future__ import annotations

import os
import signal
import threading
from signal import Signals
from types import FrameType
from typing import Any

from zerorng._compat.loader_workers import shelter_workers_from
from zerorng._engine.registry import gather_from_world
from zerorng.optim import _access, _stop

_DEFAULT = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_open: dict[StopOnSignal, tuple[Signals, ...]] = {}  # oldest first


class StopOnSignal:
    """A catcher of signals that tells all ranks of one after the same step, so that they can save and stop.

    Every rank makes one, on its main thread, before it iterates over a DataLoader. It catches SIGTERM, SIGINT and
    SIGUSR1, unless given other `signals`. A second Ctrl-C interrupts at once. As a context manager it puts the old
    handlers back at the end of the block.
    """

    def __init__(self, *signals: int) -> None:
        self._signals = check_signals(signals)
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                f"Only the main thread can catch signals, and this is {threading.current_thread().name!r}. "
                "Make the StopOnSignal there, and pass it to the thread that trains."
            )
        self._news = _stop.News()
        self._has_had_ctrl_c = False
        self._old_handlers: dict[Signals, Any] = {number: signal.getsignal(number) for number in self._signals}
        shelter_workers_from(_handled)
        _stop.subscribe(self._news)
        _open[self] = self._signals
        for number in self._signals:
            signal.signal(number, self._handle)

    @property
    def requested(self) -> bool:
        """Whether any rank had got a signal by the last `optimizer.step()`. It is equal on all ranks, and stays true.

        In a job with no zerorng optimizer that spans all ranks, reading it asks the others, so every rank must.
        """
        return self.signal is not None

    @property
    def signal(self) -> Signals | None:
        """The signal behind `requested`; if there were several, the one that is first in this object's list."""
        if self._agreed() is None and self in _open and not self._news.rides_on_steps():
            for caught in gather_from_world(_stop.caught(), "StopOnSignal.requested", _access.shortest_timeout_s()):
                self._news.add_agreed(caught)
        return self._agreed()

    def close(self) -> None:
        """Put the old handlers back. `requested` keeps its value."""
        if _open.pop(self, None):
            _stop.unsubscribe(self._news)
        for number in self._signals if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == self._handle:  # Else the program has since set one of its own.
                self._restore(number)

    def __enter__(self) -> StopOnSignal:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _agreed(self) -> Signals | None:
        return next((number for number in self._signals if self._news.agreed >> number & 1), None)

    def _handle(self, number: int, _: FrameType | None) -> None:
        """It runs between any two lines of the program, so it takes no lock and talks to nobody."""
        if self not in _open:  # Someone had kept this handler, and has put it back.
            self._restore(Signals(number))
            signal.raise_signal(number)
            return
        if number == signal.SIGINT and self._has_had_ctrl_c:
            self._news.withdraw(number)  # It is not to stop the next loop that a notebook runs.
            raise KeyboardInterrupt
        self._has_had_ctrl_c |= number == signal.SIGINT
        self._news.add_caught(number)

    def _restore(self, number: Signals) -> None:
        old = self._old_handlers[number]
        signal.signal(number, signal.SIG_DFL if old is None else old)  # None is one that Python did not set.


def _handled() -> set[int]:
    return {number for signals in _open.values() for number in signals}


def _close_all() -> None:
    for stop in list(_open)[::-1]:
        stop.close()


def check_signals(given: tuple[Any, ...]) -> tuple[Signals, ...]:
    """The signals to catch, from numbers or one list of them."""
    if len(given) == 1 and isinstance(given[0], list | tuple | set | frozenset):
        given = tuple(given[0])
        if not given:
            raise ValueError("StopOnSignal was given an empty list. Name some signals, or pass nothing for the usual.")
    for number in given:
        if isinstance(number, bool) or not isinstance(number, int) or number not in set(Signals):
            raise ValueError(f"{number!r} is not a signal. Pass such as signal.SIGTERM.")
        if number in (signal.SIGKILL, signal.SIGSTOP):
            raise ValueError(f"{Signals(number).name} can't be caught. Have the scheduler send SIGTERM before it.")
    return tuple(dict.fromkeys(map(Signals, given))) or _DEFAULT


os.register_at_fork(after_in_child=_close_all)  # A child has no step to wait for, and must be stoppable.
