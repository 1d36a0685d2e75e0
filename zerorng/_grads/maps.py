"""Edits that apply a formula to a run of one gradient's elements."""

import json
from typing import NamedTuple

import torch

from zerorng import _ops
from zerorng._grads import formulas
from zerorng._grads.formulas import Formula, Operands
from zerorng._grads.params import ShardedParam

Span = tuple[int, int]  # Elements [start, stop) of a whole gradient, in row-major order.


class Map(NamedTuple):
    """An operator that works in place, and the elements that it changes: by default all."""

    formula: Formula
    span: Span | None = None

    def to_text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Map":
        return cls(*json.loads(text))

    def own_part(self, param: ShardedParam, operand: torch.Tensor) -> torch.Tensor:
        """A copy of what this rank needs of an operand, which has an element for each that changes."""
        window, changed = self._ranges(param)
        part = operand.new_zeros(len(window))
        first = 0 if self.span is None else self.span[0]
        if changed:
            part[_within(changed, window.start)] = operand.reshape(-1)[_within(changed, first)]
        return part

    def result(self, param: ShardedParam, mean: torch.Tensor, parts: Operands) -> tuple[torch.Tensor, torch.Tensor]:
        """The elements of this rank's slice that change, as a view, and their new values. Nothing is changed yet."""
        (window, changed), first = self._ranges(param), param.element_range()[0]
        values = mean[_within(window, first)].clone()
        formulas.evaluate(self.formula, values, parts)
        return mean[_within(changed, first)], values[_within(changed, window.start)]

    def _ranges(self, param: ShardedParam) -> tuple[range, range]:
        """This rank's elements to compute, and those of them that change.

        It computes whole blocks, because torch may round the end of a vector otherwise than its middle.
        """
        first, last = param.element_range()
        start, stop = self.span or (first, last)
        if not (changed := range(max(start, first), min(stop, last))):
            return range(first, first), range(first, first)
        block = _ops.BLOCK_NUMEL
        return range(max(first, start // block * block), min(last, -(-stop // block) * block)), changed


def _within(elements: range, first: int) -> slice:
    return slice(elements.start - first, elements.stop - first)
