"""Gradients of a model's parameters that no sharded optimizer holds. They stay ordinary tensors, as under DDP."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._grads.comms import Comms
from zerorng._grads.params import as_real, real_numel
from zerorng._plan.chunks import sum_dtype
from zerorng._protocol.requests import Progress
from zerorng.comm._bounded import Collectives

_WHAT = "the exchange of gradients that no optimizer shards"
_Rows = list[int] | None  # The rows that a sparse gradient has; None for a dense one.


class _Sum(NamedTuple):
    """One gradient, added over the replicas: flat, real, and in FP32 or wider."""

    values: torch.Tensor
    rows: _Rows


class LooseGrads:
    """The gradients of the parameters that an optimizer's model has besides its own, by name.

    While a gradient is pending, `p.grad` has only what this rank has made since the last exchange, and what was there
    before is set aside. The exchange adds the replicas' mean to that, so ranks may make unequal numbers of passes.
    A loop's gradients are summed in the order of its micro-batches, and reach `p.grad` at its end.
    """

    def __init__(self, comms: Comms) -> None:
        self._comms = comms
        self.tensors: dict[str, torch.Tensor] = {}
        self._ids: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._aside: dict[str, torch.Tensor | None] = {}
        self._loop_id = 0
        self._loop_sums: dict[str, _Sum] = {}

    def extend(self, tensors: dict[str, torch.Tensor], hooks: list[RemovableHandle]) -> None:
        """Take on parameters, and the hooks that have been put on them."""
        self.tensors = self.tensors | tensors
        self._ids.update(map(id, tensors.values()))
        self._hooks += hooks

    def holds(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._ids

    def release(self) -> None:
        """Leave the parameters to plain torch. The garbage collector may call this, so it waits for nothing."""
        for hook in self._hooks:
            hook.remove()
        self.discard()
        self.tensors, self._ids, self._hooks = {}, set(), []

    def discard(self) -> None:
        """Drop what has not been averaged yet."""
        self._take_pending()
        self._loop_sums = {}

    def set_aside(self, name: str) -> None:
        """Make room for the gradient that autograd is about to accumulate."""
        tensor = self.tensors[name]
        if name not in self._aside or tensor.grad is None:
            self._aside[name], tensor.grad = tensor.grad, None

    @property
    def is_pending(self) -> bool:
        return any(self.tensors[name].grad is not None for name in self._aside)

    @torch.no_grad()
    def exchange(self, at: Progress, *, is_sender: bool, has_cleared: bool) -> None:
        """Add up the senders' pending gradients. Collective.

        A rank that `has_cleared` its gradients is ahead of the senders, who will clear these too.
        """
        earlier = self._loop_sums if at.in_loop and at.loop_id == self._loop_id else {}
        sums = self._add_up(self._take_pending() if is_sender else {}, earlier)
        if at.in_loop:
            self._loop_id, self._loop_sums = at.loop_id, earlier | dict(sums)
            return
        for name, total in sums:
            if not has_cleared or self._aside.get(name, self.tensors[name].grad) is not None:
                self._accumulate(name, total, self._comms.data.size)

    @torch.no_grad()
    def close_loop(self, loop_id: int, divisor: float) -> None:
        """Put a finished loop's gradients in `p.grad`."""
        while self._loop_sums:
            name, total = self._loop_sums.popitem()
            if loop_id == self._loop_id:
                self._accumulate(name, total, divisor)

    @torch.no_grad()
    def copy_from(self, group_rank: int, names: Iterable[str]) -> None:
        """Give all ranks the gradients that one has for these parameters. Collective."""
        own = {name: gradient for name in names if (gradient := self.tensors[name].grad) is not None}
        for name in own:
            self.tensors[name].grad = None
        for name, total in self._add_up(own if group_rank == self._comms.data.group_rank else {}, {}):
            self._accumulate(name, total, 1.0)

    def _take_pending(self) -> dict[str, torch.Tensor]:
        """The pending gradients. What was set aside goes back, unless the program has cleared the slot since."""
        pending = {}
        while self._aside:
            name, earlier = self._aside.popitem()
            tensor = self.tensors[name]
            if tensor.grad is not None:
                pending[name], tensor.grad = tensor.grad, earlier
        return pending

    def _add_up(self, own: dict[str, torch.Tensor], earlier: dict[str, _Sum]) -> Iterator[tuple[str, _Sum]]:
        """Each sum of `earlier` and then every rank's gradient, in rank order. It empties `own` as it goes."""
        data = self._comms.data
        rows = data.reduce({name: _rows_of(gradient) for name, gradient in own.items()}, _merge_rows, _WHAT)
        for names in self._batches(rows):
            parts = [_flatten(self.tensors[name], own.pop(name, None)) for name in names]
            flat = torch.cat(parts)
            sums = dict(zip(names, flat.split([len(part) for part in parts]), strict=True))
            for name in sums.keys() & earlier.keys():
                rows[name] = _union([rows[name], earlier[name].rows])
                if data.group_rank == 0:
                    sums[name].add_(earlier[name].values)
            Collectives(data, self._comms.chunk_bytes).all_reduce(flat, "sum")
            yield from ((name, _Sum(values, rows[name])) for name, values in sums.items())

    def _batches(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Runs of like parameters that fill about one chunk."""
        for _, alike in itertools.groupby(names, lambda name: (self.tensors[name].dtype, self.tensors[name].device)):
            batch, used_bytes = [], 0
            for name in alike:
                batch.append(name)
                used_bytes += local_tensor(self.tensors[name]).nbytes
                if used_bytes >= self._comms.chunk_bytes:
                    yield batch
                    batch, used_bytes = [], 0
            if batch:
                yield batch

    def _accumulate(self, name: str, total: _Sum, divisor: float) -> None:
        tensor = self.tensors[name]
        with torch.inference_mode(False):
            mean = torch.empty_like(tensor, requires_grad=False)
        values = as_real(local_tensor(mean))
        values.copy_(total.values.div_(divisor).view(values.shape))
        if total.rows is not None:
            rows = torch.tensor(total.rows, dtype=torch.int64, device=mean.device)
            mean = torch.sparse_coo_tensor(rows[None], mean[rows], mean.shape, check_invariants=False)
        if tensor.grad is None:
            self._aside.pop(name, None)
        if (earlier := self._aside.get(name, tensor.grad)) is not None:
            mean = mean + earlier if earlier.is_sparse else earlier.add_(mean)
        if name in self._aside:
            self._aside[name] = mean
        else:
            tensor.grad = mean


def _flatten(param: torch.Tensor, gradient: Any) -> torch.Tensor:
    """A gradient in the form of a `_Sum`'s values. For none it is -0.0, which changes no sum."""
    dtype = sum_dtype(param.dtype.to_real())
    if gradient is None:
        return torch.full((real_numel(param),), -0.0, dtype=dtype, device=param.device)
    if is_dtensor(gradient):
        gradient = gradient.redistribute(placements=param.placements).to_local()  # type: ignore[attr-defined]
        gradient = gradient.wait() if hasattr(gradient, "wait") else gradient
    return as_real(gradient.detach().to_dense().resolve_conj()).reshape(-1).to(dtype)


def _rows_of(gradient: torch.Tensor) -> _Rows:
    return gradient.coalesce().indices()[0].tolist() if gradient.is_sparse and gradient.sparse_dim() == 1 else None


def _union(rows: list[_Rows]) -> _Rows:
    return None if None in rows else sorted({row for each in rows for row in each or ()})


def _merge_rows(by_rank: list[dict[str, _Rows]]) -> dict[str, _Rows]:
    names = sorted({name for own in by_rank for name in own})
    return {name: _union([own[name] for own in by_rank if name in own]) for name in names}
