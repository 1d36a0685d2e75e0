"""The parameters' memory as the kernels see it, and the FP32 masters of 16-bit ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from zerorng import _ops
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._sharding.members import Member, as_real


class Weights:
    """`params` holds whole parameters, `masters` this rank's slices.

    A master counts only where it rounds to the parameter. Anywhere else someone has written to the parameter,
    which wins. The check is made at the step, so weights may be swapped out and back, or loaded in any order.
    """

    def __init__(self, members: list[Member], device: torch.device) -> None:
        self._members = members
        self.params = _ops.TensorTable(0, device)
        self.masters = _ops.TensorTable(0, device)
        self._addresses: list[int] = []
        self.grow()

    def grow(self) -> None:
        self.params.grow(len(self._members))
        self.masters.grow(len(self._members))
        self._addresses += [-1] * (len(self._members) - len(self._addresses))
        self._params = [member.param for member in self._members]
        self._has_dtensors = any(map(is_dtensor, self._params))

    def moved(self) -> list[int]:
        """The parameters that `params` does not point at, as after `p.data = ...`."""
        tensors = list(map(local_tensor, self._params)) if self._has_dtensors else self._params
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if addresses == self._addresses and all(map(torch.Tensor.is_contiguous, tensors)):
            return []
        places = zip(tensors, addresses, self._addresses, strict=True)
        return [index for index, (tensor, now, was) in enumerate(places) if now != was or not tensor.is_contiguous()]

    @contextlib.contextmanager
    def writable(self, indices: list[int]) -> Iterator[None]:
        """Point `params` at where these parameters are now. One that isn't contiguous is worked on in a copy."""
        staged = []
        for index in sorted(set(indices).intersection(self.moved())):
            local = local_tensor(self._members[index].param)
            if not local.is_contiguous():
                staged.append((index, local.detach(), local.detach().contiguous()))
                self._point(index, staged[-1][2])
            else:
                self._point(index, local.detach())
        yield
        for index, local, copy in staged:
            local.copy_(copy)
            self.params.drop(index)
            self._addresses[index] = -1
        # As after torch's own step, a graph that saved the old weights must refuse to run backward.
        torch.autograd.graph.increment_version([self._params[index] for index in indices])

    def own_slice(self, index: int) -> torch.Tensor:
        """This rank's elements of a parameter that is `writable`, flat and real."""
        member, whole = self._members[index], self.params.tensors[index]
        if whole is None:
            raise LookupError(f"{member.name} is not open for writing.")
        return whole.view(-1)[member.start : member.stop]

    def master(self, index: int) -> torch.Tensor:
        """The master of a 16-bit parameter that is `writable`, made on first use."""
        master = self.masters.tensors[index]
        if master is None:
            master = self.own_slice(index).float()
            self.set_master(index, master)
        return master

    def make_masters(self, indices: list[int]) -> None:
        """As `master` for each, but in one allocation."""
        lacking = [index for index in indices if self.masters.tensors[index] is None]
        slices = [self.own_slice(index) for index in lacking]
        made = _ops.persistent_zeros([len(own) for own in slices], torch.float32, self.params.device)
        for index, own, master in zip(lacking, slices, made, strict=True):
            self.set_master(index, master.copy_(own))

    def reconciled_master(self, index: int) -> torch.Tensor:
        """The master, after taking in what was written to the parameter. The fused kernels do this themselves."""
        master, own = self.master(index), self.own_slice(index)
        unchanged = master.to(own.dtype).view(torch.int16) == own.view(torch.int16)
        return torch.where(unchanged, master, own.float(), out=master)

    def set_master(self, index: int, master: torch.Tensor | None) -> None:
        if master is None:
            self.masters.drop(index)
        else:
            self.masters.put(index, master, self._members[index].start)

    def _point(self, index: int, tensor: torch.Tensor) -> None:
        self.params.put(index, as_real(tensor))
        self._addresses[index] = tensor.data_ptr()
