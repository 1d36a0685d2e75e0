"""One optimizer's part of a reduction."""

import torch

from zerorng import _ops
from zerorng._compat.autograd import profiled
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._plan.chunks import Chunk
from zerorng._plan.masks import Flags, where


class ChunkQueue:
    """The chunks that carry the parameters in `covers`, the gradients that they still await, and sending them."""

    def __init__(self, grads: ShardedGrads, covers: Flags, with_squares: bool) -> None:
        self.grads, self._comms = grads, grads.comms
        self.chunks = grads.order.chunks_for(covers)
        self.awaited = set(where(covers))
        self.taken: list[int] = []
        # Python runs several times slower between autograd's nodes than in a loop, so gradients are looked at later.
        self._unread: dict[int, torch.Tensor] = {}
        self._has_stream = self._comms.device.type != "cpu"
        self._sending = _ops.TensorTable(len(covers), self._comms.device)
        self._sums = grads.shards.begin_sums(covers, with_squares and not any(c.cuts_blocks for c in self.chunks))
        self._comms.stream.wait_for_current()

    def take(self, index: int, gradient: torch.Tensor) -> None:
        """Take an awaited gradient, which was pending or comes straight from autograd."""
        self.awaited.remove(index)
        self.taken.append(index)
        self._unread[index] = gradient
        if self._has_stream:
            self._comms.stream.wait_for_current(gradient)

    def send(self, chunks: list[Chunk]) -> None:
        """Start these chunks, and free the gradients that end in them."""
        with profiled("zerorng.reduce_scatter"), self._comms.stream:
            self._read()
            self._comms.transport.reduce_scatter(chunks, self._sending, self._sums)
        self._comms.traffic.scattered(chunks)
        self._sending.drop_all([index for chunk in chunks for index in chunk.ending])

    def finish(self) -> None:
        """Wait until all that was sent has been added."""
        with self._comms.stream:
            self._comms.transport.drain()
        self._comms.stream.rejoin()

    def _read(self) -> None:
        """Put the gradients that were taken where the kernels find them, in a form that they can read."""
        params = self.grads.params
        while self._unread:
            index, gradient = self._unread.popitem()
            param = params[index]
            if gradient.dtype is param.dtype or gradient.dtype is param.sum_dtype:
                try:
                    self._sending.put(index, gradient)
                    continue
                except ValueError:
                    pass
            param.require_unchanged(gradient)
            self._sending.put(index, self.grads.pending.make_plain(param, gradient.detach()))
