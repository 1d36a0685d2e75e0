"""Finding out at exit whether the program has failed. Python tells its exit handlers of no `SystemExit`."""

import builtins
import dis
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_last_call: list[tuple[object, FrameType]] = []  # The status last given to `exit`, and the program's outermost frame.


@functools.cache  # once a process
def watch_exit_calls() -> None:
    """Wrap `sys.exit`, and the `exit` and `quit` of `site`, so that they note their status."""
    sys.exit = _noting(sys.exit, 0)
    if (quitter := type(getattr(builtins, "exit", None))).__module__ == "_sitebuiltins":
        quitter.__call__ = _noting(quitter.__call__, 1)  # type: ignore[method-assign]


def exit_error() -> BaseException | None:
    """For an exit handler: the exception that is ending the program, unless it means success."""
    error = getattr(sys, "last_value", None) or sys.exc_info()[1]
    if error is None:
        error = SystemExit(_status_of_a_child() or _status_given())
    return None if isinstance(error, SystemExit) and not error.code else error


def _noting(leave: Callable[..., Any], place: int) -> Any:
    @functools.wraps(leave)
    def noting(*arguments: Any, **named: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            _last_call[:] = [(arguments[place] if arguments[place:] else named.get("code"), _stack()[-1])]
        return leave(*arguments, **named)

    return noting


def _status_given() -> object:
    """The last call's status, unless the program caught that exception and ran to its end."""
    for status, outermost in _last_call:
        has_returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
        if not has_returned and outermost not in _stack():
            return status
    return None


def _status_of_a_child() -> object:
    """From Python 3.12.4, a child of multiprocessing runs its handlers after it has caught the exception."""
    frames = (frame for frame in _stack() if frame.f_globals.get("__name__") == "multiprocessing.process")
    return next((frame.f_locals.get("exitcode") for frame in frames), None)


def _stack() -> list[FrameType]:
    frames, frame = [], inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        frames.append(frame)
    return frames
