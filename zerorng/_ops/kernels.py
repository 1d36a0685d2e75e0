"""The kernels of a sharded step. Each works on many pieces in one call, and gives the same bits on every backend.

`pieces` is an int64 array [n, 5] of (index, start, numel, segment, offset): the elements [start, start + numel) of
parameter `index`, which sit in a buffer at `segment_starts[segment] + offset`. A segment is one rank's part of a chunk.
The pieces of a call must not overlap where it writes. A piece that lies outside its tensor or buffer raises ValueError
before anything is written. On CUDA the work is queued on the current stream. Writes do not advance autograd's version
counters.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from zerorng._ops import backend, launch_args, reference
from zerorng._ops.launch_args import Bools, Float64s
from zerorng._ops.rules import Rule
from zerorng._ops.squares import Squares
from zerorng._ops.tables import Int64s, Scale, TensorTable, UpdateTables, raw_view, upload
from zerorng._ops.verdict import CLIP_EPSILON, ScaleOnDevice

_CPU = torch.device("cpu")
_INT64, _FLOAT64, _BOOL = np.dtype(np.int64), np.dtype(np.float64), np.dtype(np.bool_)


def _native(device: torch.device) -> ModuleType | None:
    return backend.native() if device == _CPU else None


def _launcher(device: torch.device) -> ModuleType:
    """The module that runs the kernels on `device` where native code doesn't."""
    if device.type == "cuda" and backend.triton_available():
        return importlib.import_module("zerorng._ops.triton_launch")
    return reference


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


def _move(name: str, table: TensorTable, pieces: Int64s, buffer: torch.Tensor, segment_starts: Int64s) -> None:
    _check_array("pieces", pieces, _INT64, 5)
    _check_array("segment_starts", segment_starts, _INT64)
    flat = raw_view(buffer, table.device)
    if native := _native(table.device):
        getattr(native, name)(table.slots, pieces, flat, segment_starts, torch.get_num_threads())
    else:
        args = launch_args.move(table, pieces, buffer, segment_starts, pack=name == "pack")
        getattr(_launcher(table.device), name)(args)


def pack(table: TensorTable, pieces: Int64s, buffer: torch.Tensor, segment_starts: Int64s) -> None:
    """Copy pieces to `buffer`, which has their dtype or widens 16 bits to float32.

    An empty slot writes -0.0, the identity of addition. A segment whose start is negative is skipped.
    """
    _move("pack", table, pieces, buffer, segment_starts)


def unpack(table: TensorTable, pieces: Int64s, buffer: torch.Tensor, segment_starts: Int64s) -> None:
    """Copy pieces from `buffer`, which has their dtype. Empty slots and segments with a negative start are skipped."""
    _move("unpack", table, pieces, buffer, segment_starts)


class Move(NamedTuple):
    """The arguments of one `pack` or `unpack`."""

    table: TensorTable
    pieces: Int64s
    buffer: torch.Tensor
    segment_starts: Int64s


def prepare_moves(unpacks: Sequence[Move], packs: Sequence[Move]) -> Callable[[], None]:
    """Plan these moves once, as one launch. None may read what another writes, or write where another does.

    The result may be called for as long as the tables' slots stay as they are. It does not keep the tables alive.
    """
    moves = [(name, move) for name, each in (("unpack", unpacks), ("pack", packs)) for move in each]
    device, calls = moves[0][1].table.device, []
    for name, (table, pieces, buffer, segment_starts) in moves:
        _check_array("pieces", pieces, _INT64, 5)
        _check_array("segment_starts", segment_starts, _INT64)
        _check_devices(device, table)
        calls.append((name, (table.slots, pieces, raw_view(buffer, device), segment_starts), buffer))
    if (native := _native(device)) is None:
        planned = [launch_args.move(*move, pack=name == "pack") for name, move in moves]
        run: Callable[[], None] = _launcher(device).prepare_moves(planned[: len(unpacks)], planned[len(unpacks) :])
        return run

    def run_natively() -> None:
        for name, arguments, _ in calls:
            getattr(native, name)(*arguments, torch.get_num_threads())

    return run_natively


