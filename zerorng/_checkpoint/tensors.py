"""Tensors as bytes, and where a rank's part of one lies in the whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng.optim._access import plain

BLOCK_BYTES = 1 << 19  # What one checksum covers. Hashing and writing a block finds it still in the cache.
_TRANSFER_BYTES = 64 * BLOCK_BYTES

# The safetensors name of each dtype. Those that it lacks, or gained late, are stored as their bytes.
STORED_AS: dict[str, str | None] = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(["complex32", "complex64", "complex128"]),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Box(NamedTuple):
    """A block of a tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def overlap(self, other: Box) -> Box:
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a + m, b + n) for a, m, b, n in zip(*self, *other, strict=True))
        return Box(starts, tuple(max(stop - start, 0) for start, stop in zip(starts, stops, strict=True)))

    def rows(self, start: int, stop: int) -> Box:
        """Some of its rows, counted from its own first."""
        return Box((self.offset[0] + start, *self.offset[1:]), (stop - start, *self.shape[1:]))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index that picks this block out of a tensor that holds `outer`."""
        return tuple(slice(at - base, at - base + size) for at, size, base in zip(*self, outer.offset, strict=True))


def shard_of(tensor: Any) -> Box | None:
    """This rank's part of a DTensor, if that is a block. Any other DTensor counts as a tensor split by hand."""
    if not is_dtensor(tensor) or (coordinates := tensor.device_mesh.get_coordinate()) is None:
        return None
    from torch.distributed.tensor import Shard

    offset, shape = [0] * tensor.dim(), list(tensor.shape)
    for placement, index, count in zip(tensor.placements, coordinates, tensor.device_mesh.shape, strict=True):
        if placement.is_partial():
            raise TypeError(f"it is a DTensor placed as {placement!r}; redistribute it to Shard or Replicate")
        if type(placement) is Shard:
            each = -(-shape[placement.dim] // count)
            start = min(index * each, shape[placement.dim])
            offset[placement.dim] += start
            shape[placement.dim] = min(each, shape[placement.dim] - start)
        elif not placement.is_replicate():
            return None
    local = local_tensor(tensor)
    if tuple(shape) != local.shape and (local.numel() or math.prod(shape)):
        raise TypeError(f"it is a DTensor whose local shape is {tuple(local.shape)}, where Shard gives {tuple(shape)}")
    return Box(tuple(offset), tuple(shape))


def box_of(tensor: torch.Tensor) -> Box:
    """What this rank holds of a tensor of `saved_shape(tensor)`."""
    return shard_of(tensor) or Box.whole(local_tensor(tensor).shape)


def saved_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple((tensor if shard_of(tensor) else local_tensor(tensor)).shape)


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's values. Raises TypeError, with the reason, if there is none."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise TypeError("it has no values yet")
    local: torch.Tensor = plain(local_tensor(tensor)).detach()
    if local.layout != torch.strided or local.is_nested or dtype_name(local.dtype) not in STORED_AS:
        raise TypeError(f"it is a {local.layout} tensor of {local.dtype}; convert it to a dense one of a plain dtype")
    if type(local) is not torch.Tensor:
        raise TypeError(f"it is a {type(local).__name__}; convert it to a plain tensor")
    return local


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order, copied only if they don't lie so."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,))  # A lone element may have any stride, which view(dtype) refuses.


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a flat CPU tensor."""
    return tensor.view(torch.uint8).numpy().data


def blocks_of(elements: torch.Tensor) -> Iterator[memoryview]:
    """A flat tensor's bytes, a block at a time. An accelerator's come to the host in bounded transfers."""
    step = _TRANSFER_BYTES // elements.itemsize
    for first in range(0, elements.numel(), step):
        memory = memory_of(elements[first : first + step].cpu())
        for start in range(0, len(memory), BLOCK_BYTES):
            yield memory[start : start + BLOCK_BYTES]


def address_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for two live tensors only if they are the same values in the same memory, as tied weights are."""
    kind = (tensor.device, tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return (tensor.data_ptr(), tensor.shape, tensor.stride(), *kind)
