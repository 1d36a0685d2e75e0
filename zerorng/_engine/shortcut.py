"""The short way from autograd to an open reduction."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from zerorng._compat.autograd import backward_id
from zerorng._compat.tensors import post_accumulate_hooks
from zerorng._engine.chunk_queue import ChunkQueue
from zerorng.comm._streams import Loan

Arrival = tuple[ChunkQueue, int, Tensor, Loan | None]


class Intake(NamedTuple):
    """Where a reduction wants one optimizer's gradients."""

    queue: ChunkQueue
    arrived: list[Arrival]  # It takes these in before it does anything else.
    missing: set[int]  # The gradients that the next chunk waits for.


class Shortcut:
    """One optimizer's way for the usual gradient: a plain tensor that is awaited, and that no other hook is to see.

    Python runs several times slower between autograd's nodes than in a loop, which small tensors make matter. So what
    can't change during a backward pass is checked once, and a gradient is only noted, without the engine's lock.
    Parameters hold this strongly, so it refers to nothing of the optimizer's while it is closed.
    """

    __slots__ = ("_intake", "_long_way", "_send_ready", "_usual", "pass_id")

    def __init__(self, long_way: Callable[[int, Tensor], None]) -> None:
        self._long_way = long_way
        self._usual: set[int] = set()
        self._intake: Intake | None = None
        self._send_ready: Callable[[], None] | None = None
        self.pass_id: int | None = None

    def open(self, intake: Intake, unusual: set[int], send_ready: Callable[[], None]) -> None:
        """Take the rest of the running pass's gradients, until `close`, which must come before the reduction's end."""
        self.close()
        grads = intake.queue.grads
        self._intake, self._send_ready = intake, send_ready
        self._usual = intake.queue.awaited.difference(unusual, grads.ceded, grads.pending, grads.slots.overwritten)
        self.pass_id = backward_id()

    def close(self) -> None:
        self.pass_id = None
        self._usual, self._intake, self._send_ready = set(), None, None

    def on_accumulated(self, index: int, tensor: Tensor) -> None:
        """The parameters' hook."""
        if index in self._usual and backward_id() == self.pass_id:
            self._usual.remove(index)
            queue, arrived, missing = self._intake  # type: ignore[misc]
            gradient, grads = tensor.grad, queue.grads
            if (
                type(gradient) is Tensor
                and len(post_accumulate_hooks(tensor)) == 1
                and grads.is_syncing
                and index in queue.awaited
                and grads.slots.installed[index] is None
                and (index not in queue.narrow or gradient.dtype is grads.params[index].dtype)
            ):
                grads.slots.install(index)
                arrived.append((queue, index, gradient, queue.borrow(gradient) if queue.has_stream else None))
                missing.discard(index)
                if not missing:
                    self._send_ready()  # type: ignore[misc]
                return
        self._long_way(index, tensor)
