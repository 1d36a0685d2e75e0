"""The short way from autograd to an open reduction."""

from __future__ import annotations

import threading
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
    send_ready: Callable[[], None]


class Shortcut:
    """One optimizer's way for the usual gradient: a plain tensor that is awaited, and that no other hook is to see.

    Python runs several times slower between autograd's nodes than in a loop, which small tensors make matter. So what
    can't change during a backward pass is checked once, and a gradient is only noted. Parameters hold this strongly,
    so it refers to nothing of the optimizer's while it is closed.
    """

    __slots__ = ("_intake", "_lock", "_long_way", "_usual", "pass_id")

    def __init__(self, lock: threading.RLock, long_way: Callable[[int, Tensor], None]) -> None:
        self._lock, self._long_way = lock, long_way
        self._usual: set[int] = set()
        self._intake: Intake | None = None
        self.pass_id: int | None = None

    def open(self, intake: Intake, unusual: set[int]) -> None:
        """Take the rest of the running pass's gradients, until `close`, which must come before the reduction's end."""
        self.close()
        grads = intake.queue.grads
        self._usual = intake.queue.awaited.difference(unusual, grads.ceded, grads.pending, grads.slots.overwritten)
        self._intake, self.pass_id = intake, backward_id()

    def close(self) -> None:
        self.pass_id, self._intake = None, None

    def on_accumulated(self, index: int, tensor: Tensor) -> None:
        """The parameters' hook. It reads `.grad` under the lock, or another thread's scan could take it too."""
        with self._lock:
            if (intake := self._intake) is not None and index in self._usual and backward_id() == self.pass_id:
                self._usual.remove(index)
                queue, arrived, missing, send_ready = intake
                grads = queue.grads
                if (
                    len(post_accumulate_hooks(tensor)) == 1
                    and type(gradient := tensor.grad) is Tensor
                    and grads.is_syncing
                    and index in queue.awaited
                    and grads.slots.installed[index] is None
                    and (index not in queue.narrow or gradient.dtype is grads.params[index].dtype)
                ):
                    grads.slots.install(index)
                    arrived.append((queue, index, gradient, queue.borrow(gradient) if queue.has_stream else None))
                    missing.discard(index)
                    if not missing:
                        send_ready()
                    return
            self._long_way(index, tensor)
