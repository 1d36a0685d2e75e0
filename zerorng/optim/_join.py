"""Training on when data ends early on some ranks."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import torch

from zerorng._engine.engine import Engine
from zerorng._engine.registry import live_engines
from zerorng._grads.lifecycle import Status
from zerorng._messages import warn
from zerorng._protocol.requests import Barrier, Joined, Step
from zerorng.optim import _param_groups, _step
from zerorng.optim._plain_steps import PLAIN, averaging_for
from zerorng.optim._runtime import runtimes

_MISSED = (
    "A plain {} took steps after this rank had run out of data. Its weights have been copied from the rank that "
    "finished last, but not its state, such as momentum. Give that optimizer to zerorng.join(), or shard it."
)


@contextlib.contextmanager
def join(*stateful: Any) -> Iterator[None]:
    """A block that ranks may finish after different numbers of steps.

    A rank that is done adds no gradient, but goes on updating its shards until all are. The divisor stays the number
    of replicas, as in torch's `Join`. Then `stateful` objects, such as schedulers and a GradScaler, take the state that
    they have on the rank that finished last. So does a plain optimizer whose gradients zerorng averages.
    """
    objects = [item for item in stateful if not isinstance(item, torch.optim.Optimizer) or averaging_for(item)]
    for item in objects:
        if isinstance(item, torch.nn.Module) or not hasattr(item, "load_state_dict"):
            raise TypeError(f"join() takes schedulers and scalers, not a {type(item).__name__}. Leave it out.")
    for engine in _shared_engines():
        engine.barrier(Barrier("the start of zerorng.join()"))  # Sends what is pending, so that a clear reaches it.
    with contextlib.ExitStack() as stack:
        for engine in _shared_engines():
            stack.enter_context(engine.joinable())
        yield
    for engine in _shared_engines():
        _finish(engine, objects)


def _finish(engine: Engine, objects: list[Any]) -> None:
    """Step along with the ranks that still have data. Its scheduler has stopped, so this one takes their values."""
    attached = [(each.parts(), each) for each in runtimes if each.lifecycle.status is Status.ACTIVE]
    by_id = {parts.grads.optimizer_id: runtime for parts, runtime in attached if parts.engine is engine}
    is_last, missed = True, set()
    offer: list[Any] | None = None
    for request in engine.shadow():
        is_last = False
        if isinstance(request, Step) and PLAIN in request.facts:
            missed.add(request.facts[PLAIN])
            by_id[request.facts["optimizer"]].parts().replica.meet(has_joined=True)
        elif isinstance(request, Step):
            runtime, values = by_id[request.facts["optimizer"]], request.facts["hyperparameters"]
            _param_groups.adopt(runtime.param_groups, values)
            _step.take_agreed_step(runtime, values, has_joined=True)
    if is_last:
        buffer = io.BytesIO()
        torch.save([item.state_dict() for item in objects], buffer)
        offer = [buffer.getvalue().hex(), {key: runtime.hyperparameters() for key, runtime in by_id.items()}]
        offer.append(engine.channel.group_rank)
    if (last := engine.channel.first(offer, Joined.call)) and not is_last:
        states = torch.load(io.BytesIO(bytes.fromhex(last[0])), weights_only=True)
        for item, state in zip(objects, states, strict=True):
            item.load_state_dict(state)
        for key in by_id.keys() & last[1].keys():
            _param_groups.adopt(by_id[key].param_groups, last[1][key])
    if last:
        for grads in engine.grads:
            by_id[grads.optimizer_id].parts().replica.catch_up_with(last[2])
    for name in missed - {type(item).__name__ for item in objects}:
        warn(_MISSED.format(name), speaker=True)


def _shared_engines() -> list[Engine]:
    engines = [engine for engine in live_engines() if engine.channel.size > 1]
    if len(engines) > 1:
        raise RuntimeError(
            "join() needs all optimizers on one process group. Give every rank the same number of steps."
        )
    return engines
