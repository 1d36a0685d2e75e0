"""Reading and checking `max_chunk_bytes` and `timeout`."""

import math
import numbers
import re
from datetime import timedelta

import torch

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def default_chunk_bytes(device: torch.device) -> int:
    """The limit when none is given. docs/performance.md has the sweep behind the CPU's."""
    return 2 * 2**20 if device.type == "cpu" else 64 * 2**20


def parse_chunk_bytes(value: object) -> int:
    """A positive number of bytes, from an int or a string such as "16MiB"."""
    count = 0
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
        if match and match[2] in _UNITS:
            count = int(float(match[1]) * _UNITS[match[2]])
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        count = int(value)
    if count <= 0:
        raise ValueError(
            f'max_chunk_bytes={value!r} is not a size. Give a positive int, or a string such as "16MiB" '
            "(units: B, kB, MB, GB, KiB, MiB, GiB)."
        )
    return count


def parse_timeout(value: object) -> float | None:
    """Seconds, from a number or a timedelta."""
    if value is None:
        return None
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"timeout={value!r} is not a duration. Give a positive number of seconds, or a timedelta.")
    return float(seconds)
