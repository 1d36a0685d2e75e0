"""This rank's slices of the summed gradient. Everything here changes on all ranks at once."""

from __future__ import annotations

import math

import numpy as np
import torch

from zerorng import _ops
from zerorng._ops.squares import Total
from zerorng._sharding import edits
from zerorng._sharding.edits import Edit
from zerorng._sharding.masks import Flags, to_flags, where
from zerorng._sharding.members import SPLIT, Member
from zerorng.comm._transport import Indices

# Where a gradient came from. A loop over micro-batches goes by its phase, which is positive.
NOTHING, PLAIN, MIXED = 0, -1, -2


class Gradients:
    """Slices hold sums. The divisor that makes them means is applied once, by whoever reads them."""

    def __init__(self, members: list[Member], device: torch.device) -> None:
        self._members, self._device = members, device
        self.slices = _ops.TensorTable(0, device)
        self.present = np.zeros(0, dtype=bool)  # The parameters that have a gradient at all.
        self.source = np.zeros(0, dtype=np.int64)
        self.divisor = np.zeros(0)
        self._allocated = np.zeros(0, dtype=bool)
        self._pieces = np.zeros((0, 5), dtype=np.int64)
        # Squares of replicated and of split parameters, which a round adds up while the sums are in the cache.
        self.squares = _ops.Squares(2, device)
        self.squares_are_current = False

    def grow(self) -> None:
        """Make room for members that were added."""
        more = len(self._members) - len(self.present)
        self.slices.grow(len(self._members))
        self.present, self._allocated = np.pad(self.present, (0, more)), np.pad(self._allocated, (0, more))
        self.source, self.divisor = np.pad(self.source, (0, more)), np.pad(self.divisor, (0, more), constant_values=1)
        rows = [(index, m.start, m.stop - m.start, 0, 0) for index, m in enumerate(self._members)]
        self._pieces = np.array(rows, dtype=np.int64).reshape(-1, 5)
        self.squares.row_of = np.array([member.role == SPLIT for member in self._members], dtype=np.int64)

    def allocate(self, needed: Flags) -> None:
        """Give slices to parameters that lack one."""
        new = where(needed & ~self._allocated)
        for dtype in {self._members[index].sum_dtype for index in new}:
            indices = [index for index in new if self._members[index].sum_dtype == dtype]
            made = _ops.persistent_zeros(self._pieces[indices, 2].tolist(), dtype, self._device)
            for index, tensor in zip(indices, made, strict=True):
                self.slices.put(index, tensor, self._members[index].start)
        self._allocated |= needed

    def slice(self, index: int) -> torch.Tensor:
        tensor = self.slices.tensors[index]
        if tensor is None:
            raise LookupError(f"{self._members[index].name} has never had a gradient.")
        return tensor

    def received(self, used: Flags, source: int, divisor: float) -> None:
        """Note that a round has added to the parameters in `used`."""
        clash = used & (self.source != NOTHING) & (self.source != source)
        self.present |= used
        self.source[used], self.divisor[used] = source, divisor
        self.source[clash] = MIXED

    def apply(self, edit: Edit) -> None:
        chosen = to_flags(edit.mask, len(self.present)) & self.present
        self.squares_are_current = False
        if edit.op in (edits.CLEAR, edits.ZERO):
            self.source[chosen], self.divisor[chosen] = NOTHING, 1.0
        if edit.op == edits.CLEAR:
            self.present &= ~chosen
            return
        for index in where(chosen):
            tensor = self.slice(index)
            if edit.op == edits.ZERO:
                tensor.zero_()
            elif edit.op == edits.MULTIPLY:
                tensor.mul_(float(edit.value))
            elif edit.op == edits.DIVIDE:
                tensor.div_(float(edit.value))
            else:
                bound = torch.tensor(float(edit.value) * self.divisor[index], dtype=tensor.dtype).item()
                tensor.clamp_min_(bound) if edit.op == edits.AT_LEAST else tensor.clamp_max_(bound)

    def problem(self) -> str | None:
        """Why the gradient is not one well-defined mean, if it isn't."""
        sources = set(self.source[self.present].tolist()) - {NOTHING}
        if MIXED in sources or len(sources) > 1:
            return (
                "The gradient mixes that of a microbatches() loop with gradients from outside it, which have another "
                "divisor. Call optimizer.zero_grad() before each loop, and put every backward() inside the loop. "
                "If you assign p.grad after a loop, assign it for every parameter."
            )
        if np.isnan(self.divisor[self.present]).any():
            return (
                "The gradient comes from a microbatches() loop that was left before its end. Let the loop finish "
                "on every rank, or call optimizer.zero_grad()."
            )
        return None

    def common_divisor(self) -> float:
        """The divisor of a gradient that has no `problem`."""
        return float(next(iter(self.divisor[self.source != NOTHING]), 1.0))

    def add_up_squares(self) -> _ops.Squares:
        """This rank's squares of replicated and of split parameters, undivided."""
        if not self.squares_are_current:
            self.squares.clear()
            _ops.sum_squares(self.slices, self._present_pieces(), self.squares, self.squares.row_of)
            self.squares_are_current = True
        return self.squares

    def powers(self, order: float) -> list[Total]:
        """This rank's share of each parameter's norm of that order, in a form that `merge_powers` adds exactly."""
        size = len(self.present)
        if math.isinf(order):
            extremes: list[Total] = [0.0 if order > 0 else math.inf] * size
            for index in self._present_pieces()[:, 0].tolist():
                extremes[index] = torch.linalg.vector_norm(self._members[index].typed(self.slice(index)), order).item()
            return extremes
        squares, rows = _ops.Squares(size, self._device), np.arange(size)
        if order == 2:
            _ops.sum_squares(self.slices, self._present_pieces(), squares, rows)
            return squares.totals()
        roots = _ops.TensorTable(size, self._device)
        for piece in self._present_pieces():
            index = int(piece[0])
            member = self._members[index]
            sizes = member.typed(self.slice(index)).abs().double()
            values = sizes.ne(0).double() if order == 0 else sizes.pow(order / 2)
            if member.dtype.is_complex:
                values = torch.stack([values, torch.zeros_like(values)], dim=1)
            roots.put(index, values, member.start)
            _ops.sum_squares(roots, piece[None], squares, rows)
            roots.drop(index)
        return squares.totals()

    def norm(self, index: int, power: Total, order: float) -> float:
        """The norm of the mean gradient, from all ranks' merged `powers`."""
        if order == 0:
            return float(round(_ops.root(power) ** 2))
        with np.errstate(all="ignore"):
            norm = power if math.isinf(order) else np.float64(_ops.root(power)) ** (2 / order)
        return float(norm / self.divisor[index])

    def _present_pieces(self) -> Indices:
        return self._pieces[self.present & (self._pieces[:, 2] > 0)]


def merge_powers(shares: list[list[Total]], order: float) -> list[Total]:
    """Combine several ranks' `powers`."""
    if math.isinf(order):
        return list((np.max if order > 0 else np.min)(shares, axis=0).tolist())
    merged = shares[0]
    for share in shares[1:]:
        merged = list(map(_ops.add_totals, merged, share))
    return merged
