"""The arguments of the reference and Triton kernels: pieces checked against their tables and buffers.

They hold only the pieces that have work, and are complete before anything is written. kernels/pieces.cpp makes the same
checks for native code. Dropout has no pieces, and takes a `Mask`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from zerorng._ops.compact import CODED_BLOCK_BYTES
from zerorng._ops.rules import Rule
from zerorng._ops.squares import BLOCK_NUMEL, Squares
from zerorng._ops.tables import BFLOAT16, DTYPES, EMPTY, FLOAT32, INT8, INT16, UINT8, Int64s, TensorTable, UpdateTables

Bools = npt.NDArray[np.bool_]
Float64s = npt.NDArray[np.float64]
INDEX, START, NUMEL, SEGMENT, OFFSET = range(5)
_ITEMSIZES = np.array([dtype.itemsize if dtype else 0 for dtype in DTYPES])


class Spans(NamedTuple):
    """The memory of each piece in one table. A piece with no tensor there has the code EMPTY and the address 0."""

    tensors: list[torch.Tensor | None]  # The table's own list. A cached launch must not keep the table alive.
    device: torch.device
    pieces: Int64s
    first: Int64s  # The piece's first element within its tensor.
    code: Int64s
    address: Int64s

    def views(self) -> Iterator[torch.Tensor | None]:
        """Each piece as a flat tensor. Like the other kernels, writing to it leaves autograd's version alone."""
        rows = zip(self.pieces.tolist(), self.first.tolist(), self.code.tolist(), strict=True)
        for piece, first, code in rows:
            tensor = None if code == EMPTY else self.tensors[piece[INDEX]]
            yield None if tensor is None else tensor.data.view(-1)[first : first + piece[NUMEL]]


def _at(name: str, array: np.ndarray, rows: Int64s) -> np.ndarray:
    _check_rows(name, len(array), rows)
    return array[rows]


def _check_rows(name: str, size: int, rows: Int64s) -> None:
    outside = (rows < 0) | (rows >= size)
    if outside.any():
        raise ValueError(f"{name} has no entry {rows[outside][0]}: it has {size}.")


def _find(name: str, table: TensorTable, pieces: Int64s, wanted: Bools | None = None) -> Spans:
    if wanted is None:
        slots = _at(name, table.columns(), pieces[:, INDEX])
    else:
        slots = np.zeros((len(pieces), 4), dtype=np.int64)
        slots[wanted] = _at(name, table.columns(), pieces[wanted, INDEX])
    address, code, origin, size = slots.T
    start, numel = pieces[:, START], pieces[:, NUMEL]
    first = start - origin
    outside = (code != EMPTY) & ((start < origin) | (numel < 0) | (numel > size - first))
    if outside.any():
        k = outside.argmax()
        raise ValueError(
            f"A piece of {numel[k]} elements at {start[k]} lies outside {name}[{pieces[k, INDEX]}], "
            f"which holds {size[k]} at {origin[k]}."
        )
    return Spans(table.tensors, table.device, pieces, first, code, address + first * _ITEMSIZES[code])


def _check_dtypes(name: str, spans: Spans, needed: Int64s | int, excused: Bools | bool = False) -> None:
    wrong = (spans.code != needed) & np.logical_not(excused)
    if wrong.any():
        k = wrong.argmax()
        held, want = (DTYPES[code] for code in (spans.code[k], np.broadcast_to(needed, wrong.shape)[k]))
        message = f"{name}[{spans.pieces[k, INDEX]}] holds {held or 'nothing'} where {want} is needed."
        raise ValueError(message.replace("torch.", ""))


def _find_as(name: str, table: TensorTable, pieces: Int64s, code: int, wanted: Bools | None = None) -> Spans:
    """For reading: a slot may also be empty, or have 16 bits where float32 is wanted."""
    spans = _find(name, table, pieces, wanted)
    _check_dtypes(name, spans, code, spans.code < FLOAT32 if code == FLOAT32 else spans.code == EMPTY)
    return spans


def _require(name: str, table: TensorTable, pieces: Int64s, code: Int64s | int, wanted: Bools | None = None) -> Spans:
    spans = _find(name, table, pieces, wanted)
    _check_dtypes(name, spans, code, False if wanted is None else ~wanted)
    return spans


def _buffer_starts(buffer: torch.Tensor, pieces: Int64s, starts: Int64s) -> Int64s:
    size, offset, numel = buffer.numel(), pieces[:, OFFSET], pieces[:, NUMEL]
    outside = (offset < 0) | (offset > size - starts) | (numel < 0) | (numel > size - starts - offset)
    if outside.any():
        k = outside.argmax()
        raise ValueError(
            f"A piece of {numel[k]} elements at {starts[k]} + {offset[k]} lies outside the buffer, which holds {size}."
        )
    return starts + offset


def _square_rows(pieces: Int64s, squares: Squares | None, row_of: Int64s | None) -> Int64s:
    if squares is None:
        return np.full(len(pieces), -1)
    rows = np.zeros(len(pieces), dtype=np.int64) if row_of is None else _at("row_of", row_of, pieces[:, INDEX])
    starts = pieces[rows >= 0, START]
    if (starts % BLOCK_NUMEL).any():
        raise ValueError(f"Squares need pieces that start on a block, not at {starts[starts % BLOCK_NUMEL != 0][0]}.")
    _check_rows("squares", len(squares.words), rows[rows >= 0])
    return rows


def _nonempty(pieces: Int64s) -> Int64s:
    return pieces[pieces[:, NUMEL] != 0]


