"""Dropout on CUDA, with the masks of the CPU. Importing this module imports Triton."""

# Triton reads annotations as its own types, so pointers have none.
# ruff: noqa: ANN001
# mypy: ignore-errors

import struct

import torch
import triton
import triton.language as tl

from zerorng._ops.launch_args import Mask
from zerorng._ops.tables import DTYPES
from zerorng._ops.triton_tiles import narrow, widen

BLOCKS = 512  # Philox blocks, of four elements each, to a program


@triton.jit(do_not_specialize=["rows", "run", "first", "row_stride", "key", "counter_high", "threshold"])
def dropout_kernel(
    out,
    x,
    rows: tl.int64,
    run: tl.int64,
    first: tl.int64,
    row_stride: tl.int64,
    key: tl.int64,
    counter_high: tl.int64,
    threshold: tl.int64,
    scale: tl.float32,
    CODE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    word = tl.arange(0, 4)[None, :]
    if ALIGNED:  # Every row is whole blocks, so memory is read in order and in vectors.
        row_blocks = run // 4
        block = first // 4 + slot
        if rows > 1:
            block += slot // row_blocks * (row_stride // 4 - row_blocks)
        index = slot[:, None] * 4 + word
        inside = (slot < row_blocks * rows)[:, None]
    else:  # Each row gets as many blocks as it could touch.
        row_blocks = (run + 6) // 4
        row = slot // row_blocks
        start = first + row * row_stride
        block = start // 4 + slot % row_blocks
        column = (block * 4 - start)[:, None] + word
        index = row[:, None] * run + column
        inside = (row < rows)[:, None] & (column >= 0) & (column < run)

    high = tl.zeros_like(block) + counter_high
    w0, w1, w2, w3 = tl.philox(
        key, block.to(tl.uint32), (block >> 32).to(tl.uint32), high.to(tl.uint32), (high >> 32).to(tl.uint32), 10
    )
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(BLOCKS, 4)
    factors = tl.where(words >= threshold.to(tl.uint32), scale, 0.0)
    tl.store(out + index, narrow(widen(tl.load(x + index, inside), CODE) * factors, CODE), inside)


def launch(out: torch.Tensor, x: torch.Tensor, mask: Mask, first: int, row_stride: int) -> None:
    """As `dropout.reference`, on the current stream of `x`'s device."""
    rows, run = x.shape
    aligned = run % 4 == first % 4 == row_stride % 4 == 0
    blocks = rows * (run // 4 if aligned else (run + 6) // 4)
    key, counter_high = struct.unpack("<2q", struct.pack("<4I", *mask.key))
    code = DTYPES.index(x.dtype)
    if x.itemsize == 2:  # The kernels convert 16-bit floats from and to their bits.
        out, x = out.view(torch.int16), x.view(torch.int16)
    arguments = rows, run, first, row_stride, key, counter_high, mask.threshold, mask.scale, code, aligned, BLOCKS
    with torch.cuda.device_of(x):
        dropout_kernel[(triton.cdiv(blocks, BLOCKS),)](out, x, *arguments, enable_fp_fusion=False)
