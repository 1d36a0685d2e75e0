"""Native links between CPU ranks, which move chunks and run the kernels on them with no Python in between.

All ranks queue the same chunks in the same order. A chunk is *started* once this rank's part of it is on its way, and
*finished* once the others' parts have been added or copied. Its `pieces` are as for the kernels, and fill each segment
in order. A link keeps alive the tables of its queued chunks, whose slots must not change while it may read them.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from zerorng._ops import backend
from zerorng._ops.kernels import Sums, Update
from zerorng._ops.memory import LINE_BYTES
from zerorng._ops.tables import DTYPES, Int64s, TensorTable

IN_FLIGHT = 4  # The most chunks that are started and not finished. kernels/link.h has the same number.


def links_available() -> bool:
    """Whether this is Linux with the extension built, and `ZERORNG_KERNELS=torch` has not ruled it out."""
    return backend.native_available() and hasattr(backend.extension(), "shm_link")


def shm_bytes(ranks: int, slot_bytes: int) -> int:
    """The memory that the ranks of a shared-memory link share: two counters each, and their slots."""
    return ranks * (2 * LINE_BYTES + IN_FLIGHT * slot_bytes)


class BrokenLinkError(Exception):
    """A link's connection to a peer has failed. Its arguments are the peer's group rank, and what happened."""


class Link:
    """One rank's end of a native link, made by `shm` or `sockets`. One thread at a time may use it."""

    def __init__(self, handle: object, memory: mmap.mmap | None = None) -> None:
        self._native, self._handle, self.memory = _extension(), handle, memory
        self._in_use: dict[int, object] = {}

    @classmethod
    def shm(cls, group_rank: int, ranks: int, memory: mmap.mmap, slot_bytes: int, spin_s: float) -> Link:
        """Through zeroed `memory` that all ranks share. A wait spins for `spin_s`, and then sleeps."""
        return cls(_extension().shm_link(group_rank, ranks, memory, slot_bytes, spin_s), memory)

    @classmethod
    def sockets(cls, group_rank: int, descriptors: list[int]) -> Link:
        """Over a connected stream socket for each other rank. They must stay open until `close`."""
        return cls(_extension().socket_link(group_rank, np.array(descriptors, dtype=np.int64)))

    def queue_scatter(self, chunks: Iterable[tuple[Int64s, torch.dtype]], source: TensorTable, sums: Sums) -> None:
        """Each rank is to add everyone's copy of its segment to `sums`, in rank order. An empty slot adds nothing."""
        self._in_use |= {id(source): source, id(sums): sums}
        target = sums.for_native
        for pieces, dtype in chunks:
            self._native.queue_scatter(self._handle, pieces, DTYPES.index(dtype), source.slots, target)

    def queue_gather(
        self, chunks: Iterable[tuple[Int64s, torch.dtype]], table: TensorTable, update: Update | None
    ) -> None:
        """Each rank is to apply `update` to its segment of `table`, and copy the result to the others' tables."""
        self._in_use |= {id(table): table, id(update): update}
        step = update and update.for_native
        for pieces, dtype in chunks:
            self._native.queue_gather(self._handle, pieces, DTYPES.index(dtype), table.slots, step)

    def advance(self, *, drain: bool, seconds: float) -> int:
        """Start all chunks, and with `drain` finish them. Returns 0, or after `seconds` or a signal the moves left.

        After 0, no `source` is read again. A broken connection raises `BrokenLinkError`.
        """
        left: int | tuple[int, str] = self._native.advance_link(self._handle, drain, torch.get_num_threads(), seconds)
        if isinstance(left, tuple):
            raise BrokenLinkError(*left)
        if drain and not left:
            self._in_use.clear()
        return left

    def serve(self) -> None:
        """For a thread of its own: keep the sockets' bytes moving between calls of `advance`, until `close`."""
        self._native.serve_link(self._handle)

    def close(self) -> None:
        """Forget all chunks. Any later use raises."""
        self._native.close_link(self._handle)
        self._in_use.clear()


def _extension() -> Any:
    if not links_available():
        raise RuntimeError("Native links need Linux and zerorng's C++ extension.")
    return backend.native()
