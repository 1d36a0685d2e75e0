"""One optimizer's ways to reach other ranks."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from zerorng.comm._bounded import Collectives
from zerorng.comm._channel import Channel
from zerorng.comm._transport import Transport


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
