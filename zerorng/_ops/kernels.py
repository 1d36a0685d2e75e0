"""The kernels of a sharded step. Each works on many pieces in one call, and gives the same bits on every backend.

`pieces` is an int64 array [n, 5] of (index, start, numel, lane, offset): the elements [start, start + numel) of
parameter `index`, which sit in a buffer at `lane_starts[lane] + offset`. The pieces of a call must not overlap where it
writes. A piece that lies outside its tensor or buffer raises ValueError before anything is written. On CUDA the work is
queued on the current stream. Writes do not advance autograd's version counters.
"""

from __future__ import annotations

import importlib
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
    row_of = None if squares is None else squares.row_of
    _check_array("pieces", pieces, _INT64, 5)
    _check_array("row_starts", row_starts, _INT64)
    _check_array("fresh", fresh, _BOOL)
    if row_of is not None:
        _check_array("row_of", row_of, _INT64)
    _check_devices(shards.device, own, squares)
    flat = raw_view(buffer, shards.device)
    if native := _native(shards.device):
        own_slots, words = own and own.slots, squares and squares.words.numpy()
        threads = torch.get_num_threads()
        native.ordered_sum(shards.slots, pieces, flat, row_starts, fresh, own_slots, words, row_of, threads)
    else:
        _planned(shards.device).ordered_sum(plans.ordered_sum(shards, pieces, buffer, row_starts, fresh, own, squares))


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
    if kind not in ROW_LENGTHS:
        raise ValueError(f"There is no fused update of kind {kind!r}: choose from {', '.join(ROW_LENGTHS)}.")
    _check_array("pieces", pieces, _INT64, 5)
    _check_array("row_of", row_of, _INT64)
    if np.size(coefficients) == 0:  # An empty list of rows has no width to check.
        coefficients = np.empty((0, ROW_LENGTHS[kind]))
    _check_array("coefficients", coefficients, _FLOAT64, ROW_LENGTHS[kind])
    device, others = tables.params.device, (tables.grads, tables.masters, tables.first, tables.second)
    _check_devices(device, *others)
    if native := _native(device):
        slots = [table.slots for table in (tables.params, *others)]
        getattr(native, kind)(*slots, pieces, coefficients, row_of, divisor, clip, torch.get_num_threads())
    else:
        _planned(device).update(plans.update(kind, tables, pieces, coefficients, row_of), divisor, clip)
