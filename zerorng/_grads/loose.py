"""Gradients of a model's parameters that no sharded optimizer holds. They stay ordinary tensors, as under DDP."""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils.hooks import RemovableHandle

from zerorng._compat.tensors import grad_dtype_of, local_tensor, version_of, zero_gradient
from zerorng._grads.comms import Comms
from zerorng._grads.loose_sums import Sum, flatten, rows_of, unflatten, union
from zerorng._grads.placeholder import Placeholder
from zerorng._messages import warn
from zerorng._protocol.requests import Progress
from zerorng.comm._bounded import Collectives

_WHAT = "the exchange of gradients that no optimizer shards"
_MIDWAY = (
    "The gradient of {!r} was cleared or edited in the middle of the microbatches() loop that makes it, which would "
    "give another result on another number of replicas. Call zero_grad() before the loop, and clip after it."
)
_UNLIKE = (
    "Ranks had cleared, clipped or unscaled differently a gradient that no zerorng optimizer holds when another "
    "backward pass was added to it, so it now differs between replicas. That happens when ranks make unequal numbers "
    "of passes. Give those parameters to a zerorng optimizer, or make the extra passes inside optimizer.no_sync()."
)
_COVERED = (
    "The gradient of {!r} was edited in place after a backward pass inside no_sync(), which misses what earlier passes "
    "had averaged. Clear it with zero_grad(set_to_none=True), or edit it after a backward pass outside no_sync()."
)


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
        self._loop_sums: dict[str, Sum] = {}
        self._markers: dict[str, torch.Tensor] = {}  # Zeros in empty slots during a loop, by which a clear shows.
        self._left: dict[str, tuple[int, int]] = {}  # Each gradient's id and version after the last exchange.
        self._covering: dict[str, tuple[int, int]] = {}  # The same of pending ones that hide an averaged one.
        self._in_doubt: set[str] = set()  # Summed while some rank had cleared. Equal on all ranks.
        self._is_following = self._has_warned = self._has_left_out = False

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
        self._loop_sums, self._markers, self._covering = {}, {}, {}

    def follow(self) -> None:
        """Note that this rank has joined, so that it misses the edits before the next exchange."""
        self._is_following = True

    def pass_ended(self) -> None:
        """Note the gradients that a backward pass has left pending in front of averaged ones, as under no_sync()."""
        covering = {name: self.tensors[name].grad for name, earlier in self._aside.items() if earlier is not None}
        self._covering = {name: (id(grad), version_of(grad)) for name, grad in covering.items() if grad is not None}

    def lost_edit(self, progress: Progress) -> str | None:
        """What to tell the user if an edit of `p.grad` has missed the part that is set aside, or that a loop sums."""
        for name, (identity, version) in self._covering.items():
            gradient, earlier = self.tensors[name].grad, self._aside.get(name)
            is_edited = gradient is not None and id(gradient) == identity and version_of(gradient) != version
            if is_edited and earlier is not None and local_tensor(earlier).any():
                return _COVERED.format(name)
        names = self._loop_sums if progress.in_loop and progress.loop_id == self._loop_id else ()
        return next((_MIDWAY.format(name) for name in names if self._fate(name) != "kept"), None)

    def set_aside(self, name: str) -> None:
        """Make room for the gradient that autograd is about to accumulate."""
        tensor = self.tensors[name]
        self._covering.pop(name, None)
        if name not in self._aside or tensor.grad is None:
            self._aside[name], tensor.grad = tensor.grad, None

    @property
    def is_pending(self) -> bool:
        return any(self.tensors[name].grad is not None for name in self._aside)

    @torch.no_grad()
    def exchange(self, at: Progress, *, is_sender: bool, has_cleared: bool) -> None:
        """Add up the senders' pending gradients. Collective.

        A rank that `has_cleared` its gradients is ahead of the senders. Where its slot is empty, it can't tell whether
        they will clear this one too, so it leaves the sum out until `resolve_doubts`.
        """
        earlier = self._loop_sums if at.in_loop and at.loop_id == self._loop_id else {}
        own = self._take_pending() if is_sender else {}
        self.resolve_doubts(has_cleared=has_cleared)
        is_excused, self._is_following = has_cleared or self._is_following or at.in_loop, False
        fates = None if is_excused else zlib.crc32(repr([self._fate(name) for name in sorted(self.tensors)]).encode())
        for name, total in self._add_up(own, earlier, fates, is_unsure=has_cleared and not at.in_loop):
            if at.in_loop:
                earlier[name] = total
                if self._settled(name) is None:
                    self._markers[name] = zero_gradient(self.tensors[name])
                    self._settle(name, self._markers[name])
            elif not has_cleared or self._settled(name) is not None:
                self._accumulate(name, total, self._comms.data.size)
            else:
                self._has_left_out = True
        if at.in_loop:
            self._loop_id, self._loop_sums = at.loop_id, earlier
        self._note_what_is_left()

    @torch.no_grad()
    def resolve_doubts(self, *, has_cleared: bool = False) -> None:
        """Give the ranks that left a sum out what a peer has made of it, once that peer has caught up. Collective."""
        if not self._in_doubt:
            return
        data, is_witness = self._comms.data, not self._has_left_out and not self._is_following
        is_early, witness = data.reduce([has_cleared, is_witness], _earliness_and_witness, _WHAT)
        if is_early:
            return
        names, is_taking, self._in_doubt, self._has_left_out = sorted(self._in_doubt), self._has_left_out, set(), False
        if witness is None:
            return
        own = {name: cast(torch.Tensor, self._settled(name)) for name in names if self._fate(name) != "none"}
        for name in own if is_taking else ():
            self._settle(name, None)
        for name, total in self._add_up(own if witness == data.group_rank else {}, {}, None):
            if is_taking:
                self._accumulate(name, total, 1.0)
        self._note_what_is_left()

    @torch.no_grad()
    def close_loop(self, loop_id: int, divisor: float) -> None:
        """Put a finished loop's gradients in `p.grad`."""
        if loop_id == self._loop_id:
            while self._loop_sums:
                self._accumulate(*self._loop_sums.popitem(), divisor)
            self._note_what_is_left()
        self._loop_sums, self._markers = {}, {}

    @torch.no_grad()
    def copy_from(self, group_rank: int, names: Iterable[str]) -> None:
        """Give all ranks the gradients that one has for these parameters. Collective."""
        own = {name: gradient for name in names if (gradient := self.tensors[name].grad) is not None}
        for name in own:
            self.tensors[name].grad = None
        for name, total in self._add_up(own if group_rank == self._comms.data.group_rank else {}, {}, None):
            self._accumulate(name, total, 1.0)
        self._in_doubt, self._is_following, self._has_left_out = set(), False, False
        self._note_what_is_left()

    def _settled(self, name: str) -> torch.Tensor | None:
        """The averaged part of a gradient: `p.grad`, or what is set aside behind a pending one."""
        gradient = self.tensors[name].grad
        return None if gradient is None else self._aside.get(name, gradient)

    def _settle(self, name: str, gradient: torch.Tensor | None) -> None:
        if name in self._aside and self.tensors[name].grad is not None:
            self._aside[name] = gradient
        else:
            self._aside.pop(name, None)
            self.tensors[name].grad = gradient

    def _note_what_is_left(self) -> None:
        settled = {name: self._settled(name) for name in self.tensors}
        self._left = {name: (id(each), version_of(each)) for name, each in settled.items() if each is not None}

    def _totals(self) -> str:
        settled = [self._settled(name) for name in sorted(self.tensors) if self._fate(name) == "kept"]
        return repr([local_tensor(gradient).sum().item() for gradient in settled if gradient is not None])

    def _fate(self, name: str) -> str:
        """What the program has done to a gradient since the last exchange."""
        if (gradient := self._settled(name)) is None or isinstance(gradient, Placeholder):
            return "none"
        return "kept" if self._left.get(name) == (id(gradient), version_of(gradient)) else "edited"

    def _take_pending(self) -> dict[str, torch.Tensor]:
        """The pending gradients. What was set aside goes back, unless the program has cleared the slot since."""
        pending = {}
        while self._aside:
            name, earlier = self._aside.popitem()
            tensor = self.tensors[name]
            if tensor.grad is not None:
                pending[name], tensor.grad = tensor.grad, earlier
        return pending

    def _add_up(
        self, own: dict[str, torch.Tensor], earlier: dict[str, Sum], fates: int | None, *, is_unsure: bool = False
    ) -> Iterator[tuple[str, Sum]]:
        """Each sum of `earlier` and then every rank's gradient, in rank order. It empties `own` as it goes."""
        data = self._comms.data
        report = [{name: rows_of(gradient) for name, gradient in own.items()}, fates, is_unsure]
        rows, are_alike, is_any_ahead, is_any_unsure = data.reduce(report, _merge, _WHAT)
        self._in_doubt.update(rows if is_any_unsure else ())
        if are_alike and is_any_ahead:  # GradScaler's edit leaves no trace but the values.
            are_alike = data.reduce(None if fates is None else self._totals(), _are_alike, _WHAT)
        if not are_alike and not self._has_warned:
            self._has_warned = True
            warn(_UNLIKE, speaker=data.group_rank == 0)
        rows |= {name: union([rows[name], earlier[name].rows]) for name in rows.keys() & earlier.keys()}
        for names in self._batches(rows):
            parts = [flatten(self.tensors[name], own.pop(name, None), rows[name]) for name in names]
            flat = torch.cat(parts)
            sums = dict(zip(names, flat.split([len(part) for part in parts]), strict=True))
            for name in sums.keys() & earlier.keys() if data.group_rank == 0 else ():
                param = self.tensors[name]
                sums[name].add_(flatten(param, unflatten(param, earlier[name]), rows[name]))
            Collectives(data, self._comms.chunk_bytes).all_reduce(flat, "sum")
            yield from ((name, Sum(values, rows[name])) for name, values in sums.items())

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

    def _accumulate(self, name: str, total: Sum, divisor: float) -> None:
        tensor = self.tensors[name]
        values = unflatten(tensor, Sum(total.values.div_(divisor), total.rows))
        with torch.inference_mode(False), torch.no_grad():
            if values.is_sparse:
                mean = values.to(grad_dtype_of(tensor), copy=True)
            else:
                mean = torch.empty_like(tensor, dtype=grad_dtype_of(tensor))
                local_tensor(mean).copy_(values)
        earlier = self._settled(name)
        if earlier is not self._markers.pop(name, None) and earlier is not None:
            mean = mean + earlier if earlier.is_sparse else earlier.add_(mean)
        self._settle(name, mean)


def _merge(reports: list[list[Any]]) -> list[Any]:
    """Each gradient's rows over all ranks, whether they treated earlier ones alike, and if any is ahead or unsure."""
    by_rank, fates, are_unsure = zip(*reports, strict=True)
    names = sorted({name for own in by_rank for name in own})
    rows = {name: union([own[name] for own in by_rank if name in own]) for name in names}
    is_any_ahead = any(not own and its is not None for own, its in zip(by_rank, fates, strict=True))
    return [rows, _are_alike(list(fates)), is_any_ahead, any(are_unsure)]


def _earliness_and_witness(rows: list[list[bool]]) -> list[Any]:
    return [any(has_cleared for has_cleared, _ in rows), next((n for n, row in enumerate(rows) if row[1]), None)]


def _are_alike(values: list[Any]) -> bool:
    return len(set(values) - {None}) < 2
