"""Keys: SHA-256 of a JSON list. Saved runs depend on every byte of this, and known-answer tests pin it."""

from __future__ import annotations

import hashlib
import json
import operator
from typing import Any

SEED_LIMIT = 2**64

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def derive(*parts: Any) -> str:
    """A 256-bit key, in hex. JSON keeps `(1, 0)`, `(10,)` and `("1", 0)` apart, as sums and joins would not."""
    return hashlib.sha256(_encode(parts).encode()).hexdigest()


def as_seed(key: str) -> int:
    """63 bits of a key, so that it fits an int64 tensor and any logger."""
    return int(key[:16], 16) >> 1


def whole_number(value: Any) -> int | None:
    """`value` as an int if it is an integer of Python, NumPy or torch, and not a bool."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def check_seed(seed: Any) -> int:
    """`seed` as a plain int, or an error."""
    number = whole_number(seed)
    if number is None:
        raise TypeError(f"seed={seed!r} is a {type(seed).__name__}. Pass an integer with 0 <= seed < 2**64.")
    if not 0 <= number < SEED_LIMIT:
        raise ValueError(f"seed={number} is out of range. Pass an integer with 0 <= seed < 2**64.")
    return number


def check_count(name: str, value: Any, minimum: int = 0) -> int:
    """The argument `name` as a plain int of at least `minimum`, or an error."""
    number = whole_number(value)
    if number is None:
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}. Pass an integer of at least {minimum}.")
    if number < minimum:
        raise ValueError(f"{name}={number} is too small. Pass an integer of at least {minimum}.")
    return number


def encode_labels(labels: tuple[Any, ...]) -> str:
    """One string for the labels, the same in every process."""
    return _encode([_plain(label) for label in labels])


def _plain(label: Any) -> Any:
    if label is None or isinstance(label, str | bool | float):
        return label
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if isinstance(label, tuple | list):
        return [_plain(part) for part in label]
    if (number := whole_number(label)) is not None:
        return number
    raise TypeError(
        f"The label {label!r} is a {type(label).__name__}, which may not look the same in another process. "
        "Use strings, integers, floats, bytes, None, or tuples of them."
    )
