"""Two ways to keep an exception, Ctrl-C above all, from leaving work half done."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost of a call.
import inspect
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


def to_the_end(work: Callable[..., object], *arguments: Any) -> None:
    """Do all of `work` or none: if it raises, do it again, and then raise. Doing it twice must equal doing it once."""
    try:
        work(*arguments)
    except BaseException:
        work(*arguments)
        raise


def undisturbed(work: Callable[..., object], *arguments: Any) -> None:
    """Do `work`, and only then run the Python handlers of the signals that came meanwhile. It must wait for no peer.

    Python raises KeyboardInterrupt as soon as a kernel returns, before any line could note that the kernel has run.
    Handlers run in the main thread alone, so in any other this is a plain call.
    """
    if threading.current_thread() is not threading.main_thread():
        work(*arguments)
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))}
    caught: dict[int, FrameType | None] = {}
    try:
        _install(dict.fromkeys(handlers, caught.__setitem__))
        work(*arguments)
        _install(handlers)
    except BaseException:
        _install(handlers)
        raise
    finally:
        for number in caught:
            handlers[number](number, inspect.currentframe())


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        _signal.signal(number, handler)
