"""The bytes of the CPU generator's state, which torch does not document."""

from __future__ import annotations

import hashlib
import struct

import numpy as np
import torch

# The CPU generator's state: the initial seed (which torch stores and never draws from), the position, 624
# Mersenne Twister words of 8 bytes each, and cached normal samples.
CPU_STATE_BYTES = 5056
_SEED_FIELD = struct.Struct("=Q")
_HEADER = struct.Struct("=QiiQ")
_WORDS = 624


def cpu_state(key: str, initial_seed: int) -> torch.Tensor:
    """A CPU generator state filled from all of `key`. `manual_seed` would use 32 bits, and collide."""
    state = bytearray(CPU_STATE_BYTES)
    _HEADER.pack_into(state, 0, initial_seed, 1, 1, 0)  # one word left, seeded: the first draw twists
    words = hashlib.shake_128(key.encode()).digest(4 * _WORDS)
    np.frombuffer(state, np.uint64, _WORDS, _HEADER.size)[:] = np.frombuffer(words, "<u4")
    return torch.frombuffer(state, dtype=torch.uint8)


def with_initial_seed(state: torch.Tensor, initial_seed: int) -> torch.Tensor:
    """A copy of `state` that draws the same numbers and reports another `initial_seed()`."""
    copy = bytearray(state.numpy().data)
    _SEED_FIELD.pack_into(copy, 0, initial_seed)
    return torch.frombuffer(copy, dtype=torch.uint8)


def set_initial_seed(initial_seed: int) -> None:
    """Make the default CPU generator report another `initial_seed()`. Its draws go on as they were."""
    state = torch.default_generator.get_state()
    _SEED_FIELD.pack_into(state.numpy().data, 0, initial_seed)
    torch.default_generator.set_state(state)


def position(state: torch.Tensor) -> memoryview:
    """The bytes of `state` that decide the next draws."""
    return state.numpy().data[_SEED_FIELD.size :]


def digest(state: torch.Tensor) -> str:
    """A hash of `position`."""
    return hashlib.sha256(position(state)).hexdigest()
