"""This process's engines, one for each set of replicas."""

from typing import Any

from zerorng._engine.engine import Engine
from zerorng._layout import world
from zerorng._protocol.requests import Barrier
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, Endpoint
from zerorng.comm._control.registry import is_current, world_channel
from zerorng.rng import _hooks as rng_hooks

_engines: dict[Endpoint, Engine] = {}


def engine_for(channel: Channel) -> Engine:
    """The engine of a channel's ranks, which must all ask for it at the same point in the program."""
    endpoint = channel.endpoint
    if endpoint not in _engines:
        _engines[endpoint] = Engine(Channel(endpoint))
        endpoint.subscribe(CLOSE, lambda: _engines.pop(endpoint))
        rng_hooks.call_before_collectives(catch_up)
    return _engines[endpoint]


def live_engines() -> list[Engine]:
    """The engines that have an optimizer, oldest first."""
    return [engine for endpoint, engine in _engines.items() if engine.grads and is_current(endpoint)]


def catch_up(call: str, ranks: tuple[int, ...] | None = None) -> None:
    """Before a collective that has no part in training, serve the ranks that are still busy with a gradient.

    The collective is among `ranks`, by default all. Without this, a rank that is behind would never reach it.
    """
    for endpoint, engine in list(_engines.items()):
        if ranks in (None, endpoint.ranks, tuple(range(world()[1]))) and is_current(endpoint):
            engine.barrier(Barrier(call))


def gather_from_world(value: Any, call: str, timeout_s: float | None = None) -> list[Any]:
    """Every rank's JSON value, by rank, at any point in training."""
    channel = world_channel(timeout_s)
    catch_up(call)
    return list(channel.reduce(value, list, call))
