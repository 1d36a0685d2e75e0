"""Seeing Ctrl-C from autograd's thread for an accelerator.

Python runs signal handlers in the main thread, which is asleep in C++ for as long as backward lasts. All that happens
meanwhile is that the signal's number is written to the wakeup descriptor, so that is where a wait for a peer looks.
"""

import contextlib
import os
import signal
import sys
import threading

from zerorng._compat.autograd import in_backward

_pipe: list[int] = []  # Its two ends, once they are made.
_seen = bytearray()


def listen() -> None:
    """Take the wakeup descriptor, unless an event loop has it or this is not the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return
    if not _pipe:
        _pipe.extend(os.pipe())
        for end in _pipe:
            os.set_blocking(end, False)
        os.register_at_fork(after_in_child=_stop_in_child)
    if (earlier := signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)) not in (-1, _pipe[1]):
        signal.set_wakeup_fd(earlier)


def forget() -> None:
    """At the start of a backward pass: the main thread has dealt with the signals so far."""
    _read()
    _seen.clear()


def raise_if_pressed() -> None:
    """Raise KeyboardInterrupt in a backward pass, if the main thread would. A program's own handler gets one press."""
    if not _pipe or threading.current_thread() is threading.main_thread():
        return
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    if in_backward() and main is not None and main.f_code.co_name == "_engine_run_backward":
        _read()
        if _seen.count(signal.SIGINT) > (signal.getsignal(signal.SIGINT) is not signal.default_int_handler):
            raise KeyboardInterrupt


def _read() -> None:
    with contextlib.suppress(BlockingIOError):
        _seen.extend(os.read(_pipe[0], 2**16) if _pipe else b"")


def _stop_in_child() -> None:
    if (earlier := signal.set_wakeup_fd(-1)) not in _pipe:
        signal.set_wakeup_fd(earlier)
