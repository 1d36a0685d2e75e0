"""Saves that are made from a signal handler or after Ctrl-C, where each rank may be at any line of its step."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from zerorng._checkpoint.errors import CheckpointError
from zerorng._compat.callers import interrupted_modules

_CURE = (
    "A signal stops each rank wherever it is, and a checkpoint needs all of them between the same two steps. "
    "Make `stop = zerorng.StopOnSignal()` before the loop, and save after the step at which `stop.requested` is true."
)
# Their calls hold locks, or leave the state half changed until they return.
_BUSY = ("torch.optim", *(f"zerorng.{name}" for name in ("_checkpoint", "_engine", "_grads", "comm", "optim", "rng")))


@contextlib.contextmanager
def minding_interruptions(call: str) -> Iterator[None]:
    """Refuse a save that has cut into a step or another save, and give the cure if an interruption makes one fail."""
    modules = interrupted_modules()
    if any(module.startswith(_BUSY) for module in modules or ()):
        raise CheckpointError(f"{call} was called by a signal handler, in the middle of a step or a save. {_CURE}")
    is_interrupted = modules is not None or _follows_an_interrupt(sys.exc_info()[1])
    try:
        yield
    except RuntimeError as error:
        is_the_disks = isinstance(error.__cause__, OSError | CheckpointError)
        if is_interrupted and not is_the_disks and len(error.args) == 1:
            error.args = (f"{error} {call} came after an interruption. {_CURE}",)
        raise


def _follows_an_interrupt(error: BaseException | None) -> bool:
    """A handler's `sys.exit` counts too."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt | SystemExit) or _follows_an_interrupt(error.__context__)
    )
