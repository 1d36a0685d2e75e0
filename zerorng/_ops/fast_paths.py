"""The off switches of the paths that exist for an accelerator's sake. `doctor` compares each with the plain way."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

VARIABLE = "ZERORNG_FAST_PATHS_OFF"
NAMES = ("device_norm", "launch_cache", "relay", "run_ahead", "transient")
DEVICE_NORM, LAUNCH_CACHE, RELAY, RUN_AHEAD, TRANSIENT = NAMES
_forced: frozenset[str] | None = None


def enabled() -> frozenset[str]:
    """The fast paths that an optimizer built now is to take."""
    if _forced is not None:
        return _forced
    value = os.environ.get(VARIABLE, "")
    off = set(value.replace(",", " ").split())
    if not off <= {"all", *NAMES}:
        raise ValueError(f"{VARIABLE}={value} is unknown. Give `all`, or some of {','.join(NAMES)}.")
    return frozenset() if "all" in off else frozenset(NAMES) - off


@contextlib.contextmanager
def only(*names: str) -> Iterator[None]:
    """Act as if all other fast paths were off, for the optimizers that are built inside."""
    global _forced
    outer, _forced = _forced, frozenset(names)
    try:
        yield
    finally:
        _forced = outer
