"""Handing parameters from an older optimizer to a newer one."""

import torch

from zerorng._engine.engine import Engine
from zerorng._engine.registry import live_engines
from zerorng._grads.params import PARTIAL
from zerorng._grads.queries import gather_values
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._plan.masks import where
from zerorng._protocol.requests import Barrier

BUILD = "building the optimizer"


def take_over(tensors: list[torch.Tensor], newcomer: ShardedGrads, its_engine: Engine) -> None:
    """Detach older optimizers that hold any of `tensors`. The gradients that they have go back into `.grad`."""
    wanted = set(map(id, tensors))
    for engine, grads in [(each, grads) for each in live_engines() for grads in each.grads]:
        if grads is newcomer or not any(id(param.tensor) in wanted for param in grads.params):
            continue
        if engine is not its_engine:
            engine.barrier(Barrier(BUILD))
        kept = where(grads.shards.present) if grads.is_attached and not grads.shards.problem() else []
        gradients = {index: gather_values(grads.shards, grads.comms, grads.params[index]) for index in kept}
        engine.detach(grads, "A newer optimizer has taken over these parameters. Step that one.")
        for index, gradient in gradients.items():
            param, tensor_channel = grads.params[index], grads.comms.tensor
            if param.placement == PARTIAL and tensor_channel is not None and tensor_channel.group_rank:
                gradient.zero_()  # It is the tensor group's sum already, and will be summed again.
            param.tensor.grad = param.as_param(gradient.to(param.dtype))
