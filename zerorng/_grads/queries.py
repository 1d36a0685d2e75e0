"""Answers about the gradient that need every rank's shards: norms by parameter, and one parameter's values."""

from functools import partial

import torch

from zerorng import _ops
from zerorng._compat.tensors import is_dtensor
from zerorng._grads.comms import Comms
from zerorng._grads.params import SPLIT, ShardedParam
from zerorng._grads.shards import GradShards, merge_powers
from zerorng._plan.chunks import plan_chunks
from zerorng.comm._groups import await_device

_WHAT = "the gradient's norms"


class Norms:
    """Every parameter's norm of one order, as the shards are now. Making it is collective, unless given `powers`."""

    def __init__(self, shards: GradShards, comms: Comms, order: float, powers: list[_ops.Total] | None = None) -> None:
        self._shards, self._comms, self._order = shards, comms, order
        self._merge = partial(merge_powers, order=order)
        self.present = shards.present.copy()
        if powers is None:
            await_device(comms.device, comms.data, _WHAT)
            powers = list(comms.data.reduce(shards.powers(order), self._merge, _WHAT))
        self._powers = powers
        self._whole_powers: dict[int, _ops.Total] = {}  # of split parameters, over the tensor group

    def of(self, param: ShardedParam) -> float:
        """The norm of one mean gradient. For a split DTensor, the tensor group must ask together."""
        power, tensor_channel = self._powers[param.index], self._comms.tensor
        if tensor_channel is not None and param.placement == SPLIT and is_dtensor(param.tensor):
            if not self._whole_powers:
                split = [each.index for each in self._shards.params if each.placement == SPLIT]
                merged = tensor_channel.reduce([self._powers[index] for index in split], self._merge, _WHAT)
                self._whole_powers = dict(zip(split, merged, strict=True))
            power = self._whole_powers[param.index]
        return self._shards.norm(param.index, power, self._order)

    def first_nonfinite(self) -> str | None:
        """Of 2-norms: the first parameter with inf or NaN in its gradient, anywhere in the model. Collective."""
        names = (param.name for param in self._shards.params if isinstance(self._powers[param.index], float))
        return self._comms.first_in_model(next(names, None), "the check for inf and NaN")


def gather_values(shards: GradShards, comms: Comms, param: ShardedParam) -> torch.Tensor:
    """A copy of a parameter's whole mean gradient, on every replica. It must have one. Collective."""
    flat = torch.empty(param.partition.numel, dtype=param.sum_dtype, device=comms.device)
    flat[param.start : param.stop] = shards.table[param.index]
    target = _ops.TensorTable(len(shards.params), comms.device)
    target.put(param.index, flat)
    chunks = plan_chunks([(param.index, param.partition, param.sum_dtype)], comms.transport.chunk_bytes)
    with comms.data.abort_on_error("a read of the gradient"):
        comms.transport.all_gather(chunks, target, None).wait()
    return as_mean(flat, shards, param.index)


def as_mean(flat: torch.Tensor, shards: GradShards, index: int) -> torch.Tensor:
    """All ranks' shards of one sum, divided in place, in the parameter's shape."""
    return shards.params[index].typed(flat.div_(shards.divisor(index))).view(shards.params[index].shape)
