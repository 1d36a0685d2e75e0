"""Telling whether ranks hold equal tensors, without sending them."""

import hashlib
from collections.abc import Sequence

import torch

from zerorng._grads.comms import Comms
from zerorng._grads.params import as_real
from zerorng.comm._bytes import as_bytes
from zerorng.comm._device_values import Download

_WIDTH = 4093  # A prime, so that neither a tensor's rows nor its columns line up with those that are summed.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def checksum(tensors: Sequence[torch.Tensor], comms: Comms) -> str:
    """A hash of the tensors' shapes and bits. Only sums by row and by column leave the device, in one wait."""
    parts: list[torch.Tensor] = []
    for tensor in tensors:
        real = as_real(tensor.resolve_conj().resolve_neg())
        bits = as_bytes(real).view(_INTEGERS[real.element_size()])
        whole = len(bits) - len(bits) % _WIDTH
        sums = [bits[:whole].view(-1, _WIDTH).sum(dim, dtype=bits.dtype) for dim in (0, 1) if whole]
        parts += map(as_bytes, [*sums, bits[whole:]])
    data = Download(torch.cat(parts), [comms.data, comms.tensor], "a comparison of edits").result()
    return digest([(tuple(tensor.shape), tensor.dtype) for tensor in tensors], data.numpy().tobytes())


def digest(value: object, data: bytes = b"") -> str:
    return hashlib.blake2b(repr(value).encode() + data, digest_size=8).hexdigest()
