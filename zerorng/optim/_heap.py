"""Handing the heap's unused pages back to the system, when they pile up.

We free each gradient as soon as it is sent. glibc can't fit an aligned block into the hole that an equal one has left,
so now and then it grows the heap by a whole gradient, and the hole stays resident for the rest of the run.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable
from pathlib import Path

_SETTLING_STEPS = 3  # After a trim, the pages that steps do use come back in about this many.
_LEAST_GROWTH_BYTES = 8 * 2**20
_LEAST_GROWTH_SHARE = 1 / 128


class HeapWatch:
    """A watch that trims after the first step, and whenever memory has outgrown the level that it last settled at.

    The next step pays to map its pages again, so trimming at every step would cost more than the update does.
    """

    def __init__(self, trim: Callable[[], object], resident_bytes: Callable[[], int]) -> None:
        self._trim, self._resident_bytes = trim, resident_bytes
        self._steps_to_settle, self._limit_bytes = 0, 0.0

    def step_finished(self) -> None:
        try:
            resident = self._resident_bytes()
        except OSError:  # Such as no descriptor left, which must not end the step.
            return
        if self._steps_to_settle:
            self._steps_to_settle -= 1
            self._limit_bytes = resident + max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * resident)
        elif resident > self._limit_bytes:
            self._trim()
            self._steps_to_settle = _SETTLING_STEPS


@functools.cache
def watch() -> HeapWatch | None:
    """This process's watch; None without glibc or /proc."""
    try:
        trim = ctypes.CDLL(None).malloc_trim
        _private_resident_bytes()
    except (AttributeError, OSError):
        return None
    return HeapWatch(functools.partial(trim, ctypes.c_size_t(0)), _private_resident_bytes)


def _private_resident_bytes() -> int:
    _, resident, shared, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident) - int(shared)) * mmap.PAGESIZE
