"""One optimizer's part of a round: the gradients that it awaits, and sending the chunks that hold them."""

from __future__ import annotations

import torch

from zerorng import _ops
from zerorng._compat.autograd import profiled
from zerorng._sharding.masks import Flags, where
from zerorng._sharding.plan import Chunk
from zerorng._sharding.store import Store


class Pass:
    """A pass over the parameters in `covers`."""

    def __init__(self, store: Store, covers: Flags, with_squares: bool) -> None:
        self.store = store
        self.chunks = store.schedule.chunks_for(covers)
        self.awaited = set(where(covers))
        self.taken: list[int] = []
        # Python runs several times slower between autograd's nodes than in a loop, so gradients are looked at later.
        self._unread: dict[int, torch.Tensor] = {}
        self._has_stream = store.peers.device.type != "cpu"
        self._sending = _ops.TensorTable(len(covers), store.peers.device)
        gradients = store.gradients
        # The norm can ride along if this pass writes every block that has a gradient, and each in one piece.
        with_squares &= not (gradients.present & ~covers).any() and not any(c.splits_blocks for c in self.chunks)
        self._sums = _ops.Sums(gradients.slices, ~gradients.present, gradients.squares if with_squares else None)
        gradients.squares_are_current = with_squares
        gradients.allocate(covers)
        if with_squares:
            gradients.squares.clear()
        store.stream.follow()

    def take(self, index: int, gradient: torch.Tensor) -> None:
        """Take an awaited gradient, which is held or comes straight from autograd."""
        self.awaited.remove(index)
        self.taken.append(index)
        self._unread[index] = gradient
        if self._has_stream:
            self.store.stream.follow(gradient)

    def send(self, chunks: list[Chunk]) -> None:
        """Start these chunks, and free the gradients that end in them."""
        store, filled = self.store, [chunk for chunk in chunks if chunk.numel]
        with profiled("zerorng.reduce_scatter"), store.stream:
            self._read()
            store.peers.transport.reduce_scatter(filled, self._sending, self._sums)
        store.traffic.scattered(filled)
        self._sending.drop_all([index for chunk in chunks for index in chunk.ending])

    def finish(self) -> None:
        """Wait until all that was sent has been added."""
        with self.store.stream:
            self.store.peers.transport.drain()
        self.store.stream.rejoin()

    def _read(self) -> None:
        """Put the gradients that were taken where the kernels find them, in a form that they can read."""
        store = self.store
        while self._unread:
            index, gradient = self._unread.popitem()
            member = store.members[index]
            if gradient.dtype is member.dtype or gradient.dtype is member.sum_dtype:
                try:
                    self._sending.put(index, gradient)
                    continue
                except ValueError:
                    pass
            if member.param.dtype is not member.dtype or gradient.device != store.peers.device:
                raise RuntimeError(member.change())
            self._sending.put(index, store.held.make_plain(member, gradient.detach()))
