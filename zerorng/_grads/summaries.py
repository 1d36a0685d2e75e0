"""One number about one gradient, to which each rank adds its slice's share. Any cut of it gives the same bits."""

import json
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng import _ops
from zerorng._grads import formulas
from zerorng._grads.formulas import Formula
from zerorng._grads.params import ShardedParam
from zerorng._grads.powers import merge_powers, norm_of, roots
from zerorng._grads.shards import GradShards

SUM, MAX, MIN, NORM, NOTHING = "sum", "max", "min", "norm", "nothing"
_BATCH_NUMEL = 2**15 * _ops.BLOCK_NUMEL  # Doubles are made of so many elements at a time.


class Summary(NamedTuple):
    """The sum, the largest or the least of a formula's values; or the gradient's norm, whose order is the formula."""

    kind: str
    formula: Formula = None

    def to_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Summary":
        return cls(*json.loads(text))

    def own_share(self, shards: GradShards, index: int) -> Any:
        param = shards.params[index]
        return self.share(param, shards.values(index), param.start, shards.divisor(index))

    def share(self, param: ShardedParam, sums: torch.Tensor, start: int, divisor: float) -> Any:
        """As JSON, the share of the gradient's real elements from `start` on, which are `sums / divisor`."""
        if self.kind == NOTHING or not sums.numel():
            return None
        if self.kind == NORM and math.isinf(self.formula):
            return torch.linalg.vector_norm(param.typed(sums), self.formula).item()
        if self.kind == NORM:
            return _squares([sums if self.formula == 2 else roots(param, sums, self.formula)], start)[0]
        shares, dtype = [], param.shown_dtype
        for number, batch in enumerate(sums.split(_BATCH_NUMEL)):
            values = formulas.evaluate(self.formula, param.typed(batch / divisor).to(dtype), {})
            first = (start + number * _BATCH_NUMEL) // (2 if dtype.is_complex else 1)
            shares.append(_sum(values, first) if self.kind == SUM else getattr(values, self.kind)().item())
        return self.merge(shares)

    def merge(self, shares: list[Any]) -> Any:
        if not (shares := [share for share in shares if share is not None]):
            return None
        if self.kind == NORM:
            return merge_powers([[share] for share in shares], self.formula)[0]
        return merge_powers(shares, 2) if self.kind == SUM else getattr(np, self.kind)(shares).item()

    def value(self, merged: Any, divisor: float) -> Any:
        """The number, given all ranks' merged shares."""
        if self.kind == NORM:
            return 0.0 if merged is None else norm_of(merged, self.formula, divisor)
        if self.kind != SUM:
            return merged
        if len(merged) == 1:
            return merged[0]
        if any(isinstance(total, float) for total in merged):  # A float is inf or NaN.
            return sum(sign * total for sign, total in zip((1, -1), merged, strict=True) if isinstance(total, float))
        exact = Fraction(merged[0] - merged[1], 1 << 1074)
        return float(exact) if abs(exact) <= np.finfo(np.float64).max else math.inf if exact > 0 else -math.inf


def _sum(values: torch.Tensor, start: int) -> list[_ops.Total]:
    """The sum of integers; or those of the positive and of the negative values, as the exact sums of their squares."""
    if not values.is_floating_point():
        return [int(values.sum())]
    wide = values.double()
    return _squares([wide.clamp_min(0).sqrt_(), wide.neg().clamp_min_(0).sqrt_()], start)


def _squares(tensors: list[torch.Tensor], start: int) -> list[_ops.Total]:
    table, squares = _ops.TensorTable(len(tensors), tensors[0].device), _ops.Squares(len(tensors), tensors[0].device)
    for row, tensor in enumerate(tensors):
        table.put(row, tensor, start)
    pieces = np.array([(row, start, tensor.numel(), 0, 0) for row, tensor in enumerate(tensors)], dtype=np.int64)
    _ops.sum_squares(table, pieces, squares, np.arange(len(tensors)))
    return squares.totals()
