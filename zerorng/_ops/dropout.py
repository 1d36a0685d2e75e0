"""Counter-based dropout: an element's fate depends on the key and on its position in the unsplit tensor alone.

The element at row-major position `i` is kept if word `i` of the key's Philox sequence is at least `p * 2**32`. It is
multiplied by `1 / (1 - p)` or by 0, so that a NaN stays visible, as in torch. Saved runs depend on this definition.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zerorng._ops import backend, philox, tables
from zerorng._ops.launch_args import Mask

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PART_NUMEL = {"cpu": 1 << 16, "other": 1 << 22}  # bounds the reference's int64 temporaries


def dropout(x: Tensor, key: Sequence[int], p: float, starts: Sequence[int], full_shape: Sequence[int]) -> Tensor:
    """Drop out `x`, which is the box at index `starts` of a tensor of `full_shape`. Keeps `x`'s memory layout."""
    out = torch.empty_like(x)
    if x.numel() == 0:
        return out
    source = x.contiguous()
    target = out if out.is_contiguous() else torch.empty_like(source)
    mask, kernel = Mask.of(key, p), _kernel_for(x)
    whole = x.shape == tuple(full_shape) and not any(starts)
    firsts, rows, row_stride = ([0], 1, 0) if whole else _runs(x.shape, starts, full_shape)
    if len(firsts) == 1:
        kernel(target.view(rows, -1), source.view(rows, -1), mask, firsts[0], row_stride)
    else:
        source_slabs, target_slabs = source.view(len(firsts), rows, -1), target.view(len(firsts), rows, -1)
        for slab, first in enumerate(firsts):
            kernel(target_slabs[slab], source_slabs[slab], mask, first, row_stride)
    return out if target is out else out.copy_(target)


def _runs(shape: Sequence[int], starts: Sequence[int], full_shape: Sequence[int]) -> tuple[list[int], int, int]:
    """Cut a box into slabs of evenly spaced runs of consecutive positions.

    Returns each slab's first position, the runs in a slab, and their spacing. One split dimension makes one slab.
    """
    first, stride = 0, 1
    merged = [(1, 1)]  # (length, stride), innermost first; neighbours that step evenly become one
    for length, start, full_length in zip(reversed(shape), reversed(starts), reversed(full_shape), strict=True):
        if math.prod(merged[-1]) == stride:
            merged[-1] = (merged[-1][0] * length, merged[-1][1])
        elif length > 1:
            merged.append((length, stride))
        first += start * stride
        stride *= full_length
    rows, row_stride = merged[1] if len(merged) > 1 else (1, 0)
    steps = [range(0, length * step, step) for length, step in reversed(merged[2:])]
    return [first + sum(offsets) for offsets in itertools.product(*steps)], rows, row_stride


# Each kernel takes contiguous matrices, whose element (row, column) is at position first + row * row_stride + column.


def reference(out: Tensor, x: Tensor, mask: Mask, first: int, row_stride: int) -> None:
    """Plain torch, for any device and dtype."""
    part_numel = _PART_NUMEL.get(x.device.type, _PART_NUMEL["other"])
    rows, run = x.shape
    part_rows = max(1, part_numel // run)
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    for row, column in itertools.product(range(0, rows, part_rows), range(0, run, part_numel)):
        part = slice(row, row + part_rows), slice(column, column + part_numel)
        values = x[part].to(wide)
        row_starts = torch.arange(row, row + len(values), device=x.device) * row_stride + (first + column)
        kept = philox.words(mask.key, row_starts, values.shape[1]) >= mask.threshold
        out[part] = values * kept.to(wide).mul_(mask.scale)


def _native(out: Tensor, x: Tensor, mask: Mask, first: int, row_stride: int) -> None:
    extension: Any = backend.native()
    extension.dropout(
        out.data_ptr(), x.data_ptr(), tables.DTYPES.index(x.dtype), *x.shape, first, row_stride,
        tuple(mask.key), mask.threshold, mask.scale, torch.get_num_threads(),
    )  # fmt: skip


def _kernel_for(x: Tensor) -> Callable[[Tensor, Tensor, Mask, int, int], None]:
    if x.dtype in _KERNEL_DTYPES:
        if x.is_cpu and backend.native():
            return _native
        if x.is_cuda and backend.triton_available():
            from zerorng._ops import triton_dropout

            return triton_dropout.launch
    return reference
