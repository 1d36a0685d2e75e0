"""Interrupting a call at a chosen point inside zerorng, by tracing it."""

import dis
import linecache
import signal
import sys
from pathlib import Path

import zerorng

_PACKAGE = str(Path(zerorng.__file__).parent)
# The line of a `with` is reported again on the way out, with these. Nothing can be raised there.
_LEAVING_WITH = {"LOAD_CONST", "SWAP", "PUSH_EXC_INFO", "POP_BLOCK", "WITH_EXCEPT_START"}


class Injected(MemoryError):
    pass


class Injector:
    """It lists the points that a call passes, and interrupts it at the one with number `target`.

    With `how="error"` a point is a line, at whose start an error is raised. With "signal" it is wherever Python may
    run a signal's handler: on entering a function, after a call and at the end of a loop. There SIGINT is sent.
    """

    def __init__(self, how, target=None):
        self._how, self._target, self.points = how, target, []

    def run(self, call):
        """The exception that the call ends with, if any. It keeps its traceback, as a notebook would."""
        tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.settrace(self._on_call)
        try:
            call()
        except (Injected, KeyboardInterrupt) as error:
            return error
        finally:
            sys.settrace(tracer)
            assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
        return None

    def _on_call(self, frame, *_):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if self._how == "error":
            return self._on_line
        frame.f_trace_opcodes, previous = True, "CALL"

        def on_opcode(frame, event, _):
            nonlocal previous
            if event == "opcode":
                may_handle, previous = previous.startswith(("CALL", "JUMP_BACKWARD")), _opname(frame)
                if may_handle and self._is_target(frame):
                    signal.raise_signal(signal.SIGINT)
            return on_opcode

        return on_opcode

    def _on_line(self, frame, event, _):
        if event == "line" and _opname(frame) != "NOP":
            is_with = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")
            if not (is_with and _opname(frame) in _LEAVING_WITH) and self._is_target(frame):
                raise Injected
        return self._on_line

    def _is_target(self, frame):
        self.points.append(f"{frame.f_code.co_filename[len(_PACKAGE) + 1 :]}:{frame.f_lineno}")
        return len(self.points) - 1 == self._target


def _opname(frame):
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]
