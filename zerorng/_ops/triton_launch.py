"""Runs plans with Triton: one launch for each dtype in a call, on the current stream, with no wait for the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from zerorng._ops import plans, triton_kernels
from zerorng._ops.squares import WORDS, Squares
from zerorng._ops.tables import DTYPES, EMPTY, FLOAT32, Int64s
from zerorng._ops.triton_tiles import ARGUMENTS, JOB_WORDS

# The elements and warps of one program.
SHAPES = {"copy": (2048, 4), "sum_squares": (4096, 4), "ordered_sum": (2048, 4), "update": (1024, 4)}
# Fusing a multiply with an add, or flushing subnormals, would change the bits.
OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
_NO_WORDS = np.empty(0, dtype=np.int64)


def _by_dtype(spans: plans.Spans) -> Iterator[tuple[int, plans.Bools]]:
    for code in np.flatnonzero(np.bincount(spans.code)).tolist():
        yield code, spans.code == code


def _launch(
    name: str,
    spans: plans.Spans,
    chosen: plans.Bools,
    addresses: Sequence[Int64s],
    numbers: Sequence[np.ndarray] = (),
    shared: Int64s = _NO_WORDS,
    *,
    aligned: bool = True,
    **constants: int,
) -> None:
    """Run a kernel on the `chosen` pieces. A job's own words are its `addresses`, then its `numbers`."""
    tile, warps = SHAPES[name]
    numel = spans.pieces[chosen, plans.NUMEL]
    tiles = (numel + (tile - 1)) // tile
    own_words = np.array([*addresses, *numbers])[:, chosen]
    jobs = np.zeros((len(numel), JOB_WORDS.value), dtype=np.int64)
    jobs[:, 0], jobs[:, 1] = tiles.cumsum() - tiles, numel
    jobs[:, 2] = aligned & (np.bitwise_or.reduce(own_words[: len(addresses)]) % 16 == 0)
    jobs[:, ARGUMENTS.value : ARGUMENTS.value + len(own_words)] = own_words.T
    words, device = torch.from_numpy(np.concatenate([jobs.ravel(), shared])), spans.table.device
    on_gpu = device.type == "cuda"  # Else this is Triton's interpreter.
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        if on_gpu:  # torch reuses neither the pinned block nor its copy before the stream is past them.
            words = words.pin_memory().to(device, non_blocking=True)
        kernel: Any = getattr(triton_kernels, name)
        kernel[(int(tiles.sum()),)](words, len(jobs), **constants, TILE=tile, num_warps=warps, **OPTIONS)


def _buffer_addresses(plan: plans.Move) -> Int64s:
    return plan.buffer.data_ptr() + plan.positions * plan.buffer.itemsize


def _row_addresses(squares: Squares | None, rows: Int64s) -> Int64s:
    return np.where(rows < 0, 0, (squares.words.data_ptr() if squares else 0) + rows * WORDS * 8)


def pack(plan: plans.Move) -> None:
    addresses = [_buffer_addresses(plan), plan.spans.address]
    for code, chosen in _by_dtype(plan.spans):
        _launch("copy", plan.spans, chosen, addresses, TO=DTYPES.index(plan.buffer.dtype), FROM=code)


def unpack(plan: plans.Move) -> None:
    addresses = [plan.spans.address, _buffer_addresses(plan)]
    for code, chosen in _by_dtype(plan.spans):
        if code != EMPTY:
            _launch("copy", plan.spans, chosen, addresses, TO=code, FROM=code)


def ordered_sum(plan: plans.Sum) -> None:
    itemsize, code = plan.buffer.itemsize, DTYPES.index(plan.buffer.dtype)
    rows = np.where(plan.row_starts < 0, 0, plan.buffer.data_ptr() + plan.row_starts * itemsize)
    addresses = [plan.shards.address, plan.own.address, plan.shards.pieces[:, plans.OFFSET] * itemsize]
    numbers = [plan.fresh, _row_addresses(plan.squares, plan.square_rows)]
    shared, aligned = np.append(len(rows), rows), not (rows % 16).any()
    for own, chosen in _by_dtype(plan.own):
        _launch("ordered_sum", plan.shards, chosen, addresses, numbers, shared, aligned=aligned, CODE=code, OWN=own)


def sum_squares(plan: plans.Norm) -> None:
    rows = _row_addresses(plan.squares, plan.square_rows)
    for code, chosen in _by_dtype(plan.spans):
        if code != EMPTY:
            _launch("sum_squares", plan.spans, chosen, [plan.spans.address], [rows], CODE=code)


def update(plan: plans.Update, divisor: float, clip: float) -> None:
    addresses = [spans.address for spans in (plan.params, plan.grads, plan.masters, plan.first, plan.second)]
    shared = np.concatenate([[float(divisor), float(clip)], plan.coefficients.ravel()]).view(np.int64)
    places, adam = 2 + plan.rows * plan.coefficients.shape[1], plan.kind == "adam"
    for code, chosen in _by_dtype(plan.params):
        _launch(
            "update", plan.params, chosen, addresses, [places], shared, ADAM=adam, PARAM=code, CODE=max(code, FLOAT32)
        )
