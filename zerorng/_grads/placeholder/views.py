"""A placeholder's shape, and its way from its source's values to its own."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, cast

import torch

from zerorng._compat.tensors import is_dtensor, no_torch_function, storageless_like, take_layout
from zerorng._grads.maps import Span
from zerorng._grads.placeholder.source import Source

Step = Callable[[torch.Tensor], torch.Tensor]
Path = tuple[Step, ...]


class View(torch.Tensor):
    """A tensor with no storage, whose values are those of its `source` after a `path` of view operations.

    `layout` has gone the same path on the meta device. Any view keeps the source's first one alive, as its `base`.
    """

    __torch_function__ = no_torch_function
    source: Source
    _layout: torch.Tensor | None
    _path: Path
    _first: View | None
    stands_for_base = False  # The program had made it `p.grad`, where its base has taken its place.

    @staticmethod
    def __new__(
        cls: type, source: Source, layout: torch.Tensor | None = None, path: Path = (), base: View | None = None
    ) -> View:
        with torch.inference_mode(False):
            like = torch.empty(source.shape, dtype=source.dtype, device="meta") if layout is None else layout
            view = cast(View, storageless_like(cls, like, source.param.device))
        view._show(source, layout, path, base)  # noqa: SLF001
        return view

    def _show(self, source: Source, layout: torch.Tensor | None, path: Path, base: View | None) -> None:
        self.source, self._layout, self._path, self._first = source, layout, path, base

    def __init__(self, *_: Any) -> None:
        """Nothing is left to do. `torch.Tensor(view)` calls this again, on an alias."""

    @property
    def base(self) -> View:
        return self if self._first is None else self._first

    def alias(self) -> View:
        return type(self)(self.source, self._layout, self._path, self.base)

    def follow(self, step: Callable[[torch.Tensor], Any], layouts: Any = None) -> Any:
        """The view, or the views, that an operation gives."""
        layouts = step(self._own_layout()) if layouts is None else layouts
        if isinstance(layouts, torch.Tensor):
            return type(self)(self.source, layouts, (*self._path, step), self.base)
        return [self.follow(lambda values, at=at: step(values)[at], each) for at, each in enumerate(layouts)]  # type: ignore[misc]

    def become(self, other: View) -> None:
        """Show what `other` shows, as a tensor does after `t_()` or `set_()`."""
        take_layout(self, other._own_layout())
        self._show(other.source, other._layout, other._path, None if other.base is self else other.base)

    def part_from_views(self) -> None:
        """Take a copy of the source, which its views so far do not share."""
        self.source = copy.copy(self.source)

    def give_way_to_base(self) -> None:
        self.stands_for_base = True

    def of(self, values: torch.Tensor) -> torch.Tensor:
        """This view of its source's values."""
        for step in self._path:
            values = step(values)
        return values

    @property
    def is_plain(self) -> bool:
        """Whether it shows its source just as that is."""
        return not self._path or (self.is_whole and self.is_contiguous() and self.shape == self.source.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it shows each of its source's elements once, in any order."""
        if not self._path:
            return True
        if not self._keeps_values() or self.numel() != self.source.shape.numel() or self.storage_offset():
            return False
        by_stride = sorted(range(self.dim()), key=self.stride, reverse=True)
        return self._own_layout().permute(by_stride).is_contiguous()

    @property
    def span(self) -> Span | None:
        """The elements of its source that it shows, if those are one run, in order."""
        start = int(self.storage_offset())
        return (start, start + self.numel()) if self._keeps_values() and self.is_contiguous() else None

    def _keeps_values(self) -> bool:
        is_same_type = self.dtype == self.source.dtype and not self.is_conj() and not self.is_neg()
        return not self._path or (is_same_type and not is_dtensor(self.source.param.tensor))

    def _own_layout(self) -> torch.Tensor:
        if self._layout is None:
            with torch.inference_mode(False):
                self._layout = torch.empty(self.source.shape, dtype=self.source.dtype, device="meta")
        return self._layout
