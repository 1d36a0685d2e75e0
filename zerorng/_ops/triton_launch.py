"""Launches the Triton kernels: once for each dtype in a call, on the current stream, with no wait for the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from zerorng._ops import backend, launch_args, triton_kernels
from zerorng._ops.rules import MAX_STATE_COUNT
from zerorng._ops.squares import WORDS, Squares
from zerorng._ops.tables import DTYPES, EMPTY, FLOAT32, Int64s, Scale
from zerorng._ops.triton_tiles import ARGUMENTS, JOB_WORDS

# The elements and warps of one program.
SHAPES = {"copy": (2048, 4), "sum_squares": (4096, 4), "ordered_sum": (2048, 4), "update": (1024, 4)}
OPTIONS = backend.triton_options()
_NO_WORDS = np.empty(0, dtype=np.int64)


def _by_dtype(spans: launch_args.Spans) -> Iterator[tuple[int, launch_args.Bools]]:
    for code in np.flatnonzero(np.bincount(spans.code)).tolist():
        yield code, spans.code == code


def _launch(
    name: str,
    spans: launch_args.Spans,
    chosen: launch_args.Bools,
    addresses: Sequence[Int64s],
    numbers: Sequence[np.ndarray] = (),
    shared: Int64s = _NO_WORDS,
    *,
    aligned: bool = True,
    **constants: Any,
) -> None:
    """Run a kernel on the `chosen` pieces. A job's own words are its `addresses`, then its `numbers`."""
    tile, warps = SHAPES[name]
    numel = spans.pieces[chosen, launch_args.NUMEL]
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


def _buffer_addresses(args: launch_args.Move) -> Int64s:
    return args.buffer.data_ptr() + args.buffer_starts * args.buffer.itemsize


def _row_addresses(squares: Squares | None, rows: Int64s) -> Int64s:
    return np.where(rows < 0, 0, (squares.words.data_ptr() if squares else 0) + rows * WORDS * 8)


def pack(args: launch_args.Move) -> None:
    addresses = [_buffer_addresses(args), args.spans.address]
    for code, chosen in _by_dtype(args.spans):
        _launch("copy", args.spans, chosen, addresses, TO=DTYPES.index(args.buffer.dtype), FROM=code)


def unpack(args: launch_args.Move) -> None:
    addresses = [args.spans.address, _buffer_addresses(args)]
    for code, chosen in _by_dtype(args.spans):
        if code != EMPTY:
            _launch("copy", args.spans, chosen, addresses, TO=code, FROM=code)


def ordered_sum(args: launch_args.Sum) -> None:
    itemsize, code = args.buffer.itemsize, DTYPES.index(args.buffer.dtype)
    rows = np.where(args.row_starts < 0, 0, args.buffer.data_ptr() + args.row_starts * itemsize)
    addresses = [args.shards.address, args.own.address, args.shards.pieces[:, launch_args.OFFSET] * itemsize]
    numbers = [args.fresh, _row_addresses(args.squares, args.square_rows)]
    shared, aligned = np.append(len(rows), rows), not (rows % 16).any()
    for own, chosen in _by_dtype(args.own):
        _launch("ordered_sum", args.shards, chosen, addresses, numbers, shared, aligned=aligned, CODE=code, OWN=own)


def sum_squares(args: launch_args.Norm) -> None:
    rows = _row_addresses(args.squares, args.square_rows)
    for code, chosen in _by_dtype(args.spans):
        if code != EMPTY:
            _launch("sum_squares", args.spans, chosen, [args.spans.address], [rows], CODE=code)


def update(args: launch_args.Update, scale: Scale) -> None:
    addresses = [spans.address for spans in (args.params, args.grads, args.masters, *args.state)]
    addresses += [np.zeros_like(args.rows)] * (MAX_STATE_COUNT - len(args.state))
    shared = np.concatenate([np.array(scale, dtype=np.float64), args.coefficients.ravel()]).view(np.int64)
    places, step = len(scale) + args.rows * args.rule.row_length, getattr(triton_kernels, f"{args.rule.name}_step")
    for code, chosen in _by_dtype(args.params):
        _launch(
            "update", args.params, chosen, addresses, [places], shared, STEP=step, PARAM=code, CODE=max(code, FLOAT32)
        )
