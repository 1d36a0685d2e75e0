"""One function a kernel, with native code, Triton or plain torch behind it."""

from zerorng._ops.backend import describe, native_available
from zerorng._ops.counters import await_counters, counters_available, publish

__all__ = ["await_counters", "counters_available", "describe", "native_available", "publish"]
