"""Writing every rank's updated shards into the parameters."""

from functools import partial

import torch

from zerorng import _ops
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._grads.comms import Comms
from zerorng._grads.params import ParamTable, as_real
from zerorng._grads.shards import GradShards
from zerorng._ops import fast_paths
from zerorng._plan.chunks import Chunk
from zerorng._plan.stages import plan_stages
from zerorng.optim._overlap import Overlap
from zerorng.optim._relay import Relay, Spread


class ParamGather:
    """The all-gather of one optimizer's parameters, and `table`, their memory as the kernels see it.

    A step calls `open` and `gradients`, updates through `table`, and calls `run`.
    """

    def __init__(self, comms: Comms, *, everywhere: bool = False, overlaps: bool = False) -> None:
        self._comms = comms
        self.table = _ops.TensorTable(0, comms.device)
        self._tensors: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._params: ParamTable = ()
        self._relay: Relay | Spread | None = Relay(comms) if fast_paths.RELAY in comms.fast_paths else None
        if everywhere and comms.data.size > 1:
            self._relay = Spread(comms)
        self._overlap = Overlap(comms, self.table) if overlaps and comms.data.size > 1 else None
        self._stages = _ops.LaunchCache()
        self._has_dtensors = False
        self._open: list[int] = []
        self._staged: list[int] = []  # Parameters that are not contiguous, for which `table` holds a copy.

    def extend(self, new: ParamTable) -> None:
        self.finish()
        self._params += new
        self._tensors += [param.tensor for param in new]
        self._addresses += [-1] * len(new)
        self._has_dtensors = any(map(is_dtensor, self._tensors))
        self.table.grow(len(self._tensors))
        if self._overlap is not None:
            self._overlap.extend(new)

    def replace_params(self, params: ParamTable) -> None:
        """Take the same parameters in new shapes."""
        self._params = params
        self.free()

    def free(self) -> None:
        """Let go of the parameters' memory, which `table` would keep after they have moved."""
        self.finish()
        self.table.drop_all(list(range(len(self._tensors))))
        self._addresses = [-1] * len(self._tensors)

    def moved(self) -> list[int]:
        """The parameters that `table` does not point at, as after `p.data = ...`."""
        self.finish()
        tensors = list(map(local_tensor, self._tensors)) if self._has_dtensors else self._tensors
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses == self._addresses and all(map(torch.Tensor.is_contiguous, tensors)):
            return []
        places = zip(tensors, addresses, self._addresses, strict=True)
        return [index for index, (tensor, now, was) in enumerate(places) if now != was or not tensor.is_contiguous()]

    def open(self, indices: list[int]) -> None:
        """Point `table` at where these parameters are now."""
        self._open, self._staged = indices, []
        for index in sorted(set(indices).intersection(self.moved())):
            local = local_tensor(self._tensors[index]).detach()
            self.table.put(index, as_real(local.contiguous()))
            self._addresses[index] = local.data_ptr() if local.is_contiguous() else -1
            if not local.is_contiguous():
                self._staged.append(index)

    def gradients(self, shards: GradShards) -> _ops.TensorTable:
        """The sums of the elements that this rank updates. Collective if they are not its `shards`."""
        return shards.table if self._relay is None else self._relay.collect(self._params, shards)

    def run(self, chunks: list[Chunk], update: _ops.Update | None) -> None:
        """Apply `update` to this rank's part of the open parameters' chunks, and gather them, or start to."""
        if self._relay is not None:
            self._relay.distribute(self._params, self.table, update)
            update = None
        # As after torch's own step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([self._tensors[index] for index in self._open])
        if self._overlap is not None and chunks:
            self._overlap.start(self._params, chunks, update, self._staged)
        else:
            self._gather(chunks, update)
            while self._staged:
                index = self._staged[-1]
                as_real(local_tensor(self._tensors[index]).detach()).copy_(self.table[index])
                self.table.drop(self._staged.pop())
        self._comms.traffic.gathered(chunks)

    def _gather(self, chunks: list[Chunk], update: _ops.Update | None) -> None:
        comms = self._comms
        if not (comms.offloads and comms.data.size > 1 and chunks):
            comms.transport.all_gather(chunks, self.table, update).wait()
            return
        stages, _ = self._stages.get(tuple(chunks), partial(plan_stages, chunks, comms.data.group_rank))
        for number, stage in enumerate(stages):  # The device gathers each while the host updates the next.
            if update is not None:
                update.apply(stage.own)
            comms.transport.all_gather(stage.chunks, self.table, None, number).wait()

    def finish(self) -> None:
        """Wait for the parameters that an overlapped gather has yet to bring."""
        if self._overlap is not None:
            self._overlap.finish()

    def abandon(self) -> None:
        """For the garbage collector: see that nothing is left of an overlapped gather once it is done."""
        if self._overlap is not None:
            self._overlap.abandon()
