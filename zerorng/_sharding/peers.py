"""One optimizer's ways to reach other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from zerorng import _ops
from zerorng._sharding.plan import Chunk
from zerorng.comm._bounded import Collectives
from zerorng.comm._channel import Channel
from zerorng.comm._transport import Pipeline, Transport


@dataclass(frozen=True)
class Peers:
    """`data` joins the ranks that share the state; `model` and `tensor` are None without such parallelism."""

    device: torch.device
    data: Channel
    model: Channel | None
    tensor: Channel | None
    transport: Transport
    chunk_bytes: int
    timeout_s: float

    @property
    def tensor_group(self) -> Collectives | None:
        return None if self.tensor is None else Collectives(self.tensor, self.chunk_bytes, self.timeout_s)

    def first_anywhere(self, found: str | None, what: str) -> str | None:
        """The first finding of any rank that takes part in this optimizer's steps, on all of them."""
        for channel in filter(None, [self.data, self.model]):
            found = channel.first(found, what, self.timeout_s)
        return found

    def all_gather(
        self,
        chunks: Iterable[Chunk],
        source: _ops.TensorTable,
        target: _ops.TensorTable,
        before: Callable[[Chunk], None],
    ) -> None:
        """Send this rank's slices from `source`, and write the others' to `target`.

        `before` runs just ahead of each chunk, so that what it writes is still in the cache when it is sent.
        """
        pipeline = Pipeline()
        for chunk in chunks:
            before(chunk)
            if self.data.size > 1 and chunk.numel:
                fill = partial(_ops.pack, source, chunk.pieces_of(self.data.position))
                start = partial(self.transport.gather, chunk.widths, chunk.dtype, fill)
                pipeline.submit(start, partial(_ops.unpack, target, chunk.pieces))
        pipeline.drain()
