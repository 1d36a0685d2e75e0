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


def has_known_layout() -> bool:
    """Whether a generator takes a state that was made here, and draws from it what torch always has."""
    generator = torch.Generator()
    try:
        generator.set_state(cpu_state("self-check", 5))
    except RuntimeError:
        return False
    drawn = torch.randint(2**16, (3,), generator=generator, device="cpu").tolist()
    return generator.initial_seed() == 5 and drawn == [40244, 56762, 47026]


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


def is_default(generator: torch.Generator | None) -> bool:
    """Whether a kernel's argument is the default generator, which reaches it as another Python object."""
    return generator is None or generator._cdata == torch.default_generator._cdata  # type: ignore[attr-defined]


def digest(state: torch.Tensor) -> str:
    """A hash of `position`."""
    return hashlib.sha256(position(state)).hexdigest()


_SEED_AT_IMPORT = torch.initial_seed()
_HAND_PICKED_BELOW = 2**45  # torch seeds itself with 64 random bits, or in some builds with 67280421310721


def is_programs_seed(initial_seed: int) -> bool:
    """Whether this initial seed was set by the program, and not by torch as it started."""
    return initial_seed != _SEED_AT_IMPORT or initial_seed < _HAND_PICKED_BELOW


def is_past_loader_seeds(before: torch.Tensor, after: torch.Tensor, most: int) -> bool:
    """Whether nothing was drawn between two states, or only what making up to `most` DataLoader iterators draws."""
    scratch, wanted = torch.Generator(), bytes(position(after))
    if bytes(position(before)) == wanted:
        return True
    scratch.set_state(before)
    for _ in range(most):
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=scratch)
        if bytes(position(scratch.get_state())) == wanted:
            return True
    return False
