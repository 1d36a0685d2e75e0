"""This process's engines, one for each set of replicas."""

import threading
import weakref
from functools import partial
from typing import Any

from zerorng._engine.engine import Engine
from zerorng._layout import world
from zerorng._protocol.requests import Barrier
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, Endpoint
from zerorng.comm._control.registry import is_current, world_channel
from zerorng.rng import _hooks as rng_hooks

_engines: weakref.WeakValueDictionary[Endpoint, Engine] = weakref.WeakValueDictionary()
_lock = threading.RLock()


def engine_for(channel: Channel) -> Engine:
    """The engine of a channel's ranks, which must all ask for it at the same point in the program.

    With one replica there is nothing to keep in order, so each optimizer has its own channel and engine.
    """
    endpoint = channel.endpoint
    with _lock:
        if (engine := _engines.get(endpoint)) is None:
            engine = _engines[endpoint] = Engine(Channel(endpoint))
            if channel.size > 1:  # The subscription keeps it for as long as the endpoint is open.
                endpoint.subscribe(CLOSE, partial(_retire, endpoint, engine))
                rng_hooks.call_before_collectives(catch_up)
    return engine


def live_engines() -> list[Engine]:
    """The engines that have an optimizer, oldest first."""
    return [engine for engine in _current() if engine.grads]


def catch_up(call: str, ranks: tuple[int, ...] | None = None) -> None:
    """Before a collective that has no part in training, serve the ranks that are still busy with a gradient.

    The collective is among `ranks`, by default all. Without this, a rank that is behind would never reach it.
    """
    for engine in _current():
        if engine.channel.size > 1 and ranks in (None, engine.channel.ranks, tuple(range(world()[1]))):
            engine.barrier(Barrier(call))


def gather_from_world(value: Any, call: str, timeout_s: float | None = None) -> list[Any]:
    """Every rank's JSON value, by rank, at any point in training."""
    channel = world_channel(timeout_s)
    catch_up(call)
    return list(channel.reduce(value, list, call))


def _retire(endpoint: Endpoint, engine: Engine) -> None:
    """After a failure, take its optimizers' hooks off the parameters, which a new optimizer may then have."""
    del _engines[endpoint]
    for grads in engine.grads if endpoint.failed else ():
        engine.detach(grads, endpoint.failure)


def _current() -> list[Engine]:
    with _lock:
        return [engine for endpoint, engine in _engines.items() if is_current(endpoint)]
