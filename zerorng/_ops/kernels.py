"""The kernels of a sharded step. Each works on many pieces in one call, and gives the same bits on every backend.

`pieces` is an int64 array [n, 5] of (index, start, numel, lane, offset): the elements [start, start + numel) of
parameter `index`, which sit in a buffer at `lane_starts[lane] + offset`. The pieces of a call must not overlap where it
writes. A piece that lies outside its tensor or buffer raises ValueError before anything is written. On CUDA the work is
queued on the current stream. Writes do not advance autograd's version counters.
"""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import numpy as np
import torch

from zerorng._ops import backend, plans, twins
from zerorng._ops.coefficients import ROW_LENGTHS
from zerorng._ops.plans import Bools, Float64s
from zerorng._ops.squares import Squares
from zerorng._ops.tables import Int64s, TensorTable, UpdateTables, raw_view

_CPU = torch.device("cpu")
_INT64, _FLOAT64, _BOOL = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)


def _native(device: torch.device) -> ModuleType | None:
    return backend.native() if device == _CPU else None


def _planned(device: torch.device) -> ModuleType:
    """The module that runs plans on `device`."""
    if device.type == "cuda" and backend.triton_available():
        return importlib.import_module("zerorng._ops.triton_launch")
    return twins


def _check_array(name: str, array: np.ndarray, dtype: np.dtype, *columns: int) -> None:
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{name} must be a numpy array, not a {type(array).__name__}.")
    if array.dtype != dtype or array.shape[1:] != columns or not array.ndim or not array.flags.c_contiguous:
        raise ValueError(
            f"{name} must be a C-contiguous {dtype} array of shape {['n', *columns]}, "
            f"but is {array.dtype} of shape {list(array.shape)} with strides {array.strides}."
        )


def _check_devices(device: torch.device, *others: TensorTable | Squares | None) -> None:
    for other in others:
        if other is not None and other.device != device:
            raise ValueError(f"One kernel cannot work on both {device} and {other.device}.")


def _move(name: str, table: TensorTable, pieces: Int64s, buffer: torch.Tensor, lane_starts: Int64s) -> None:
    _check_array("pieces", pieces, _INT64, 5)
    _check_array("lane_starts", lane_starts, _INT64)
    flat = raw_view(buffer, table.device)
    if native := _native(table.device):
        getattr(native, name)(table.slots, pieces, flat, lane_starts, torch.get_num_threads())
    else:
        getattr(_planned(table.device), name)(plans.move(table, pieces, buffer, lane_starts, pack=name == "pack"))


def pack(table: TensorTable, pieces: Int64s, buffer: torch.Tensor, lane_starts: Int64s) -> None:
    """Copy pieces to `buffer`, which has their dtype or widens 16 bits to float32.

    An empty slot writes -0.0, the identity of addition. A lane whose start is negative is skipped.
    """
    _move("pack", table, pieces, buffer, lane_starts)


def unpack(table: TensorTable, pieces: Int64s, buffer: torch.Tensor, lane_starts: Int64s) -> None:
    """Copy pieces from `buffer`, which has their dtype. Empty slots, and lanes whose start is negative, are skipped."""
    _move("unpack", table, pieces, buffer, lane_starts)


def ordered_sum(
    shards: TensorTable,
    pieces: Int64s,
    buffer: torch.Tensor,
    row_starts: Int64s,
    fresh: Bools,
    own: TensorTable | None = None,
    squares: Squares | None = None,
) -> None:
    """Set each piece of `shards` to ((shard + row 0) + row 1) + ..., in the dtype of `buffer`. Lanes are ignored.

    A row sits at `row_starts[r] + offset` in `buffer`; if its start is negative it is read from `own`, where an empty
    slot adds nothing. A shard whose `fresh[index]` is set starts from -0.0. The new values' squares go to `squares`,
    as in `sum_squares`, by its `row_of`.
    """
    Sums(shards, fresh, squares).add(pieces, buffer, row_starts, own)


