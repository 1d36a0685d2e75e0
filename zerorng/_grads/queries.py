"""Answers about the gradient that need every rank's shards: norms by parameter, and one parameter's values."""

import itertools
import math
from functools import partial
from typing import Any

import numpy as np
import torch

from zerorng import _ops
from zerorng._compat.tensors import is_dtensor
from zerorng._grads.comms import Comms
from zerorng._grads.params import SPLIT, ShardedParam
from zerorng._grads.powers import extremes, merge_powers, norm_of, own_powers, power_sums
from zerorng._grads.shards import GradShards
from zerorng._grads.summaries import Summary
from zerorng._ops import fast_paths
from zerorng._ops.squares import INF_WORD
from zerorng._plan.chunks import plan_chunks
from zerorng.comm._control.channel import Channel
from zerorng.comm._device_values import Download, add_up
from zerorng.comm._groups import await_device

_WHAT, _FINITE, _READ = "the gradient's norms", "the check for inf and NaN", "a read of the gradient"


class Norms:
    """Every parameter's norm of one order, as the shards are now. Making it is collective, unless given `powers`."""

    def __init__(self, shards: GradShards, comms: Comms, order: float, powers: list[_ops.Total] | None = None) -> None:
        self._shards, self._comms, self._order = shards, comms, order
        self._merge = partial(merge_powers, order=order)
        self.present = shards.present.copy()
        if powers is None:
            await_device(comms.device, comms.data, _WHAT)
            powers = list(comms.data.reduce(own_powers(shards, order), self._merge, _WHAT))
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
        return norm_of(power, self._order, self._shards.divisor(param.index))

    def first_nonfinite(self) -> str | None:
        """Of 2-norms: the first parameter with inf or NaN in its gradient, anywhere in the model. Collective."""
        names = (param.name for param in self._shards.params if isinstance(self._powers[param.index], float))
        return self._comms.first_in_model(next(names, None), _FINITE)


class DeviceNorms:
    """As `Norms`, of an order above 0, but kept on the accelerator. Making it is collective, and no host waits."""

    def __init__(self, shards: GradShards, comms: Comms, order: float) -> None:
        self._params, self._comms, self._order = shards.params, comms, order
        self._divisors = np.array([shards.divisor(param.index) for param in shards.params])
        if order == math.inf:  # Doubles with no sign are in the order of their bits, and NaN is above all.
            self._words = extremes(shards, order).abs_().view(torch.int64)[:, None]
        else:
            self._words = shards.squares_by_parameter().words.clone() if order == 2 else power_sums(shards, order).words
        self._merge(self._words, comms.data)
        self._norms = self._finish(self._words, self._divisors)
        self._whole_norms: dict[int, torch.Tensor] = {}  # of split parameters, over the tensor group

    def of(self, param: ShardedParam) -> torch.Tensor:
        """The norm of one mean gradient, as a double. For a split DTensor, the tensor group must ask together."""
        if self._comms.tensor is None or param.placement != SPLIT or not is_dtensor(param.tensor):
            return self._norms[param.index]
        if not self._whole_norms:
            split = np.array([each.index for each in self._params if each.placement == SPLIT])
            words = self._words.index_select(0, _ops.upload(split, self._comms.device))
            self._merge(words, self._comms.tensor)
            self._whole_norms = dict(zip(split.tolist(), self._finish(words, self._divisors[split]), strict=True))
        return self._whole_norms[param.index]

    def first_nonfinite(self) -> str | None:
        """Of 2-norms: the first parameter with inf or NaN in its gradient, anywhere in the model. Collective."""
        flaws = Download(self._words[:, INF_WORD:].any(1), [self._comms.data], _WHAT).result().tolist()
        names = (param.name for param in itertools.compress(self._params, flaws))
        return self._comms.first_in_model(next(names, None), _FINITE)

    def _merge(self, words: torch.Tensor, channel: Channel) -> None:
        add_up(words.view(-1), channel, self._comms.chunk_bytes, _WHAT, largest=self._order == math.inf)

    def _finish(self, words: torch.Tensor, divisors: np.ndarray) -> torch.Tensor:
        if self._order == 2:
            return _ops.norms(words, divisors)
        if self._order == math.inf:
            sums = words[:, 0].view(torch.float64)
        else:
            sums = _ops.norms(words, np.ones_like(divisors)) ** (2 / self._order)
        return sums / _ops.upload(divisors, words.device)


def read_norms(shards: GradShards, comms: Comms, order: float, *, to_edit: bool) -> Norms | DeviceNorms:
    """Every parameter's norm. Those that a tool is about to turn into an edit stay on an accelerator. Collective."""
    on_device = to_edit and order > 0 and fast_paths.DEVICE_NORM in comms.fast_paths
    return (DeviceNorms if on_device else Norms)(shards, comms, order)


def gather_values(shards: GradShards, comms: Comms, param: ShardedParam) -> torch.Tensor:
    """A copy of a parameter's whole mean gradient, on every replica. It must have one. Collective."""
    param = shards.params[param.index]  # The gradient may be cut elsewhere than the state.
    return as_mean(_gather(comms, param, shards.values(param.index)), shards, param.index)


def gather_cleared(comms: Comms, param: ShardedParam, own: torch.Tensor | None) -> torch.Tensor | None:
    """The whole of a cleared gradient, if every replica has kept its `own` slice of the mean. Collective."""
    if not comms.data.reduce(own is not None, all, _READ) or own is None:
        return None
    return param.typed(_gather(comms, param, own)).view(param.shape)


def summarize(shards: GradShards, comms: Comms, index: int, summary: Summary) -> Any:
    """One number about a parameter's gradient. It must have one. Collective."""
    await_device(comms.device, comms.data, _READ)
    with comms.data.abort_on_error(_READ):
        share = summary.own_share(shards, index)
    return summary.value(comms.data.reduce(share, summary.merge, _READ), shards.divisor(index))


def _gather(comms: Comms, param: ShardedParam, own: torch.Tensor) -> torch.Tensor:
    flat = torch.empty(param.partition.numel, dtype=param.sum_dtype, device=comms.device)
    flat[param.start : param.stop] = own
    target = _ops.TensorTable(1, comms.device)
    target.put(0, flat)
    chunks = plan_chunks([(0, param.partition, param.sum_dtype)], comms.transport.chunk_bytes)
    with comms.data.abort_on_error(_READ):
        comms.transport.all_gather(chunks, target, None).wait()
    return flat


def as_mean(flat: torch.Tensor, shards: GradShards, index: int) -> torch.Tensor:
    """All ranks' shards of one sum, divided in place, in the parameter's shape."""
    return shards.params[index].typed(flat.div_(shards.divisor(index))).view(shards.params[index].shape)
