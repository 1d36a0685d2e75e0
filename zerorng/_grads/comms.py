"""One optimizer's ways to reach other ranks."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from zerorng._layout import Layout, ranks_along
from zerorng._plan.chunks import Chunk
from zerorng.comm._bounded import Collectives
from zerorng.comm._control.channel import Channel
from zerorng.comm._streams import SideStream
from zerorng.comm._transports.base import Transport


@dataclass(frozen=True)
class Topology:
    """The ranks that take part in an optimizer's step, as global ranks, with this one in each set."""

    layout: Layout
    data: tuple[int, ...]  # hold the same parameters; in the order in which their gradients are added
    tensor: tuple[int, ...]
    model: tuple[int, ...]  # every stage's tensor group, one after another

    @classmethod
    def of(cls, layout: Layout) -> Topology:
        return cls(layout, ranks_along(layout, "dp", "sp"), ranks_along(layout, "tp"), ranks_along(layout, "pp", "tp"))

    @property
    def is_first(self) -> bool:
        """Whether this is the one rank that speaks for all that share an optimizer's step."""
        return self.layout.rank == self.data[0] == self.model[0]


@dataclass(frozen=True)
class Channels:
    """A control channel for each set of a topology, with the optimizer's timeout; None for a set of one rank."""

    topology: Topology
    data: Channel
    tensor: Channel | None
    model: Channel | None

    def first_in_model(self, found: str | None, what: str) -> str | None:
        """The first finding of any rank that holds a part of this replica, on all of them."""
        return found if self.model is None else self.model.first(found, what)


class Traffic:
    """A counter of one rank's payload. A chunk's size is W times its widest segment, which is what the limit bounds."""

    def __init__(self, group_rank: int) -> None:
        self._group_rank = group_rank
        self._gradient_bytes = self._parameter_bytes = self._chunks = self._largest_bytes = 0

    def scattered(self, chunks: list[Chunk], narrow: bool) -> None:
        for chunk in chunks:
            itemsize = chunk.gradient_dtype(narrow).itemsize
            self._gradient_bytes += (chunk.numel - chunk.widths.item(self._group_rank)) * itemsize
            self._count(chunk, itemsize)

    def gathered(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            own_bytes = chunk.widths.item(self._group_rank) * chunk.dtype.itemsize
            self._parameter_bytes += own_bytes * (len(chunk.widths) - 1)
            self._count(chunk, chunk.dtype.itemsize)

    def relayed(self, gradient_bytes: int, parameter_bytes: int) -> None:
        self._gradient_bytes += gradient_bytes
        self._parameter_bytes += parameter_bytes

    def take(self) -> tuple[int, int, int, int]:
        """The bytes of gradients and of parameters, the chunks and the largest one's bytes, since the last call."""
        counts = self._gradient_bytes, self._parameter_bytes, self._chunks, self._largest_bytes
        self._gradient_bytes = self._parameter_bytes = self._chunks = self._largest_bytes = 0
        return counts

    def _count(self, chunk: Chunk, itemsize: int) -> None:
        if len(chunk.widths) > 1:
            self._chunks += 1
            self._largest_bytes = max(self._largest_bytes, chunk.widest * len(chunk.widths) * itemsize)


@dataclass(frozen=True)
class Comms(Channels):
    """An optimizer's channels, and what moves its tensors."""

    device: torch.device
    chunk_bytes: int  # The program's limit. The transport's own may be lower.
    transport: Transport
    stream: SideStream
    traffic: Traffic
    fast_paths: frozenset[str] = frozenset()  # Those of `_ops.fast_paths` that all replicas take.
    offloads: bool = False  # Gradient shards are kept in the host's memory.

    @property
    def tensor_group(self) -> Collectives | None:
        return None if self.tensor is None else Collectives(self.tensor, self.chunk_bytes)
