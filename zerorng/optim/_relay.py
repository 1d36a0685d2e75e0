"""Taking gradients from the ranks' even slices to those that update whole tensors."""

from typing import cast

import numpy as np
import torch

from zerorng import _ops
from zerorng._grads.comms import Comms
from zerorng._grads.params import ParamTable
from zerorng._grads.shards import GradShards
from zerorng._plan.chunks import plan_chunks, sum_dtype
from zerorng._plan.masks import where
from zerorng._plan.relay import plan_rounds
from zerorng.comm._transports.messages import Message, all_to_all
from zerorng.comm._transports.process_group import ProcessGroupTransport


class Relay:
    """The hop between the ranks' even slices and the owners of whole tensors, in a step.

    A tensor that went straight to its owner, or came from it, would use that rank's link alone. So gradients are summed
    and parameters gathered in even slices, as for any optimizer, and only 1/W of each takes this second hop. A step
    calls `collect`, updates this rank's tensors, and calls `distribute`.
    """

    def __init__(self, comms: Comms) -> None:
        self._comms, self._transport = comms, cast(ProcessGroupTransport, comms.transport)
        self._wholes = _ops.TensorTable(0, comms.device)
        self._owned: list[int] = []
        self._plans = _ops.LaunchCache()
        self._outward: list[Message] = []

    def collect(self, params: ParamTable, shards: GradShards) -> _ops.TensorTable:
        """Copies of the whole sums of this rank's tensors, which last until `distribute`. Collective."""
        inward, self._outward = self._plans.get(shards.present.tobytes(), lambda: self._plan(params, shards))
        self._owned = [index for index in where(shards.present) if params[index].holds_state]
        self._wholes.grow(len(params))
        for param in map(params.__getitem__, self._owned):
            self._wholes.put(
                param.index, torch.empty(param.partition.numel, dtype=param.sum_dtype, device=param.device)
            )
        if inward:
            self._transport.exchange(inward, shards.table, self._wholes, "gradients for their owners").wait()
        self._comms.traffic.relayed(self._bytes_sent(inward), self._bytes_sent(self._outward))
        return self._wholes

    def distribute(self, params: ParamTable, weights: _ops.TensorTable, update: _ops.Update | None) -> None:
        """Apply `update` to this rank's tensors, and give every rank its slice of them. Collective."""
        _apply_whole(update, params, self._owned)
        self._wholes.drop_all(self._owned)
        if self._outward:
            self._transport.exchange(self._outward, weights, weights, "parameters from their owners").wait()

    def _plan(self, params: ParamTable, shards: GradShards) -> tuple[list[Message], list[Message]]:
        me, inward, outward = self._comms.data.group_rank, [], []
        rows = [
            (i, shards.params[i].partition, params[i].real_dtype, params[i].partition.first)
            for i in where(shards.present)
        ]
        for turn in plan_rounds(rows, self._transport.chunk_bytes):
            sliced, owned = turn.sliced(me), turn.owned(me)
            inward.append(all_to_all(sum_dtype(turn.dtype), *sliced, *owned))
            outward.append(all_to_all(turn.dtype, *owned, *sliced))
        return inward, outward

    def _bytes_sent(self, messages: list[Message]) -> int:
        me = self._comms.data.group_rank
        return sum((each.outbox_numel - each.splits[1][me]) * each.dtype.itemsize for each in messages if each.splits)


class Spread:
    """As `Relay`, when every rank updates every tensor: the sums are gathered, and each rank has its slice already.

    The parameters are still gathered afterwards, so replicas stay equal even if their updates differ in some bit.
    """

    def __init__(self, comms: Comms) -> None:
        self._comms, self._plans = comms, _ops.LaunchCache()
        self._wholes = _ops.TensorTable(0, comms.device)
        self._present: list[int] = []

    def collect(self, params: ParamTable, shards: GradShards) -> _ops.TensorTable:
        """Copies of all the whole sums, which last until `distribute`. Collective."""
        comms, self._present = self._comms, where(shards.present)
        sliced = [shards.params[index] for index in self._present]
        self._wholes.grow(len(params))
        for param in sliced:
            whole = torch.empty(param.partition.numel, dtype=param.sum_dtype, device=param.device)
            whole[param.start : param.stop] = shards.table[param.index]
            self._wholes.put(param.index, whole)
        rows = [(param.index, param.partition, param.sum_dtype) for param in sliced]
        chunks = self._plans.get(shards.present.tobytes(), lambda: plan_chunks(rows, comms.transport.chunk_bytes))
        comms.transport.all_gather(chunks, self._wholes, None).wait()
        own_bytes = sum((param.stop - param.start) * param.sum_dtype.itemsize for param in sliced)
        comms.traffic.relayed(own_bytes * (comms.data.size - 1), 0)
        return self._wholes

    def distribute(self, params: ParamTable, weights: _ops.TensorTable, update: _ops.Update | None) -> None:
        """Apply `update` to all the tensors."""
        _apply_whole(update, params, self._present)
        self._wholes.drop_all(self._present)


def _apply_whole(update: _ops.Update | None, params: ParamTable, indices: list[int]) -> None:
    if update is not None:
        rows = [(index, 0, params[index].partition.numel, 0, 0) for index in indices]
        update.apply(np.array(rows, dtype=np.int64).reshape(-1, 5))
