"""Training on when data ends early on some ranks."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch

from zerorng._sharding.exchange import Exchange, live_exchanges


@contextlib.contextmanager
def join(*stateful: Any) -> Iterator[None]:
    """A block that ranks may finish after different numbers of steps.

    A rank that is done adds no gradient, but goes on updating its slices until all are. The divisor stays the number
    of replicas, as in torch's `Join`. Then `stateful` objects, such as schedulers and a GradScaler, take the state that
    they have on the rank that finished last.
    """
    objects = [item for item in stateful if not isinstance(item, torch.optim.Optimizer)]
    for item in objects:
        if isinstance(item, torch.nn.Module) or not hasattr(item, "load_state_dict"):
            raise TypeError(f"join() takes schedulers and scalers, not a {type(item).__name__}. Leave it out.")
    for exchange in _shared_exchanges():
        exchange.meet("the start of zerorng.join()")  # Sends what was left unsent, so that a clear reaches it.
    yield
    for exchange in _shared_exchanges():
        stores = dict(exchange.stores)
        is_last = exchange.follow()
        offer = None
        if is_last:
            buffer = io.BytesIO()
            torch.save([item.state_dict() for item in objects], buffer)
            offer = [buffer.getvalue().hex(), {key: store.follower.hyperparameters() for key, store in stores.items()}]
        states, values = exchange.channel.reduce(
            offer, lambda offers: next(filter(None, offers)), "the end of zerorng.join()", exchange.timeout_s
        )
        if not is_last:
            for item, state in zip(
                objects, torch.load(io.BytesIO(bytes.fromhex(states)), weights_only=True), strict=True
            ):
                item.load_state_dict(state)
            for key in stores.keys() & values.keys():
                stores[key].follower.adopt(values[key])


def _shared_exchanges() -> list[Exchange]:
    exchanges = [exchange for exchange in live_exchanges() if exchange.channel.size > 1]
    if len(exchanges) > 1:
        raise RuntimeError(
            "join() needs all optimizers on one process group. Give every rank the same number of steps."
        )
    return exchanges
