"""Giving every replica the same random numbers for a step that each takes in full."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from zerorng.comm._control.channel import Channel
from zerorng.rng import _generators
from zerorng.rng import _hooks as rng_hooks
from zerorng.rng._generators import HostState, TorchState

_WHAT = "the random state for the optimizer's step"


@contextlib.contextmanager
def drawing_as_first(channel: Channel) -> Iterator[None]:
    """A stretch in which the global generators are the first replica's, so it draws what one process would. Collective.

    Afterwards a generator that was in step with the first replica's still is, and any other is as it was.
    """
    with _as_first(channel), _keying_the_host():
        yield


@contextlib.contextmanager
def _keying_the_host() -> Iterator[None]:
    """In a seeded run only torch's generators resume exactly at any size, so Python's and NumPy's follow from those."""
    if not rng_hooks.is_seeded():
        yield
        return
    before = _generators.get_host_state()
    _generators.key_python_and_numpy(_generators.torch_digest())
    try:
        yield
    finally:
        _generators.set_host_state(before)


@contextlib.contextmanager
def _as_first(channel: Channel) -> Iterator[None]:
    if channel.size == 1:
        yield
        return
    own = _states()
    first: Any = channel.first(own if channel.group_rank == 0 else None, _WHAT)
    if channel.group_rank == 0 or first == own:
        yield
        return
    _set(first)
    try:
        yield
    finally:
        _set([now if old == its else old for now, old, its in zip(_states(), own, first, strict=True)])


def _states() -> list[Any]:
    on_torch = [
        each.numpy().tobytes().hex() if torch.is_tensor(each) else each for each in _generators.get_torch_state()
    ]
    return [*on_torch, *map(json.dumps, _generators.get_host_state())]


def _set(states: list[Any]) -> None:
    cpu, device = (_tensor(each) if isinstance(each, str) else each for each in states[:2])
    (version, words, gauss), numpy = map(json.loads, states[2:])
    _generators.set_torch_state(TorchState(cpu, device))
    _generators.set_host_state(HostState((version, tuple(words), gauss), numpy))


def _tensor(text: str) -> Any:
    return torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8)