class Move(NamedTuple):
    """The arguments of `pack` and `unpack`."""

    spans: Spans
    buffer: torch.Tensor
    buffer_starts: Int64s  # Each piece's first element in the buffer.


def move(table: TensorTable, pieces: Int64s, buffer: torch.Tensor, segment_starts: Int64s, *, pack: bool) -> Move:
    pieces = _nonempty(pieces)
    starts = _at("segment_starts", segment_starts, pieces[:, SEGMENT])
    pieces, code = pieces[starts >= 0], DTYPES.index(buffer.dtype)
    buffer_starts = _buffer_starts(buffer, pieces, starts[starts >= 0])
    if pack:
        return Move(_find_as("table", table, pieces, code), buffer, buffer_starts)
    spans = _find("table", table, pieces)
    _check_dtypes("table", spans, code, spans.code == EMPTY)
    return Move(spans, buffer, buffer_starts)


class Sum(NamedTuple):
    """The arguments of `ordered_sum`."""

    shards: Spans
    own: Spans
    buffer: torch.Tensor
    row_starts: Int64s
    fresh: Bools
    squares: Squares | None
    square_rows: Int64s  # Negative for none.


def ordered_sum(
    shards: TensorTable,
    pieces: Int64s,
    buffer: torch.Tensor,
    row_starts: Int64s,
    fresh: Bools,
    own: TensorTable | None,
    squares: Squares | None,
) -> Sum:
    pieces, code = _nonempty(pieces), DTYPES.index(buffer.dtype)
    if (row_starts >= 0).any():
        _buffer_starts(buffer, pieces, np.full(len(pieces), row_starts.max()))
    reads_own = np.full(len(pieces), own is not None and (row_starts < 0).any())
    return Sum(
        _require("shards", shards, pieces, max(code, FLOAT32)),
        _find_as("own", own or shards, pieces, code, reads_own),
        buffer,
        row_starts,
        _at("fresh", fresh, pieces[:, INDEX]),
        squares,
        _square_rows(pieces, squares, squares.row_of if squares else None),
    )


class Norm(NamedTuple):
    """The arguments of `sum_squares`."""

    spans: Spans
    squares: Squares
    square_rows: Int64s


def sum_squares(table: TensorTable, pieces: Int64s, squares: Squares, row_of: Int64s | None) -> Norm:
    pieces = _nonempty(pieces)
    rows = _square_rows(pieces, squares, row_of)
    return Norm(_find("table", table, pieces[rows >= 0]), squares, rows[rows >= 0])


class Update(NamedTuple):
    """The arguments of `update`. A state table that a piece's row doesn't use is EMPTY there."""

    rule: Rule
    params: Spans
    grads: Spans
    masters: Spans
    state: tuple[Spans, ...]
    rows: Int64s  # Each piece's row of coefficients.
    base_gaps: Int64s  # For coded state, the bytes from a piece's first code to its first base.


def update(rule: Rule, tables: UpdateTables, pieces: Int64s, state_used: Sequence[int], row_of: Int64s) -> Update:
    """`state_used` has a count for each row of coefficients. Their values may change from one launch to the next."""
    pieces = _nonempty(pieces)
    rows = _at("row_of", row_of, pieces[:, INDEX])
    pieces, rows = pieces[rows >= 0], rows[rows >= 0]
    _check_rows("coefficients", len(state_used), rows)
    params = _find("params", tables.params, pieces)
    _check_dtypes("params", params, FLOAT32, params.code != EMPTY)
    code = np.maximum(params.code, FLOAT32)
    used = np.array(state_used, dtype=np.int64)[rows]
    grads, is_single = _require("grads", tables.grads, pieces, code), code == FLOAT32
    masters = _find("masters", tables.masters, pieces, params.code < FLOAT32)
    _check_dtypes("masters", masters, code, (params.code >= FLOAT32) | np.isin(masters.code, (INT16, INT8)))
    stored = _find("state[0]", tables.state[0], pieces, used > 0).code
    stored = np.where(is_single & np.isin(stored, (BFLOAT16, UINT8)), stored, code)
    state = tuple(_require(f"state[{k}]", table, pieces, stored, k < used) for k, table in enumerate(tables.state))
    return Update(rule, params, grads, masters, state, rows, _base_gaps(tables.state, state))


def _base_gaps(tables: Sequence[TensorTable], state: Sequence[Spans]) -> Int64s:
    gaps = np.zeros(len(state[0].pieces), dtype=np.int64)
    for k, (table, spans) in enumerate(zip(tables, state, strict=True)):
        if not (is_coded := spans.code == UINT8).any():
            continue
        pieces, first = spans.pieces[is_coded], spans.first[is_coded]
        codes = table.columns()[pieces[:, INDEX], 3] // CODED_BLOCK_BYTES * BLOCK_NUMEL
        own = codes - first + first // BLOCK_NUMEL * 2
        wrong = (first % BLOCK_NUMEL != 0) | (first + pieces[:, NUMEL] > codes) | ((own != gaps[is_coded]) & (k > 0))
        if wrong.any():
            index, start = pieces[wrong.argmax(), [INDEX, START]]
            raise ValueError(f"A piece at {start} does not fit the blocks of state[{k}][{index}].")
        gaps[is_coded] = own
    return gaps


class Mask(NamedTuple):
    """A dropout mask, as the numbers that decide which elements are kept, and what they are multiplied by."""

    key: Sequence[int]
    threshold: int
    scale: float

    @classmethod
    def of(cls, key: Sequence[int], p: float) -> Mask:
        return cls(key, min(round(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0.0)
