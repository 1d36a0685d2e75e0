"""Memory for what lives as long as an optimizer: gradient shards, masters and state."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence

import torch

_HUGE_PAGE_BYTES = 2**21
_MOST_SLAB_BYTES = 2**32
LINE_BYTES = 64  # A cache line. kernels/spans.h has the same number.


@torch.inference_mode(False)
def persistent_zeros(numels: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """Flat tensors of zeros, each with a storage of its own.

    On the CPU they share one mapping, which goes when the last of them does. On the heap they would pin the holes that
    activations leave between them. Huge pages also spare the kernels, which stream through them, most TLB misses.
    """
    padded_bytes = [-(-numel * dtype.itemsize // LINE_BYTES) * LINE_BYTES for numel in numels]
    if device.type != "cpu" or sum(padded_bytes) < _HUGE_PAGE_BYTES:
        return [torch.zeros(numel, dtype=dtype, device=device) for numel in numels]
    memory = mmap.mmap(-1, sum(padded_bytes), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensors, offset = [], 0
    for numel, size in zip(numels, padded_bytes, strict=True):
        empty = torch.zeros(0, dtype=dtype, device=device)
        tensors.append(torch.frombuffer(memory, dtype=dtype, count=numel, offset=offset) if numel else empty)
        offset += size
    return tensors


@torch.inference_mode(False)
def pinned_empty(numels: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
    """Flat tensors in pinned memory. torch rounds each allocation up to a power of two, so they share such slabs."""
    padded = [-(-numel * dtype.itemsize // LINE_BYTES) * LINE_BYTES for numel in numels]
    left, made = sum(padded), {}
    rests: list[torch.Tensor] = []  # of the slabs
    for index in sorted(range(len(numels)), key=lambda index: -padded[index]):
        place = next((place for place, rest in enumerate(rests) if len(rest) >= padded[index]), len(rests))
        if place == len(rests):
            least, most = (
                1 << max(padded[index] - 1, 1).bit_length(),
                min(1 << left.bit_length() >> 1, _MOST_SLAB_BYTES),
            )
            rests.append(torch.empty(max(least, most), dtype=torch.uint8, device="cpu", pin_memory=True))
        made[index] = rests[place][: padded[index]].view(dtype)[: numels[index]]
        rests[place], left = rests[place][padded[index] :], left - padded[index]
    return [made[index] for index in range(len(numels))]
