"""`offload=True`: the CPU updates an accelerator's weights, which come down and go up again a batch at a time."""

import os
import socket
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from zerorng import _ops
from zerorng._grads.comms import Comms
from zerorng.comm._control.channel import Channel
from zerorng.comm._groups import await_device

_WHAT = "the update on the host"
_MOST_BATCH_BYTES = 32 * 2**20  # Enough for dozens of threads.
_BUFFERS = 3  # One comes down while one is updated and one goes up.
_BLOCK_BYTES = _ops.BLOCK_NUMEL * torch.float32.itemsize


class _Batch(NamedTuple):
    """Some pieces of weights in a buffer."""

    pieces: _ops.Int64s
    pairs: list[tuple[torch.Tensor, torch.Tensor]]  # Each on the device, and in the buffer.
    buffer: torch.Tensor
    arrival: torch.Event


class Offload:
    """The pinned buffers and the two streams through which one optimizer's weights pass. Making it is collective.

    The host keeps no copy of a weight between steps. So FP32 weights need no master, and whatever the program has
    written to a weight is seen.
    """

    def __init__(self, comms: Comms) -> None:
        self._device, self._channel = comms.device, comms.data
        self._batch_bytes = max(min(comms.chunk_bytes, _MOST_BATCH_BYTES) // _BLOCK_BYTES, 1) * _BLOCK_BYTES
        self._down, self._up = torch.Stream(comms.device), torch.Stream(comms.device)
        self._spare: deque[tuple[torch.Tensor, torch.Event]] = deque()  # Each with the end of its last use.
        self._awaited: object = None  # A part of the update for which the host has waited.
        self.threads = _share_of_cores(comms.data)

    def run(self, update: "OffloadedUpdate", pieces: _ops.Int64s) -> None:
        """Apply an update to these pieces. The current stream's later work sees the new weights."""
        current = torch.accelerator.current_stream(self._device)
        if self._awaited is not update.row_of:
            self._await_device(current.record_event())
            self._awaited = update.row_of
        coming: deque[_Batch] = deque()
        for rows in self._batches(update.weights, pieces):
            coming.append(self._fetch(update.weights, rows))
            if len(coming) == _BUFFERS - 1:
                self._update(update, coming.popleft())
        while coming:
            self._update(update, coming.popleft())
        current.wait_stream(self._up)

    def _await_device(self, event: torch.Event) -> None:
        """Once a step. The gradient is then down, and nothing reads or writes a weight that is yet to change."""
        await_device(self._device, self._channel, _WHAT, event)
        event.synchronize()

    def _batches(self, weights: _ops.TensorTable, pieces: _ops.Int64s) -> Iterator[list[list[int]]]:
        """These pieces, cut at blocks to fill buffers, with their offsets in bytes. None has two of one parameter."""
        rows: dict[int, list[int]] = {}
        used = 0
        for index, start, left in pieces[:, :3].tolist():
            itemsize = weights[index].itemsize
            while left:
                joins = index in rows and sum(rows[index][1:3]) == start and next(reversed(rows)) == index
                if used == self._batch_bytes or (index in rows and not joins):
                    yield list(rows.values())
                    rows, used = {}, 0
                row = rows.setdefault(index, [index, start, 0, 0, used])
                numel = min(left, (self._batch_bytes - row[4]) // itemsize - row[2])
                row[2], start, left = row[2] + numel, start + numel, left - numel
                used = row[4] + -(-row[2] * itemsize // _BLOCK_BYTES) * _BLOCK_BYTES
        if rows:
            yield list(rows.values())

    def _fetch(self, weights: _ops.TensorTable, rows: list[list[int]]) -> _Batch:
        if len(self._spare) < 2:  # The newest may still be going up.
            (buffer,) = _ops.pinned_empty([self._batch_bytes], torch.uint8)
        else:
            buffer, last_use = self._spare.popleft()
            self._down.wait_event(last_use)
        pairs = []
        with self._down:
            for index, start, numel, _, offset in rows:
                weight = weights[index].data.view(-1)[start : start + numel]
                copy = buffer[offset : offset + weight.nbytes].view(weight.dtype)
                pairs.append((weight, copy.copy_(weight, non_blocking=True)))
        return _Batch(np.array(rows, dtype=np.int64), pairs, buffer, self._down.record_event())

    def _update(self, update: "OffloadedUpdate", batch: _Batch) -> None:
        for (index, start), (_, copy) in zip(batch.pieces[:, :2].tolist(), batch.pairs, strict=True):
            update.tables.params.put(index, copy, start)
        batch.arrival.synchronize()
        _ops.Update.apply(update, batch.pieces)
        with self._up:
            for weight, copy in batch.pairs:
                weight.copy_(copy, non_blocking=True)
        self._spare.append((batch.buffer, self._up.record_event()))


@dataclass(kw_only=True)
class OffloadedUpdate(_ops.Update):
    """An update whose tables are on the host, of `weights` that are not."""

    offload: Offload
    weights: _ops.TensorTable

    def apply(self, pieces: _ops.Int64s) -> None:
        self.offload.run(self, pieces)


def require_accelerator(device: torch.device) -> None:
    if device.type == "cpu":
        raise ValueError("offload=True moves state from a GPU to the host, but the model is on the CPU. Leave it out.")


def _share_of_cores(channel: Channel) -> int:
    """The cores that this rank may use, divided among the ranks of its host that have the same. Collective."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    own = [socket.gethostname(), cores[0]]
    places = channel.reduce(own, list, _WHAT)
    neighbours, alike = sum(host == own[0] for host, _ in places), places.count(own)
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), neighbours)  # Other parts of the model are there too.
    return max(len(cores) * neighbours // (ranks * alike), 1)
