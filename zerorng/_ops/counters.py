"""Counters in shared memory, by which the ranks of one host wait for each other.

A counter is a uint32 at the start of its own zero-filled 64-byte line; the rest of the line is private to this module.
Values wrap around, so a waiter's target must be within 2**31 of the counter.
"""

from __future__ import annotations

from typing import Any

from zerorng._ops import backend


def counters_available() -> bool:
    """Whether this is Linux with the extension built, and `ZERORNG_KERNELS=torch` has not ruled it out."""
    return backend.native_available() and hasattr(backend.extension(), "publish")


def _extension() -> Any:
    module = backend.extension()
    if not hasattr(module, "publish"):
        raise RuntimeError("Shared-memory counters need Linux and zerorng's C++ extension.")
    return module


def publish(address: int, value: int) -> None:
    """Set the counter to `value` modulo 2**32. Whoever sees that value also sees this thread's earlier writes."""
    _extension().publish(address, value)


def await_counters(address: int, stride_bytes: int, count: int, target: int, spin_s: float, timeout_s: float) -> int:
    """Wait until `count` counters have all reached `target`: spin for `spin_s`, then sleep.

    Returns -1, or the index of a lagging counter after `timeout_s` (0 polls). A signal ends the wait early, with its
    handler's exception or with a lagging index, so the caller keeps its own deadline.
    """
    return _extension().await_counters(address, stride_bytes, count, target, spin_s, timeout_s)
