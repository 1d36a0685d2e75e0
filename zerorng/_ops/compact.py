"""Compact state in plain torch: the definition of its bits, which the C++ and Triton kernels follow.

All of it is integer arithmetic on a float's bits. A step rounds up or down at random, so that a change that is smaller
than the spacing still counts on average.

- A 16-bit moment is a bfloat16.
- An 8-bit moment is a *code*: the exponent and three bits of the mantissa, counted from its block's *base*. A block's
  largest magnitude has the top code, so a block spans 16 powers of two with a sign, and 32 without. Below that a signed
  value becomes zero, and an unsigned one, which Adam divides by, the smallest code. A slice's codes are padded to whole
  blocks, and followed by an int16 base for each. Every code is exactly a bfloat16, and encoding that gives it again.
- A *remainder* is what a master has beyond its 16-bit weight, as an int16 or int8. No master is left halfway between
  two weights, which would take one value more than those have.
"""

from __future__ import annotations

import torch
from torch import Tensor

from zerorng._ops.squares import BLOCK_NUMEL

CODED_BLOCK_BYTES = BLOCK_NUMEL + 2
KEY_LIMIT = 2**24  # A float32 holds every key.
GOLDEN, MIXERS = 0x9E3779B9, (0x7FEB352D, 0x846CA68B)  # The latter are those of Chris Wellons's lowbias32.
MAGNITUDE, QUIET_NAN, CODE_SHIFT = 0x7FFFFFFF, 0x7FC00000, 20
_WORD, _PART_NUMEL = 0xFFFFFFFF, 2**22


def _mix(words: Tensor) -> Tensor:
    for shift, factor in zip((16, 15), MIXERS, strict=True):
        words = ((words ^ (words >> shift)) * factor) & _WORD
    return words ^ (words >> 16)


def noise(key: Tensor, index: int, start: int, numel: int) -> tuple[Tensor, Tensor]:
    """Two times 16 random bits, for each of a parameter's elements from `start` on."""
    first = _mix((key.long() + index * GOLDEN) & _WORD)
    words = _mix((first + torch.arange(start, start + numel, device=key.device)) & _WORD)
    return (words >> 16).int(), (words & 0xFFFF).int()


def _magnitudes(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & MAGNITUDE).clamp(max=QUIET_NAN)


def to_bfloat16(values: Tensor, random: Tensor) -> Tensor:
    signs = (values.view(torch.int32) >> 16) & -0x8000
    return (signs | ((_magnitudes(values) + random) >> 16)).to(torch.int16).view(torch.bfloat16)


def encode(values: Tensor, is_signed: bool, random: Tensor | int = 0x8000) -> tuple[Tensor, Tensor]:
    """The codes and bases of float32 values that start on a block. By default they are rounded to the nearest."""
    rounded = (_magnitudes(values) + ((random << 4) | 8)) >> CODE_SHIFT
    blocks = torch.nn.functional.pad(rounded, (0, -len(values) % BLOCK_NUMEL)).view(-1, BLOCK_NUMEL)
    bases = (blocks.amax(1, keepdim=True) - (127 if is_signed else 255)).clamp(min=0)
    codes = (blocks - bases).clamp(min=0).view(-1)[: len(values)]
    if is_signed:
        codes = torch.where((codes > 0) & (values.view(torch.int32) < 0), codes | 128, codes)
    else:
        codes = torch.maximum(codes, rounded.clamp(max=1))
    return codes.to(torch.uint8), bases.view(-1).to(torch.int16)


def decode(codes: Tensor, bases: Tensor, is_signed: bool) -> Tensor:
    words = codes.int()
    levels = words & 127 if is_signed else words
    bits = torch.where(levels == 0, 0, levels + bases[:, None].expand(-1, BLOCK_NUMEL).reshape(-1)[: len(codes)])
    bits = bits << CODE_SHIFT
    return (bits | ((words >> 7) << 31) if is_signed else bits).view(torch.float32)


def coded_bytes(numel: int) -> int:
    return -(-numel // BLOCK_NUMEL) * CODED_BLOCK_BYTES


def coded_views(coded: Tensor, first: int, numel: int) -> tuple[Tensor, Tensor]:
    """The codes and the bases of some of a slice's elements, which start on a block."""
    bases = coded[len(coded) // CODED_BLOCK_BYTES * BLOCK_NUMEL :].view(torch.int16)
    return coded[first : first + numel], bases[first // BLOCK_NUMEL : -(-(first + numel) // BLOCK_NUMEL)]


def encode_into(coded: Tensor, values: Tensor, is_signed: bool) -> None:
    """Encode a whole slice, from any dtype and device, with no temporary of its size."""
    for number, part in enumerate(values.reshape(-1).split(_PART_NUMEL) if values.numel() else ()):
        made = encode(part.to(coded.device, torch.float32).contiguous(), is_signed)
        for target, source in zip(coded_views(coded, number * _PART_NUMEL, len(part)), made, strict=True):
            target.copy_(source)


def decode_into(values: Tensor, coded: Tensor, is_signed: bool) -> None:
    """The reverse, into a contiguous tensor."""
    for number, part in enumerate(values.view(-1).split(_PART_NUMEL) if values.numel() else ()):
        part.copy_(decode(*coded_views(coded, number * _PART_NUMEL, len(part)), is_signed).to(part.dtype))


def _layout(weight_dtype: torch.dtype, dtype: torch.dtype) -> tuple[int, int]:
    """How many of a master's bits a weight lacks, and how many of those a remainder does too."""
    lacking = 16 if weight_dtype == torch.bfloat16 else 13
    return lacking, max(lacking - 8 * dtype.itemsize, 0)


def round_master(
    master: Tensor, weight_dtype: torch.dtype, dtype: torch.dtype, random: tuple[Tensor, Tensor]
) -> Tensor:
    """A master that a weight and a remainder can hold."""
    lacking, dropped = _layout(weight_dtype, dtype)
    unit = 1 << dropped
    bits = (master.view(torch.int32) + (random[0] & (unit - 1))) & -unit
    is_tie = (bits & ((1 << lacking) - 1)) == 1 << (lacking - 1)
    bits = torch.where(is_tie, bits + (random[1] & 1) * (2 * unit) - unit, bits)
    return torch.where(master.isnan(), master, bits.view(torch.float32))


def remainder_of(master: Tensor, weight_dtype: torch.dtype, dtype: torch.dtype) -> Tensor:
    gap = master.view(torch.int32) - master.to(weight_dtype).float().view(torch.int32)
    return _nearest(torch.where(master.isnan(), 0, gap), weight_dtype, dtype)


def _nearest(gap: Tensor, weight_dtype: torch.dtype, dtype: torch.dtype) -> Tensor:
    dropped, most = _layout(weight_dtype, dtype)[1], torch.iinfo(dtype).max
    return ((gap + (1 << dropped >> 1)) >> dropped).clamp(-most, most).to(dtype)


def with_remainder(weight: Tensor, remainder: Tensor) -> Tensor:
    """The master. Like any, it counts only if it rounds to the weight, which a written zero's, a NaN, does not."""
    wide = weight.float()
    master = (wide.view(torch.int32) + (remainder.int() << _layout(weight.dtype, remainder.dtype)[1])).view(
        torch.float32
    )
    return torch.where(master.to(weight.dtype).view(torch.int16) == weight.view(torch.int16), master, wide)


def resized(remainder: Tensor, weight_dtype: torch.dtype, dtype: torch.dtype) -> Tensor:
    """A remainder in another number of bits."""
    return _nearest(remainder.int() << _layout(weight_dtype, remainder.dtype)[1], weight_dtype, dtype)
