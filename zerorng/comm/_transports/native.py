"""Chunks between CPU ranks over a native link, with waits that end when a peer fails or at the timeout."""

from collections.abc import Callable, Sequence
from functools import partial

from zerorng import _ops
from zerorng._errors import PeerError
from zerorng._plan.chunks import Chunk
from zerorng.comm._background import finish_background
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import POLL_S
from zerorng.comm._transports.base import Handle

_GRADIENTS, _PARAMETERS = "a chunk of gradients", "a chunk of parameters"


class NativeTransport:
    """A transport over a link in C++: shared memory or sockets. A link that has failed is closed for good."""

    def __init__(self, name: str, link: _ops.Link, channel: Channel, chunk_bytes: int) -> None:
        self.name, self.chunk_bytes, self._link, self._channel = name, chunk_bytes, link, channel

    def gains_by_narrow(self, chunk: Chunk) -> bool:
        return True

    def reduce_scatter(self, chunks: Sequence[Chunk], source: _ops.TensorTable, sums: _ops.Sums, narrow: bool) -> None:
        typed = [(chunk.pieces, chunk.gradient_dtype(narrow)) for chunk in chunks]
        self._advance(_GRADIENTS, partial(self._link.queue_scatter, typed, source, sums), drain=False)

    def drain(self) -> None:
        self._advance(_GRADIENTS, lambda: None, drain=True)

    def all_gather(
        self, chunks: Sequence[Chunk], table: _ops.TensorTable, update: _ops.Update | None, stage: int = 0
    ) -> Handle:
        # The calling thread does a link's work, so there is nothing to leave for later.
        queue = partial(self._link.queue_gather, [(chunk.pieces, chunk.dtype) for chunk in chunks], table, update)
        self._advance(_PARAMETERS, queue, drain=True)
        return Handle(lambda: None)

    def _advance(self, what: str, queue: Callable[[], None], drain: bool) -> None:
        """Queue chunks and move them. The timeout is for each wait, and starts again whenever a chunk has moved."""
        left = 0

        def has_moved(seconds: float) -> bool:
            nonlocal left
            before, left = left, self._link.advance(drain=drain, seconds=seconds)
            return left < before

        finish_background(self._channel.endpoint)
        self._channel.endpoint.check()
        try:
            queue()
            left = self._link.advance(drain=drain, seconds=POLL_S)
            while left:
                self._channel.wait(has_moved, what)
        except BaseException as error:
            self._link.close()
            if not isinstance(error, _ops.BrokenLinkError):
                raise
            group_rank, reason = error.args
            self._channel.endpoint.explain(error)
            raise PeerError(
                f"The connection to rank {self._channel.ranks[group_rank]} broke during {what}: {reason}. "
                "Check the network, then restart from the last checkpoint."
            ) from error