@dataclass(frozen=True)
class Sums:
    """The arguments of `ordered_sum` that stay the same from chunk to chunk."""

    shards: TensorTable
    fresh: Bools
    squares: Squares | None

    def __post_init__(self) -> None:
        _check_array("fresh", self.fresh, _BOOL)
        if self.squares is not None and self.squares.row_of is not None:
            _check_array("row_of", self.squares.row_of, _INT64)
        _check_devices(self.shards.device, self.squares)

    @cached_property
    def for_native(self) -> tuple[object, ...]:
        squares = self.squares
        return self.shards.slots, self.fresh, squares and squares.words.numpy(), squares and squares.row_of

    def add(self, pieces: Int64s, buffer: torch.Tensor, row_starts: Int64s, own: TensorTable | None = None) -> None:
        device = self.shards.device
        _check_array("pieces", pieces, _INT64, 5)
        _check_array("row_starts", row_starts, _INT64)
        _check_devices(device, own)
        flat = raw_view(buffer, device)
        if native := _native(device):
            native.ordered_sum(self.for_native, pieces, flat, row_starts, own and own.slots, torch.get_num_threads())
        else:
            plan = plans.ordered_sum(self.shards, pieces, buffer, row_starts, self.fresh, own, self.squares)
            _planned(device).ordered_sum(plan)


def sum_squares(table: TensorTable, pieces: Int64s, squares: Squares, row_of: Int64s | None = None) -> None:
    """Add each piece's squares to row `row_of[index]`: to none if that is negative, to row 0 if it is not given.

    Pieces start on a block. The total is independent of the cuts if they also end on one, or at the parameter's end.
    An empty slot adds nothing.
    """
    _check_array("pieces", pieces, _INT64, 5)
    if row_of is not None:
        _check_array("row_of", row_of, _INT64)
    _check_devices(table.device, squares)
    if native := _native(table.device):
        native.sum_squares(table.slots, pieces, squares.words.numpy(), row_of, torch.get_num_threads())
    else:
        _planned(table.device).sum_squares(plans.sum_squares(table, pieces, squares, row_of))


def update(
    kind: str, tables: UpdateTables, pieces: Int64s, coefficients: Float64s, row_of: Int64s, divisor: float, clip: float
) -> None:
    """Take one "adam" or "sgd" step on the gradient `(grad / divisor) * clip`, leaving `grads` as they are.

    A parameter uses the row `coefficients[row_of[index]]`, or is skipped if that index is negative. A 16-bit one is
    updated through its master, except where the rounded master differs from it: there someone wrote to the parameter,
    so its value is taken. Lanes and offsets are ignored.
    """
    Update(kind, tables, coefficients, row_of, divisor, clip).apply(pieces)


@dataclass
class Update:
    """The arguments of `update` that stay the same from chunk to chunk."""

    kind: str
    tables: UpdateTables
    coefficients: Float64s
    row_of: Int64s
    divisor: float
    clip: float

    def __post_init__(self) -> None:
        if self.kind not in ROW_LENGTHS:
            raise ValueError(f"There is no fused update of kind {self.kind!r}: choose from {', '.join(ROW_LENGTHS)}.")
        _check_array("row_of", self.row_of, _INT64)
        if np.size(self.coefficients) == 0:  # An empty list of rows has no width to check.
            self.coefficients = np.empty((0, ROW_LENGTHS[self.kind]))
        _check_array("coefficients", self.coefficients, _FLOAT64, ROW_LENGTHS[self.kind])
        _check_devices(self.tables.params.device, *vars(self.tables).values())

    @cached_property
    def for_native(self) -> tuple[object, ...]:
        tables = self.tables
        slots = [table.slots for table in (tables.params, tables.grads, tables.masters, tables.first, tables.second)]
        return self.kind == "adam", *slots, self.coefficients, self.row_of, self.divisor, self.clip

    def apply(self, pieces: Int64s) -> None:
        device = self.tables.params.device
        _check_array("pieces", pieces, _INT64, 5)
        if native := _native(device):
            native.update(self.for_native, pieces, torch.get_num_threads())
        else:
            plan = plans.update(self.kind, self.tables, pieces, self.coefficients, self.row_of)
            _planned(device).update(plan, self.divisor, self.clip)