@dataclass(frozen=True)
class Sums:
    """Where the ranks' gradients are added up: the arguments of the ordered sum that stay the same from chunk to chunk.

    A shard whose `fresh[index]` is set starts from -0.0. The new values' squares go to `squares`, as in `sum_squares`,
    by its `row_of`.
    """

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
        """Set each piece of `shards` to ((shard + row 0) + row 1) + ..., in the dtype of `buffer` or else in float32.

        A row sits at `row_starts[r] + offset` in `buffer`; if its start is negative it is read from `own`, where an
        empty slot adds nothing. Segments are ignored.
        """
        device = self.shards.device
        _check_array("pieces", pieces, _INT64, 5)
        _check_array("row_starts", row_starts, _INT64)
        _check_devices(device, own)
        flat = raw_view(buffer, device)
        if native := _native(device):
            native.ordered_sum(self.for_native, pieces, flat, row_starts, own and own.slots, torch.get_num_threads())
        else:
            args = launch_args.ordered_sum(self.shards, pieces, buffer, row_starts, self.fresh, own, self.squares)
            _launcher(device).ordered_sum(args)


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
        _launcher(table.device).sum_squares(launch_args.sum_squares(table, pieces, squares, row_of))


def norms(words: torch.Tensor, divisors: Float64s) -> torch.Tensor:
    """`sqrt_total(total) / divisor` for each row of the words of `Squares`, as doubles on their device."""
    found: torch.Tensor = _launcher(words.device).norms(words, upload(divisors, words.device))
    return found


def decide(
    words: torch.Tensor, divisor: float, max_norm: float, known_skips: int, previous: torch.Tensor, out: torch.Tensor
) -> None:
    """Write to `out` the verdict on one flat row of words, given the `previous` step's verdict, or zeros.

    `known_skips` is how many skipped steps the host has heard of.
    """
    numbers = upload(np.array([divisor, max_norm, CLIP_EPSILON, known_skips], dtype=np.float64), words.device)
    _launcher(words.device).decide(words, numbers, previous, out)


class LaunchCache:
    """The last launch that was planned for some purpose, and all that it was planned from."""

    def __init__(self) -> None:
        self._entry: tuple[object, Any] | None = None

    def get(self, key: object, plan: Callable[[], Any]) -> Any:
        """The result of `plan()`, which must depend on nothing that `key` leaves out."""
        if self._entry is None or self._entry[0] != key:
            self._entry = key, plan()
        return self._entry[1]


@dataclass
class Update:
    """One step of a fused optimizer, to be applied a few pieces at a time. It leaves the gradients as they are.

    A parameter uses the row `coefficients[row_of[index]]`, or is skipped if that index is negative. A 16-bit one is
    updated through its master, except where the rounded master differs from it: there someone wrote to the parameter,
    so its value is taken. With a `cache`, steps that differ only in their numbers are planned once.
    """

    rule: Rule
    tables: UpdateTables
    coefficients: Float64s
    row_of: Int64s
    scale: Scale | ScaleOnDevice
    cache: LaunchCache | None = None
    threads: int | None = None  # of native code; by default torch's

    def __post_init__(self) -> None:
        rule, tables = self.rule, self.tables
        if len(tables.state) != rule.state_count:
            raise ValueError(f"{rule.name} takes {rule.state_count} state tables, not {len(tables.state)}.")
        _check_array("row_of", self.row_of, _INT64)
        if np.size(self.coefficients) == 0:  # An empty list of rows has no width to check.
            self.coefficients = np.empty((0, rule.row_length))
        _check_array("coefficients", self.coefficients, _FLOAT64, rule.row_length)
        _check_devices(tables.params.device, tables.grads, tables.masters, *tables.state)

    @cached_property
    def for_native(self) -> tuple[object, ...]:
        tables = self.tables
        slots = tables.params.slots, tables.grads.slots, tables.masters.slots
        state = tuple(table.slots for table in tables.state)
        return self.rule.id, *slots, state, self.coefficients, self.row_of, *self.scale

    @property
    def is_on_host(self) -> bool:
        return self.tables.params.device == _CPU

    def apply(self, pieces: Int64s) -> None:
        """Update these pieces, and their masters and state. Segments and offsets are ignored."""
        device = self.tables.params.device
        _check_array("pieces", pieces, _INT64, 5)
        if isinstance(self.scale, Scale) and (native := _native(device)):
            native.update(self.for_native, pieces, self.threads or torch.get_num_threads())  # Last: see `Alone`.
        else:
            self._launch(device, pieces)

    def _launch(self, device: torch.device, pieces: Int64s) -> None:
        rule, tables, launcher = self.rule, self.tables, _launcher(device)
        sets = 1 if isinstance(self.scale, Scale) else self.scale.unknown + 1
        rows = self.coefficients[: len(self.coefficients) // sets].tolist()
        used = [rule.state_used(rule.row_type(*row)) for row in rows]
        stamps = [table.stamp() for table in (tables.params, tables.grads, tables.masters, *tables.state)]
        launch = (self.cache or LaunchCache()).get(
            (launcher, rule.id, used, self.row_of.tobytes(), pieces.tobytes(), stamps),
            lambda: launcher.prepare_update(launch_args.update(rule, tables, pieces, used, self.row_of)),
        )
        launch(self.coefficients, self.scale)
