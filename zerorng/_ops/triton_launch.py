"""Launches the Triton kernels: once for each dtype in a call, on the current stream, with no wait for the GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from zerorng._ops import backend, launch_args, triton_kernels
from zerorng._ops.rules import MAX_STATE_COUNT
from zerorng._ops.squares import WORDS, Squares
from zerorng._ops.tables import DTYPES, EMPTY, FLOAT16, FLOAT32, Int64s, Scale, upload
from zerorng._ops.triton_tiles import ARGUMENTS, JOB_WORDS
from zerorng._ops.verdict import CLIP, DIVISOR, VERDICT_WORDS, ScaleOnDevice

# The elements and warps of one program.
SHAPES = {"copy": (2048, 4), "sum_squares": (4096, 4), "ordered_sum": (2048, 4), "update": (1024, 4)}
OPTIONS = backend.triton_options()
_NO_WORDS = np.empty(0, dtype=np.int64)


def _by_dtype(spans: launch_args.Spans) -> Iterator[tuple[int, launch_args.Bools]]:
    for code in np.flatnonzero(np.bincount(spans.code)).tolist():
        yield code, spans.code == code


def _run(name: str, device: torch.device, programs: int, *arguments: Any, **constants: Any) -> None:
    # On any other device this is Triton's interpreter.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        getattr(triton_kernels, name)[(programs,)](*arguments, **constants, **OPTIONS)


class _Launch:
    """A kernel and its table of jobs, on the device. A job's own words are its `addresses`, then its `numbers`."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        numel: Int64s,
        addresses: Sequence[Int64s],
        numbers: Sequence[np.ndarray] = (),
        shared: Int64s = _NO_WORDS,
        *,
        aligned: bool = True,
        **constants: Any,
    ) -> None:
        tile, warps = SHAPES[name]
        tiles = (numel + (tile - 1)) // tile
        own_words = np.array([*addresses, *numbers])
        jobs = np.zeros((len(numel), JOB_WORDS.value), dtype=np.int64)
        jobs[:, 0], jobs[:, 1] = tiles.cumsum() - tiles, numel
        jobs[:, 2] = aligned & (np.bitwise_or.reduce(own_words[: len(addresses)]) % 16 == 0)
        jobs[:, ARGUMENTS.value : ARGUMENTS.value + len(own_words)] = own_words.T
        self._name, self._device, self._programs, self._count = name, device, int(tiles.sum()), len(jobs)
        self._words = upload(np.concatenate([jobs.ravel(), shared]), device)
        self._constants = constants | {"TILE": tile, "num_warps": warps}
        self._has_run = False

    def __call__(self, *arguments: Any) -> None:
        if self._has_run and self._words.is_cuda:  # This may be another stream than the one that allocated the table.
            self._words.record_stream(torch.cuda.current_stream(self._device))
        self._has_run = True
        _run(self._name, self._device, self._programs, self._words, self._count, *arguments, **self._constants)


def _on_pieces(
    name: str,
    spans: launch_args.Spans,
    chosen: launch_args.Bools,
    addresses: Sequence[Int64s],
    numbers: Sequence[np.ndarray] = (),
    shared: Int64s = _NO_WORDS,
    **constants: Any,
) -> _Launch:
    """The launch for the `chosen` pieces."""
    addresses, numbers = ([column[chosen] for column in columns] for columns in (addresses, numbers))
    return _Launch(name, spans.device, spans.pieces[chosen, launch_args.NUMEL], addresses, numbers, shared, **constants)


def _buffer_addresses(args: launch_args.Move) -> Int64s:
    return args.buffer.data_ptr() + args.buffer_starts * args.buffer.itemsize


def _row_addresses(squares: Squares | None, rows: Int64s) -> Int64s:
    return np.where(rows < 0, 0, (squares.words.data_ptr() if squares else 0) + rows * WORDS * 8)


def pack(args: launch_args.Move) -> None:
    addresses = [_buffer_addresses(args), args.spans.address]
    for code, chosen in _by_dtype(args.spans):
        _on_pieces("copy", args.spans, chosen, addresses, TO=DTYPES.index(args.buffer.dtype), FROM=code)()


def unpack(args: launch_args.Move) -> None:
    prepare_moves([args], [])()


