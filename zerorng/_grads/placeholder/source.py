"""Where a placeholder's values are."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch

from zerorng._grads import formulas
from zerorng._grads.formulas import Formula, Operands
from zerorng._grads.maps import Map
from zerorng._grads.params import ShardedParam
from zerorng._grads.summaries import Summary


class Owner(Protocol):
    """The optimizer that a gradient belongs to, as its placeholder sees it. `_engine/access.py` explains each call."""

    def stash(self, index: int, gradient: torch.Tensor) -> bool: ...
    def can_read(self) -> bool: ...
    def local_values(self, source: Source) -> torch.Tensor | None: ...
    def gather(self, index: int, *, will_return: bool = False) -> torch.Tensor: ...
    def forget_gathered(self) -> None: ...
    def summarize(self, index: int, summary: Summary) -> Any: ...
    def norm(self, index: int, order: float) -> float | torch.Tensor: ...
    def all_finite(self) -> bool: ...
    def defer(self, source: Source) -> bool: ...
    def read_number(self, value: torch.Tensor) -> float: ...
    def checksum(self, operand: torch.Tensor) -> str: ...
    def takes_operands(self) -> bool: ...
    def edit(self, index: int, op: str, value: float | None) -> None: ...
    def map(self, index: int, edit: Map, operands: Operands, shape: torch.Size) -> None: ...
    def write(self, index: int, mean: torch.Tensor) -> None: ...
    def assign(self, index: int, gradient: torch.Tensor) -> None: ...


class Source:
    """What a placeholder and its views share, as tensors share a storage. It is one of these:

    - a parameter's gradient, which is *live* until it is cleared;
    - a *deferred* result of a `formula` on a live gradient, which is worked out before that gradient changes;
    - `values` that this rank has whole: either of the others once they have been fetched for good, or overwritten.
    """

    def __init__(self, owner: weakref.ref[Owner], param: ShardedParam) -> None:
        self._owner, self.param = owner, param
        self.shape, self.dtype = param.tensor.shape, param.shown_dtype
        self.formula: Formula = None
        self.values: torch.Tensor | None = None
        self.is_cleared = False  # The optimizer no longer has the gradient that this is, or that it comes from.
        self.generation: int | None = None  # How often the parameter was cleared before, if the ranks may keep it.
        self.is_used = False  # Autograd may have kept its placeholder, or given it a history.

    @property
    def owner(self) -> Owner:
        if (owner := self._owner()) is None:
            raise RuntimeError("This gradient belonged to a zerorng optimizer that is gone. Read p.grad afresh.")
        return owner

    def derive(self, formula: Formula, shape: torch.Size, dtype: torch.dtype) -> Source:
        """The deferred result of a formula on the same gradient."""
        derived = Source(self._owner, self.param)
        derived._become(formula, shape, dtype)
        return derived

    def _become(self, formula: Formula, shape: torch.Size, dtype: torch.dtype) -> None:
        self.formula, self.shape, self.dtype = formula, shape, dtype

    def local_values(self) -> torch.Tensor | None:
        """The values, to read and write in place; None if they are still spread over the ranks."""
        return self.owner.local_values(self) if self.values is None else self.values

    def can_be_read(self) -> bool:
        """Whether asking for the values is no misuse, as far as this rank knows by itself."""
        owner = self._owner()
        return self.values is not None or (owner is not None and not self.is_cleared and owner.can_read())

    def fetch(self, mean: torch.Tensor) -> torch.Tensor:
        """Have values of its own from now on, made from the whole gradient, which is left as it is."""
        shown = self.param.as_param(mean.to(self.param.shown_dtype, copy=self.formula is None))
        values = shown if self.formula is None else formulas.evaluate(self.formula, shown, {}).view(self.shape)
        self.values = values
        return values

    def overwrite(self, values: torch.Tensor | None) -> None:
        self.values = values

    def become_a_copy(self) -> None:
        """Be a deferred copy of the gradient, and no longer the gradient itself."""
        self.formula = formulas.call(torch.ops.aten.clone.default, formulas.GRADIENT)

    def note_use(self) -> None:
        self.is_used = True

    def clear(self, generation: int | None = None) -> None:
        self.is_cleared, self.generation = True, generation

    def revive(self) -> None:
        """Be the live gradient again, once the optimizer has taken the values that it was overwritten with."""
        self.values, self.is_cleared = None, False
