"""Handing parameters and their gradients to an optimizer, from an older one or from plain torch."""

import torch

from zerorng._compat.tensors import grad_dtype_of, local_tensor
from zerorng._engine.engine import Engine
from zerorng._engine.registry import live_engines
from zerorng._grads.params import PARTIAL, ParamTable
from zerorng._grads.queries import gather_values
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._plan.masks import to_mask
from zerorng._protocol.edits import ZERO, Edit
from zerorng._protocol.requests import Barrier

BUILD = "building the optimizer"
TAKEN_OVER = "A newer optimizer has taken over these parameters. Step that one."


def take_over(tensors: list[torch.Tensor], newcomer: ShardedGrads, its_engine: Engine) -> None:
    """Have older optimizers cede those of `tensors` that they hold, whose gradients go back into `.grad`.

    One that is left with none is detached, since most are never used again. So is one on other ranks than the newcomer.
    """
    wanted = set(map(id, tensors))
    for grads in its_engine.grads:
        grads.loose.resolve_doubts()
    for engine, grads in [(each, grads) for each in live_engines() for grads in each.grads]:
        can_share = grads.comms.data.ranks == newcomer.comms.data.ranks
        held = [param for param in grads.params if not can_share or param.index not in grads.ceded]
        if grads is newcomer or not any(id(param.tensor) in wanted for param in held):
            continue
        taken = [param.index for param in held if not can_share or id(param.tensor) in wanted]
        if engine is not its_engine:
            engine.barrier(Barrier(BUILD))
        is_usable = grads.is_attached and not grads.shards.problem()
        kept = [index for index in taken if is_usable and grads.shards.present[index]]
        gradients = {index: gather_values(grads.shards, grads.comms, grads.params[index]) for index in kept}
        if can_share:
            grads.cede(taken)
        if len(taken) == len(held):
            engine.detach(grads, TAKEN_OVER)
        for index, gradient in gradients.items():
            param, tensor_channel = grads.params[index], grads.comms.tensor
            if param.placement == PARTIAL and tensor_channel is not None and tensor_channel.group_rank:
                gradient.zero_()  # It is the tensor group's sum already, and will be summed again.
            param.tensor.grad = param.as_param(gradient.to(grad_dtype_of(param.tensor)))


def average_first_gradients(new: ParamTable, grads: ShardedGrads, engine: Engine, call: str) -> None:
    """Average the gradients that parameters came with. Zeros count as cleared, so a loop may follow. Collective."""
    data = grads.comms.data
    own = {each.index: _is_zero(gradient) for each in new if (gradient := each.tensor.grad) is not None}
    engine.barrier(Barrier(call), data)
    zeros = data.reduce(list(own.items()), _zero_on_all, call)
    if (tensor_channel := grads.comms.tensor) is not None:  # A rank's zeros may be its part of the tensor group's sum.
        zeros = tensor_channel.reduce(zeros, lambda rows: sorted(set(rows[0]).intersection(*rows)), call)
    if zeros:
        grads.apply([Edit(ZERO, "", to_mask(zeros, len(grads.params)))])


def _is_zero(gradient: torch.Tensor) -> bool:
    return not local_tensor(gradient).to_dense().any()


def _zero_on_all(by_rank: list[list[list[int]]]) -> list[int]:
    pairs = [pair for own in by_rank for pair in own]
    return sorted({index for index, _ in pairs} - {index for index, is_zero in pairs if not is_zero})
