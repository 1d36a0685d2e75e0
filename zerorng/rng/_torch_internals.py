"""What the tracker needs of torch that torch does not promise. tests/rng/test_torch_internals.py pins each item."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

_Function = TypeVar("_Function", bound=Callable)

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


def position(state: torch.Tensor) -> memoryview:
    """The bytes of `state` that decide the next draws."""
    return state.numpy().data[_SEED_FIELD.size :]


def in_backward() -> bool:
    """Whether this thread is running a backward pass, where activation checkpointing recomputes."""
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. Numbers only grow."""
    return torch._C._autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def eager(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler when zerorng is imported."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]
