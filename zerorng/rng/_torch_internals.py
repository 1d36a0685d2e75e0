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

_PRECISION_PLACES = [(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn")]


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


def in_backward() -> bool:
    """Whether this thread is running a backward pass, where activation checkpointing recomputes."""
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """The number that this thread's next autograd node will get. Numbers only grow."""
    return torch._C._autograd._get_sequence_nr()


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def fp32_precisions() -> dict[tuple[str, str], str]:
    """Each backend's `fp32_precision` for each kind of operation."""
    return {place: torch._C._get_fp32_precision_getter(*place) for place in _PRECISION_PLACES}


def set_fp32_precisions(precisions: dict[tuple[str, str], str]) -> None:
    """Set those that differ, so that the others go on inheriting. Not all have a public setter that works."""
    for place, precision in precisions.items():
        if torch._C._get_fp32_precision_getter(*place) != precision:
            torch._C._set_fp32_precision_setter(*place, precision)


def eager(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler when zerorng is imported."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]
