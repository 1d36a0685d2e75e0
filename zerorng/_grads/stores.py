"""Where a rank's gradient shards are kept: on the parameters' device, or with `offload=True` in the host's memory."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerorng import _ops
from zerorng._plan.masks import Flags


class ResidentStore:
    """Shards on the parameters' device. `table` has them."""

    is_resident = True

    def __init__(self, device: torch.device) -> None:
        self._device, self.table = device, _ops.TensorTable(0, device if self.is_resident else torch.device("cpu"))

    def allocate(self, numels: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
        return _ops.persistent_zeros(numels, dtype, self._device)

    def sums(self, fresh: Flags, squares: _ops.Squares | None) -> _ops.Sums:
        return _ops.Sums(self.table, fresh, squares)

    def read(self, index: int) -> torch.Tensor:
        """A shard, on the device. A write to it must be followed by `write_back`."""
        return self.table[index]

    def write_back(self, index: int, shard: torch.Tensor) -> None:
        pass

    def on_device(self, pieces: _ops.Int64s) -> Iterator[tuple[_ops.TensorTable, _ops.Int64s]]:
        """Some whole shards' pieces at a time, with a table that a kernel can read them from."""
        yield self.table, pieces


class OffloadedStore(ResidentStore):
    """Shards in pinned memory. All arithmetic on them but the update is still the device's, on copies.

    So no bit changes, and the host never waits: the copies are queued where a kernel on the shard itself would be.
    """

    is_resident = False
    _is_copy = False

    def allocate(self, numels: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
        return [shard.zero_() for shard in _ops.pinned_empty(numels, dtype)]

    def sums(self, fresh: Flags, squares: _ops.Squares | None) -> _ops.Sums:
        return _StagedSums(_ops.TensorTable(len(fresh), self._device), fresh, squares, self.table)

    def read(self, index: int) -> torch.Tensor:
        return self.table[index].to(self._device, non_blocking=True, copy=True)

    def write_back(self, index: int, shard: torch.Tensor) -> None:
        if self._is_copy:
            self.table.put(index, _ops.pinned_empty([len(shard)], shard.dtype)[0], self._origin(index))
        self.table[index].copy_(shard, non_blocking=True)

    def on_device(self, pieces: _ops.Int64s) -> Iterator[tuple[_ops.TensorTable, _ops.Int64s]]:
        table = _ops.TensorTable(len(self.table.tensors), self._device)
        for piece in pieces:
            table.put(index := int(piece[0]), self.read(index), self._origin(index))
            yield table, piece[None]
            table.drop(index)

    def _origin(self, index: int) -> int:
        return int(self.table.columns()[index, 2])

    def __deepcopy__(self, memo: Any) -> OffloadedStore:
        """It shares each shard until it writes to it: the host can't copy one that may be on its way."""
        other = copy.copy(self)
        vars(other).update(table=copy.copy(self.table), _is_copy=True)
        return other


@dataclass(frozen=True)
class _StagedSums(_ops.Sums):
    """Sums that are made a chunk at a time on the device, and then go down to `kept`."""

    kept: _ops.TensorTable

    def add(
        self, pieces: _ops.Int64s, buffer: torch.Tensor, row_starts: _ops.Int64s, own: _ops.TensorTable | None = None
    ) -> None:
        if not len(pieces):
            return
        indices, origins = pieces[:, 0].tolist(), self.kept.columns()[:, 2]
        padded = -(-pieces[:, 2] // _ops.BLOCK_NUMEL) * _ops.BLOCK_NUMEL
        scratch = torch.empty(int(padded.sum()), dtype=self.kept[indices[0]].dtype, device=self.shards.device)
        pairs = []
        for index, start, numel, offset in np.column_stack([pieces[:, :3], padded.cumsum() - padded]).tolist():
            first = start - origins.item(index)
            pairs.append((self.kept[index][first : first + numel], staged := scratch[offset : offset + numel]))
            self.shards.put(index, staged, start)
            if not self.fresh[index]:
                staged.copy_(pairs[-1][0], non_blocking=True)
        super().add(pieces, buffer, row_starts, own)
        for kept, staged in pairs:
            kept.copy_(staged, non_blocking=True)
        self.shards.drop_all(indices)