def prepare_moves(unpacks: list[launch_args.Move], packs: list[launch_args.Move]) -> Callable[[], None]:
    """Pieces that keep their dtype move as 16-bit words, so one launch serves any mix of them."""
    rows: list[Int64s] = []  # (numel, to, from), by piece
    converting = [args for args in packs if (args.spans.code != DTYPES.index(args.buffer.dtype)).any()]
    plain = [args for args in packs if not any(args is other for other in converting)]
    for is_pack, args in [*((False, args) for args in unpacks), *((True, args) for args in plain)]:
        ends = [args.spans.address, _buffer_addresses(args)]
        numel = args.spans.pieces[:, launch_args.NUMEL] * (args.buffer.itemsize // 2)
        rows.append(np.stack([numel, *(ends[::-1] if is_pack else ends)], axis=1)[args.spans.code != EMPTY])
    launches: list[Callable[[], None]] = [partial(pack, args) for args in converting]
    if any(map(len, rows)):
        numel, *addresses = np.concatenate(rows).T
        device = (unpacks or packs)[0].spans.device
        launches.append(_Launch("copy", device, numel, addresses, TO=FLOAT16, FROM=FLOAT16))

    def run() -> None:
        for launch in launches:
            launch()

    return run


def ordered_sum(args: launch_args.Sum) -> None:
    itemsize, code = args.buffer.itemsize, DTYPES.index(args.buffer.dtype)
    rows = np.where(args.row_starts < 0, 0, args.buffer.data_ptr() + args.row_starts * itemsize)
    addresses = [args.shards.address, args.own.address, args.shards.pieces[:, launch_args.OFFSET] * itemsize]
    numbers = [args.fresh, _row_addresses(args.squares, args.square_rows)]
    shared, aligned = np.append(len(rows), rows), not (rows % 16).any()
    for own, chosen in _by_dtype(args.own):
        codes = {"CODE": max(code, FLOAT32), "ROW": code, "OWN": own}
        _on_pieces("ordered_sum", args.shards, chosen, addresses, numbers, shared, aligned=aligned, **codes)()


def sum_squares(args: launch_args.Norm) -> None:
    rows = _row_addresses(args.squares, args.square_rows)
    for code, chosen in _by_dtype(args.spans):
        if code != EMPTY:
            _on_pieces("sum_squares", args.spans, chosen, [args.spans.address], [rows], CODE=code)()


def norms(words: torch.Tensor, divisors: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(divisors)
    _run("norms", words.device, len(words), words, divisors, out, num_warps=1)
    return out


def decide(words: torch.Tensor, numbers: torch.Tensor, previous: torch.Tensor, verdict: torch.Tensor) -> None:
    _run("decide", words.device, 1, words, numbers, previous, verdict, num_warps=1)


def prepare_update(args: launch_args.Update) -> Callable[[launch_args.Float64s, Scale | ScaleOnDevice], None]:
    addresses = [spans.address for spans in (args.params, args.grads, args.masters, *args.state)]
    addresses += [np.zeros_like(args.rows)] * (MAX_STATE_COUNT - len(args.state))
    pieces, rule = args.params.pieces, args.rule
    places = pieces[:, launch_args.INDEX] << 32 | pieces[:, launch_args.START] & 0xFFFFFFFF
    numbers = [args.rows * rule.row_length, args.base_gaps, places]
    step = {"STEP": getattr(triton_kernels, f"{rule.name}_step"), "KEY": rule.row_length - 1}
    wide = np.maximum(args.params.code, FLOAT32)
    stored = [np.where(spans.code == EMPTY, wide, spans.code) for spans in (args.masters, args.state[0])]
    kinds, launches = np.stack([args.params.code, *stored, wide], axis=1), []
    for kind in np.unique(kinds, axis=0).tolist():
        codes = dict(zip(("PARAM", "MASTER", "STATE", "CODE"), kind, strict=True))
        launches.append(_on_pieces("update", args.params, (kinds == kind).all(1), addresses, numbers, **step, **codes))

    def run(coefficients: launch_args.Float64s, scale: Scale | ScaleOnDevice) -> None:
        words = np.concatenate([np.zeros(VERDICT_WORDS), coefficients.ravel()])
        if isinstance(scale, Scale):
            words[[DIVISOR, CLIP]] = scale
        numbers = upload(words, args.params.device)
        verdict, unknown = (numbers, 0) if isinstance(scale, Scale) else scale
        for launch in launches:
            launch(verdict, numbers[VERDICT_WORDS:], coefficients.size // (unknown + 1) if unknown else 0)

    return run
