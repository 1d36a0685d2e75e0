"""Ids that are equal for equal tensors. Ranks find what they share by them, with no guess about the model.

Every byte counts, so a replica that differs in one bit is kept apart. A tensor is read where it lives: an accelerator
boils its own down to sums, and only those cross to the host.
"""

from __future__ import annotations

import hashlib

import torch
import xxhash

from zerorng._checkpoint.tensors import blocks_of, flat

_LEAST_BYTES = 1 << 10  # A smaller tensor costs less to fetch than to sum.
_ROW_WORDS = 1 << 14  # 32-bit words in one sum
_BATCH_BYTES = 16 << 20  # Summed at once. The products take twice as much of the device's memory.


class ContentIds:
    """The maker of content ids for one save."""

    def __init__(self) -> None:
        self._keys: dict[torch.device, torch.Tensor] = {}

    def of(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> str:
        digest, elements = xxhash.xxh3_128(f"{tensor.dtype}{shape}".encode()), flat(tensor)
        if not elements.is_cpu and elements.nbytes >= _LEAST_BYTES:
            digest.update(b"sums")
            elements = self.sums(elements)
        for block in blocks_of(elements):
            digest.update(block)
        return digest.hexdigest()

    def sums(self, elements: torch.Tensor) -> torch.Tensor:
        """For each row of a flat tensor's 32-bit words, the sum of each word times a random key, modulo 2^64.

        That is a universal hash: two rows that differ have one sum for at most one choice of keys in 2^33.
        """
        if (keys := self._keys.get(elements.device)) is None:
            noise = bytearray(hashlib.shake_128(b"zerorng content id").digest(8 * _ROW_WORDS))
            keys = self._keys[elements.device] = torch.frombuffer(noise, dtype=torch.int64).to(elements.device)
        sums = []
        for batch in elements.view(torch.uint8).split(_BATCH_BYTES):
            is_aligned = batch.storage_offset() % 4 == batch.numel() % 4 == 0
            words = (batch if is_aligned else torch.cat([batch, batch.new_zeros(-batch.numel() % 4)])).view(torch.int32)
            whole = words.numel() - words.numel() % _ROW_WORDS
            for rows in (words[:whole].view(-1, _ROW_WORDS), words[None, whole:]):
                if rows.numel():
                    sums.append(rows.long().mul_(keys[: rows.shape[1]]).sum(dim=1))
        return torch.cat(sums)
