"""This rank's shards of the summed gradient."""

import copy
import enum
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from zerorng import _ops
from zerorng._compat.interrupts import to_the_end
from zerorng._grads.formulas import Operands
from zerorng._grads.maps import Map
from zerorng._grads.params import SPLIT, ParamTable, ShardedParam
from zerorng._grads.stores import OffloadedStore, ResidentStore
from zerorng._plan.masks import Flags, to_flags, where
from zerorng._protocol import edits
from zerorng._protocol.edits import Edit
from zerorng._protocol.requests import Progress

_BATCH_NUMEL = 1024 * _ops.BLOCK_NUMEL

OperandsOf = Mapping[tuple[str, int], Operands]  # This rank's parts, by an edit's value and a parameter's index.


class Origin(enum.IntEnum):
    """Where a parameter's gradient came from, if not from one loop over micro-batches, which goes by its id."""

    NONE = 0
    PLAIN = -1  # Backward passes outside any loop.
    MIXED = -2
    TORN = -3  # An error stopped a kernel that was adding to it.


class GradShards:
    """This rank's shard of each parameter's gradient, summed over the replicas, in FP32 or wider.

    The divisor that makes a sum a mean is applied once, by whoever reads it. A shard that the program has written to
    holds the mean itself, so that it reads back exactly, until a reduction or a step needs a sum again. All ranks make
    the same changes at the same time, and each change moves `version` on.
    """

    def __init__(
        self, device: torch.device, replicas: int, *, offloads: bool = False, is_transient: bool = False
    ) -> None:
        self.device = device
        # One replica's shards are whole gradients. Transient ones have memory only until they are cleared.
        self.is_transient = is_transient
        self.params: ParamTable = ()
        self.version = 0
        self._squared_version = -1  # That of a reduction which adds up the squares on its way.
        self._store = (OffloadedStore if offloads else ResidentStore)(device)
        self.present = np.zeros(0, dtype=bool)  # The parameters that have a gradient at all.
        self._allocated = np.zeros(0, dtype=bool)
        self._origins = np.zeros(0, dtype=np.int64)
        self._last_origin: int = Origin.PLAIN  # of any reduction
        self._is_mean = np.zeros(0, dtype=bool)
        self._borrowers: set[int] = set()  # Means with no origin, which have taken the others' for a step.
        self._divisors: dict[int, float] = {Origin.NONE: 1.0, Origin.PLAIN: float(replicas)}  # A loop's, at its end.
        self.extend(())

    @property
    def table(self) -> _ops.TensorTable:
        """The shards where they are kept, for an update."""
        return self._store.table

    def values(self, index: int) -> torch.Tensor:
        """One shard, on the device, to be read."""
        return self._store.read(index)

    def extend(self, new: ParamTable) -> None:
        self.params += new
        self.table.grow(len(self.params))
        arrays = self.present, self._allocated, self._origins, self._is_mean
        self.present, self._allocated, self._origins, self._is_mean = (np.pad(each, (0, len(new))) for each in arrays)
        rows = [(param.index, param.start, param.stop - param.start, 0, 0) for param in self.params]
        self._pieces = np.array(rows, dtype=np.int64).reshape(-1, 5)
        # A reduction adds up squares while the sums are in the cache. The CPU keeps those of replicated and of split
        # parameters. An accelerator keeps each parameter's, which name an inf or a NaN with no second look.
        self._is_split = np.array([param.placement == SPLIT for param in self.params], dtype=np.int64)
        if self.device.type == "cpu":
            self._squares = _ops.Squares(2, self.device, self._is_split)
        else:
            self._squares = _ops.Squares(len(self.params), self.device, np.arange(len(self.params)))
        self._changed()

    def free(self) -> None:
        """Drop the sums and their memory."""
        self.apply(Edit(edits.CLEAR, "", (1 << len(self.params)) - 1))
        self.table.drop_all(list(range(len(self.params))))
        self._allocated[:] = False
        self._squares = _ops.Squares(0, self.device)

    def begin_sums(self, covers: Flags, with_squares: bool) -> _ops.Sums:
        """Where a reduction is to add these parameters' gradients. `provide` and `received` must follow."""
        self._allocate(covers & (self._pieces[:, 2] == 0) if self.is_transient else covers)
        for index in sorted(self._borrowers):
            to_the_end(self._convert, index, True, {})
            self._origins[index] = Origin.NONE
            self._borrowers.discard(index)
        self._restore_sums(Origin.PLAIN)
        self._changed()
        # The norm can ride along only if every block that has a gradient is written.
        if with_squares and not (self.present & ~covers).any():
            self._squares.clear()
            self._squared_version = self.version
        return self._store.sums(~self.present, self._squares if self._squared_version == self.version else None)

    @torch.inference_mode(False)
    def provide(self, indices: list[int]) -> None:
        """Give transient shards their memory, just before their first sums.

        It is never the gradient's own, which may be a CUDA graph's, and be freed at the next forward pass.
        """
        for index in (index for index in indices if not self._allocated[index]):
            param = self.params[index]
            self.table.put(index, torch.empty(param.partition.numel, dtype=param.sum_dtype, device=self.device))
            self._allocated[index] = True

    def _allocate(self, covers: Flags) -> None:
        new = where(covers & ~self._allocated)
        for dtype in {self.params[index].sum_dtype for index in new}:
            indices = [index for index in new if self.params[index].sum_dtype == dtype]
            made = self._store.allocate(self._pieces[indices, 2].tolist(), dtype)
            for index, tensor in zip(indices, made, strict=True):
                self.table.put(index, tensor, self.params[index].start)
        self._allocated |= covers

    def put_means(self, means: Mapping[int, torch.Tensor]) -> None:
        """Give parameters that have no gradient these whole ones, which are equal on all ranks. It may be repeated."""
        covers = np.zeros_like(self.present)
        covers[list(means)] = True
        self._allocate(covers)
        self._changed()
        for index, mean in means.items():
            self._write(index, torch.Tensor.copy_, self.params[index].own_elements(mean))
        self._is_mean |= covers
        self.present |= covers

    def before_step(self) -> None:
        """Make all shards sums with one divisor, which is also that of the model's other parts."""
        if self._is_mean.any():
            others = self._origins[self._origins != Origin.NONE]
            self._borrowers.update(where(self._is_mean & (self._origins == Origin.NONE)))
            origin = int(others[0]) if len(others) else self._last_origin
            self._restore_sums(origin if origin in self._divisors else Origin.PLAIN)

    def _restore_sums(self, origin: int) -> None:
        """Turn means into sums again. Those with no origin take this one."""
        for index in where(self._is_mean):
            self._origins[index] = self._origins[index] or origin
            to_the_end(self._convert, index, False, {})

    def _convert(self, index: int, to_mean: bool, staged: dict[Any, Any]) -> None:
        if self._is_mean[index] != to_mean:
            divisor = self._divisors.get(self._origins.item(index), math.nan)
            self._changed()
            if divisor != 1:
                convert = operator.truediv if to_mean else operator.mul
                self._write_once(staged, ("converted", index), index, lambda shard: (shard, convert(shard, divisor)))
            self._is_mean[index] = to_mean

    def sums_interrupted(self, indices: list[int]) -> None:
        """Note that adding to these parameters has raised, and may be tried again. Only native kernels never tear."""
        self._changed()
        if self.device.type != "cpu" or not _ops.native_available():
            self._origins[[index for index in indices if self.present[index]]] = Origin.TORN

    def received(self, used: Flags, at: Progress) -> None:
        """Note that a reduction has added to the parameters in `used`."""
        origin = at.loop_id if at.in_loop else Origin.PLAIN
        is_alike = (self._origins == Origin.NONE) | (self._origins == origin)
        written = used & (self._origins != Origin.TORN)
        self._origins = np.where(written, np.where(is_alike, origin, Origin.MIXED), self._origins)
        self.present |= used
        self._last_origin = origin
        self._has_squares = self._squared_version == self.version

    def close_loop(self, loop_id: int, divisor: float) -> None:
        """Give the divisor of the gradients that a loop has made."""
        kept = {Origin.NONE, Origin.PLAIN, self._last_origin, *np.unique(self._origins).tolist()}
        self._divisors = {origin: old for origin, old in self._divisors.items() if origin in kept} | {loop_id: divisor}

    def apply(self, edit: Edit, operands: OperandsOf | None = None, staged: dict[Any, Any] | None = None) -> None:
        """Make an edit. A call that has raised can be finished by another with the same `staged` work."""
        chosen, staged = to_flags(edit.mask, len(self.present)) & self.present, {} if staged is None else staged
        self._changed()
        if edit.op in (edits.CLEAR, edits.ZERO):
            self._origins[chosen], self._is_mean[chosen] = Origin.NONE, False
            self._borrowers = {index for index in self._borrowers if not chosen[index]}
        if edit.op == edits.CLEAR:
            self.present &= ~chosen
            if self.is_transient:
                self._allocated &= self.present
                self.table.drop_all(where(~self._allocated))
            return
        if edit.op in (edits.MULTIPLY, edits.DIVIDE):
            scale = torch.Tensor.mul_ if edit.op == edits.MULTIPLY else torch.Tensor.div_
            if not self._store.is_resident:
                for index in where(chosen):
                    self._write_once(staged, index, index, lambda shard: (shard, scale(shard, float(edit.value))))
                return
            scaled = staged.setdefault("scaled", [])
            rest = [self.table[index] for index in where(chosen)[len(scaled) :]]
            # No Python runs between scaling a shard and listing it, so neither does a signal's handler.
            scaled.extend(map(scale, rest, itertools.repeat(float(edit.value))))
            return
        if edit.op == edits.MAP:
            change = Map.from_text(edit.value)
            for index in where(chosen):
                param, parts = self.params[index], (operands or {}).get((edit.value, index), {})
                self._convert(index, True, staged)
                self._write_once(staged, index, index, partial(_mapped, change, param, parts))
            return
        for index in where(chosen):
            if edit.op == edits.ZERO:
                self._write(index, torch.Tensor.zero_)
            else:
                bound = torch.tensor(float(edit.value) * self.divisor(index), dtype=self.table[index].dtype).item()
                if not self._origins[index] and (bound > 0 if edit.op == edits.AT_LEAST else bound < 0):
                    self._is_mean[index] = True  # Zeros go with any divisor, but the bound does not.
                clamp = torch.Tensor.clamp_min_ if edit.op == edits.AT_LEAST else torch.Tensor.clamp_max_
                self._write(index, clamp, bound)

    def _write(self, index: int, write: Callable[..., object], *arguments: Any) -> None:
        write(shard := self._store.read(index), *arguments)
        self._store.write_back(index, shard)

    def _write_once(self, staged: dict[Any, Any], key: Any, index: int, make: Callable[[Any], tuple[Any, Any]]) -> None:
        """Copy values to a place in a shard, both of which `make` gives, however often this is interrupted."""
        if key not in staged:
            staged[key] = (shard := self._store.read(index)), *make(shard)
        if staged[key] is not None:
            shard, place, values = staged[key]
            place.copy_(values)
            self._store.write_back(index, shard)
            staged[key] = None

    def edited(self, log: list[Edit], operands: OperandsOf, mask: int) -> "GradShards":
        """These shards as `log` will leave them, for reading the parameters in `mask`. Only what changes is copied."""
        if not log:
            return self
        log = [edit if edit.op == edits.CLEAR else edit._replace(mask=edit.mask & mask) for edit in log]
        written = edits.touched([edit for edit in log if edit.op != edits.CLEAR])
        kept = [self.params, *(tensor for index, tensor in enumerate(self.table.tensors) if not written >> index & 1)]
        other = copy.deepcopy(self, {id(value): value for value in kept})
        for edit in log:
            other.apply(edit, operands)
        return other

    def overwrite(self, index: int, values: torch.Tensor) -> None:
        self._write(index, torch.Tensor.copy_, values)
        self._changed()

    def put(self, index: int, mean: torch.Tensor) -> None:
        """Give a parameter with no gradient this shard of a mean, as a sum with the others' divisor."""
        self._allocate(to_flags(1 << index, len(self.params)))
        self._changed()
        self._origins[index] = next(iter(self._origins[self._origins != Origin.NONE]), Origin.NONE)
        self.present[index] = True
        self._write(index, lambda shard: torch.mul(mean, self.divisor(index), out=shard))

    def is_from_loop(self, mask: int, loop_id: int) -> bool:
        """Whether that loop has made the gradient of any of these parameters."""
        return bool((self._origins[to_flags(mask, len(self.params))] == loop_id).any())

    def divisor(self, index: int) -> float:
        """What makes one parameter's sum a mean; NaN if nothing does."""
        divisor = self._divisors.get(self._origins.item(index), math.nan)
        return 1.0 if self._is_mean.item(index) and not math.isnan(divisor) else divisor

    def has_loops_gradient(self) -> bool:
        """Whether the latest reduction was a loop's."""
        return self._last_origin > 0

    def is_zero(self, index: int) -> bool:
        """Whether a parameter is known to have no gradient, or zeros."""
        return not self._origins.item(index) and not self._is_mean.item(index)

    def problem(self) -> str | None:
        """Why the gradient is not one well-defined mean, if it isn't."""
        origins = set(self._origins[self.present].tolist()) - {Origin.NONE}
        if Origin.TORN in origins:
            return (
                "An error in an earlier backward() stopped a gradient while it was being added to the one before, so "
                "that is now partly added. Call optimizer.zero_grad(), and make the backward passes again."
            )
        if Origin.MIXED in origins or len(origins) > 1:
            return (
                "The gradient mixes that of a microbatches() loop with gradients from outside it, which have another "
                "divisor. Call optimizer.zero_grad() before each loop, and put every backward() inside the loop. "
                "If you assign p.grad after a loop, assign it for every parameter, or the same on every rank."
            )
        if not origins <= self._divisors.keys():
            return (
                "The gradient comes from a microbatches() loop that was left before its end. Let the loop finish "
                "on every rank, or call optimizer.zero_grad()."
            )
        return None

    def common_divisor(self) -> float:
        """The divisor of the whole gradient. It raises if that has a `problem`."""
        if problem := self.problem():
            raise RuntimeError(problem)
        return self._divisors[int(next(iter(self._origins[self._origins != Origin.NONE]), Origin.NONE))]

    def squares(self) -> _ops.Squares:
        """This rank's squares of replicated and of split parameters, undivided."""
        return self._kept_squares() if self.device.type == "cpu" else self._kept_squares().folded(2, self._is_split)

    def squares_after(self, log: list[Edit]) -> _ops.Squares | None:
        """On the CPU: `squares` as `log` will leave them, if that is empty or is what clipping leaves. Else None."""
        if self._is_mean.any():
            return None
        if not log:
            return self.squares()
        op, value, mask = log[0]
        if len(log) > 1 or op != edits.MULTIPLY or (self.present & ~to_flags(mask, len(self.present))).any():
            return None
        if (factor := float(value)) == 1:
            return self.squares()
        squares = _ops.Squares(2, self.device, self._is_split)
        products = _ops.TensorTable(len(self.params), self.device)
        for batch in _batches(self.present_pieces()):
            for index, start, numel, _, _ in batch:
                offset = start - self.params[index].start
                products.put(index, self.table[index][offset : offset + numel] * factor, start)
            _ops.sum_squares(products, np.array(batch, dtype=np.int64), squares, self._is_split)
            products.drop_all([piece[0] for piece in batch])
        return squares

    def squares_by_parameter(self) -> _ops.Squares:
        """This rank's squares of each parameter, undivided. Only an accelerator keeps them."""
        return self._kept_squares()

    def add_squares(self, squares: _ops.Squares, rows: _ops.Int64s | None) -> None:
        """Add each shard's squares, undivided, to the row of `squares` that `rows` gives for its parameter."""
        for table, pieces in self._store.on_device(self.present_pieces()):
            _ops.sum_squares(table, pieces, squares, rows)

    def present_pieces(self) -> _ops.Int64s:
        """A piece for each shard that has a gradient and any elements."""
        return self._pieces[self.present & (self._pieces[:, 2] > 0)]

    def _kept_squares(self) -> _ops.Squares:
        if not self._has_squares:
            self._squares.clear()
            self.add_squares(self._squares, self._squares.row_of)
            self._has_squares = True
        return self._squares

    def _changed(self) -> None:
        self.version, self._has_squares = self.version + 1, False


def _mapped(
    change: Map, param: ShardedParam, parts: Operands, shard: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return change.result(param, param.typed(shard), parts)


def _batches(pieces: _ops.Int64s) -> Iterator[list[list[int]]]:
    """These pieces, cut and grouped so that a batch stays in the cache. None has two of one parameter."""
    batch, room = list[list[int]](), _BATCH_NUMEL
    for index, first, total, _, _ in pieces.tolist():
        for start in range(first, first + total, _BATCH_NUMEL):
            if (numel := min(_BATCH_NUMEL, first + total - start)) > room:
                yield batch
                batch, room = [], _BATCH_NUMEL
            batch.append([index, start, numel, 0, 0])
            room -= numel
    if batch:
        yield batch
