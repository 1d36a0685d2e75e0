"""Parameters that are in several optimizers.

A parameter has one gradient, and the newest optimizer is its *keeper*: hooks, clears and edits all go there. An older
one has *ceded* it, and borrows a copy of its own shard for the length of each step.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zerorng._engine.engine import Engine
from zerorng._engine.registry import live_engines
from zerorng._grads.params import ParamTable, ShardedParam, as_real
from zerorng._grads.queries import gather_values
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._messages import warn_once
from zerorng._protocol.requests import Barrier, Read, Step

_TWO_MASTERS = (
    "Several optimizers step the same 16-bit weights. Each has its own FP32 masters, so one's small updates are "
    "rounded away wherever another changes the weight. Keep the shared layers in FP32, or in one optimizer."
)


class Keeper(NamedTuple):
    """Where a parameter's gradient is."""

    engine: Engine
    grads: ShardedGrads
    param: ShardedParam


def keeper_of(tensor: torch.Tensor, engine: Engine) -> Keeper | None:
    """The keeper of a parameter of one of `engine`'s optimizers. With one replica it has another engine."""
    return _find(tensor, [engine]) or _find(tensor, live_engines())


def _find(tensor: torch.Tensor, engines: list[Engine]) -> Keeper | None:
    for engine in engines:
        for grads in engine.grads:
            if (param := grads.find(tensor)) is not None:
                return Keeper(engine, grads, param)
    return None


def settled_keepers(params: list[ShardedParam], engine: Engine) -> list[Keeper | None]:
    """The parameters' keepers, with nothing left pending, once `engine` has agreed on a call."""
    keepers = [keeper_of(param.tensor, engine) for param in params]
    for other in {keeper.engine for keeper in keepers if keeper} - {engine}:
        other.barrier(Barrier(Step.call))
    return keepers


def share_as_before(new: ShardedGrads, old: ShardedGrads, engine: Engine) -> None:
    """Before `new` is registered in the place of `old`, leave each parameter with one keeper."""
    keepers = {param.index: keeper for param in new.params if (keeper := keeper_of(param.tensor, engine))}
    for index in keepers.keys() - old.ceded:
        keepers[index].grads.cede([keepers[index].param.index])
    if ceded := sorted(keepers.keys() & old.ceded):
        new.cede(ceded)


def read_norms(params: ParamTable, engine: Engine, order: float) -> dict[int, float]:
    """The norms of these parameters' gradients, by index, from one read for each keeper."""
    answers: dict[ShardedGrads, Any] = {}
    found = {}
    for param in params:
        if (keeper := keeper_of(param.tensor, engine)) is not None:
            if (grads := keeper.grads) not in answers:
                answers[grads] = keeper.engine.read(grads, Read(grads.optimizer_id, norm_order=order))
            if answers[grads].present[keeper.param.index]:
                found[param.index] = answers[grads].of(keeper.param)
    return found


def borrowed_gradients(grads: ShardedGrads, engine: Engine) -> contextlib.AbstractContextManager[None]:
    """A stretch of an agreed step in which `grads` has the gradients that it has ceded, too. Collective."""
    return _borrowing(grads, engine) if grads.ceded else contextlib.nullcontext()


@contextlib.contextmanager
def _borrowing(grads: ShardedGrads, engine: Engine) -> Iterator[None]:
    params = [grads.params[index] for index in sorted(grads.ceded)]
    try:
        keepers = settled_keepers(params, engine)
        grads.drop_borrowed()
        for param, keeper in zip(params, keepers, strict=True):
            if keeper is not None and keeper.grads.shards.present[keeper.param.index]:
                if math.isnan(keeper.grads.shards.divisor(keeper.param.index)):  # Its other gradients may be stale.
                    raise RuntimeError(keeper.grads.shards.problem())
                grads.shards.put(param.index, _own_mean(grads.shards.params[param.index], keeper))
        has_two_masters = any(param.needs_master and grads.shards.present[param.index] for param in params)
        yield
    finally:
        grads.drop_borrowed()
    if has_two_masters:
        warn_once(_TWO_MASTERS)


def _own_mean(param: ShardedParam, keeper: Keeper) -> torch.Tensor:
    """The mean gradient's elements in `param`'s shard. Where the keeper cuts elsewhere, it is gathered."""
    shards, index = keeper.grads.shards, keeper.param.index
    if shards.params[index].partition == param.partition:
        return shards.values(index) / shards.divisor(index)
    return param.own_elements(as_real(gather_values(shards, keeper.grads.comms, keeper.param)))
