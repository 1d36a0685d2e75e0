"""One optimizer's part of a reduction."""

import itertools
import weakref

import torch

from zerorng import _ops
from zerorng._compat.autograd import profiled
from zerorng._compat.interrupts import undisturbed
from zerorng._grads.sharded_grads import ShardedGrads
from zerorng._ops import fast_paths
from zerorng._plan.chunks import Chunk
from zerorng._plan.masks import Flags, where
from zerorng.comm._streams import Loan, SideStream


class ChunkQueue:
    """The chunks that carry the parameters in `covers`, the gradients that they still await, and sending them.

    With one replica, a call that has raised may be made again, and adds no gradient twice. With several accelerators
    backward *runs ahead*: it does not wait for a gradient to be packed, which a large one is only as its chunks leave,
    until the gradients that wait for that take more than twice the largest so far.
    """

    def __init__(self, grads: ShardedGrads, covers: Flags, narrow: set[int], with_squares: bool) -> None:
        self.grads, self._comms = grads, grads.comms
        self.covers, self.chunks = covers, grads.order.chunks_for(covers)
        self.narrow = narrow  # No rank sends these parameters' gradients in more than 16 bits.
        self.awaited = set(where(covers))
        self.taken: dict[int, None] = {}  # in order
        # Python runs several times slower between autograd's nodes than in a loop, so gradients are looked at later.
        self._unread: dict[int, torch.Tensor] = {}
        self.has_stream = self._comms.device.type != "cpu"
        self._loans: dict[int, Loan] = {}
        self._runs_ahead, self._largest_bytes = fast_paths.RUN_AHEAD in self._comms.fast_paths, 0
        self._sending = _ops.TensorTable(len(covers), self._comms.device)
        self._sums = grads.shards.begin_sums(covers, with_squares and not any(c.cuts_blocks for c in self.chunks))
        # A first gradient overwrites its shard, so on the CPU nothing is lost by sending it again after a signal.
        is_delicate = self.has_stream or bool(grads.shards.present.any())
        self._holds_signals = is_delicate and self._comms.data.size == 1
        self._comms.stream.wait_for_current()
        # If the pass is abandoned, the shards may be freed with this object, while they are still being written.
        self._settle = weakref.finalize(self, _settle, self._comms.stream, self._loans) if self._runs_ahead else None
        if self._settle is not None:
            self._settle.atexit = False

    def borrow(self, gradient: torch.Tensor) -> Loan:
        """With a stream: wait for a gradient, in the thread that autograd has handed it to."""
        return self._comms.stream.borrow(gradient)

    def take(self, index: int, gradient: torch.Tensor, loan: Loan | None) -> None:
        """Take an awaited gradient, which was pending or comes straight from autograd."""
        if loan is not None:
            self._loans[index] = loan
            self._largest_bytes = max(self._largest_bytes, gradient.numel() * gradient.itemsize)
        self._unread[index], self.taken[index] = gradient, None
        self.awaited.discard(index)

    def take_pending(self, index: int) -> None:
        """Move an awaited gradient here, unless it is too wide. Whatever is raised, it is in one place only."""
        pending = self.grads.pending
        gradient = pending[index].tensor
        if index in self.narrow and gradient.dtype is not self.grads.params[index].dtype:
            self.grads.widths.note_wide(index)
            self.awaited.discard(index)
            return
        if self._runs_ahead and pending[index].is_shared:  # The rest of backward may write to it.
            gradient.record_stream(torch.accelerator.current_stream(gradient.device))
            gradient = gradient.clone()
        try:
            self.take(index, gradient, self.borrow(gradient) if self.has_stream else None)
            del pending[index]
        except BaseException:
            if index in self.taken and self._unread.get(index) is gradient:
                self.awaited.discard(index)
                pending.pop(index, None)
            raise

    def send(self, chunks: list[Chunk]) -> None:
        """Start these chunks, and free the gradients that end in them."""
        for narrow, alike in itertools.groupby(chunks, self._is_narrow) if self.narrow else [(False, iter(chunks))]:
            run = list(alike)
            if self._holds_signals:
                undisturbed(self._start, run, narrow)
            else:
                self._start(run, narrow)
            self._comms.traffic.scattered(run, narrow)
        ending = [index for chunk in chunks for index in chunk.ending]
        if self.has_stream:
            self._let_go(ending)
        self._sending.drop_all(ending)

    def finish(self) -> None:
        """Wait until all that was sent has been added."""
        if self._holds_signals and self.has_stream:
            undisturbed(self._drain)
        else:
            self._drain()

    def _is_narrow(self, chunk: Chunk) -> bool:
        return self.narrow.issuperset(chunk.indices) and self._comms.transport.gains_by_narrow(chunk)

    def _start(self, chunks: list[Chunk], narrow: bool) -> None:
        if self.grads.shards.is_transient:  # Their memory must be the program's stream's, to be of use to it later.
            self.grads.shards.provide([index for chunk in chunks for index in chunk.indices])
            self._comms.stream.wait_for_current()
        with profiled("zerorng.reduce_scatter"), self._comms.stream:
            self._read()
            try:
                self._comms.transport.reduce_scatter(chunks, self._sending, self._sums, narrow)
            except BaseException:
                self.grads.shards.sums_interrupted([index for chunk in chunks for index in chunk.indices])
                raise

    def _let_go(self, indices: list[int]) -> None:
        if not self._runs_ahead:
            self._comms.stream.give_back(self._loans.values())
        ended = [self._loans.pop(index) for index in indices if index in self._loans]
        if self._runs_ahead:
            self._comms.stream.keep(ended, 2 * self._largest_bytes)

    def _drain(self) -> None:
        with self._comms.stream:
            self._comms.transport.drain()
        self._comms.stream.rejoin()
        if self._settle is not None:
            self._settle()

    def _read(self) -> None:
        """Put the gradients that were taken where the kernels find them, in a form that they can read."""
        params = self.grads.params
        for index, gradient in self._unread.items():
            param = params[index]
            if gradient.dtype is param.dtype or gradient.dtype is param.sum_dtype:
                try:
                    self._sending.put(index, gradient)
                    continue
                except ValueError:
                    pass
            param.require_unchanged(gradient)
            self._sending.put(index, self.grads.pending.make_plain(param, gradient.detach()))
        self._unread.clear()


def _settle(stream: SideStream, loans: dict[int, Loan]) -> None:
    stream.give_back(loans.values())
    stream.keep([], -1)
