"""Chunks between CPU ranks over a native link, with waits that end when a peer fails or at the timeout."""

from __future__ import annotations

from collections.abc import Sequence

from zerorng import _ops
from zerorng._errors import PeerError
from zerorng.comm._channel import POLL_S, Channel
from zerorng.comm._transport import Lanes

_GRADIENTS, _PARAMETERS = "a chunk of gradients", "a chunk of parameters"


class LinkedTransport:
    """`_shared_memory.connect` and `_sockets.connect` make one."""

    def __init__(self, name: str, link: _ops.Link, channel: Channel, chunk_bytes: int, timeout_s: float) -> None:
        self.name, self.chunk_bytes = name, chunk_bytes
        self._link, self._channel, self._timeout_s = link, channel, timeout_s

    def reduce_scatter(self, chunks: Sequence[Lanes], source: _ops.TensorTable, sums: _ops.Sums) -> None:
        self._channel.check()
        try:
            self._link.queue_scatter([(chunk.pieces, chunk.sum_dtype) for chunk in chunks], source, sums)
            self._advance(_GRADIENTS, drain=False)
        except BaseException:
            self._link.close()
            raise

    def drain(self) -> None:
        self._channel.check()
        self._advance(_GRADIENTS, drain=True)

    def all_gather(self, chunks: Sequence[Lanes], table: _ops.TensorTable, update: _ops.Update | None) -> None:
        self._channel.check()
        try:
            self._link.queue_gather([(chunk.pieces, chunk.dtype) for chunk in chunks], table, update)
            self._advance(_PARAMETERS, drain=True)
        except BaseException:
            self._link.close()
            raise

    def _advance(self, what: str, drain: bool) -> None:
        """The timeout is for each wait, and starts again whenever a chunk has moved."""
        left = 0

        def has_moved(seconds: float) -> bool:
            nonlocal left
            before, left = left, self._link.advance(drain=drain, seconds=seconds)
            return left < before

        try:
            left = self._link.advance(drain=drain, seconds=POLL_S)
            while left:
                self._channel.wait(has_moved, what, self._timeout_s)
        except _ops.BrokenLinkError as error:
            position, reason = error.args
            self._channel.explain(error)
            raise PeerError(
                f"The connection to rank {self._channel.ranks[position]} broke during {what}: {reason}. "
                "Check the network, then restart from the last checkpoint."
            ) from error
