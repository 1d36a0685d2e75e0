"""A second stream on an accelerator, so that exchanges overlap with backward. On the CPU it does nothing."""

import functools
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch


class Loan(NamedTuple):
    """A tensor that the side stream is to read, and the stream that made it."""

    tensor: torch.Tensor
    lender: torch.Stream


class SideStream:
    """A stream beside the program's own, and the waits between the two.

    Work queued inside `with` runs after all that `wait_for_current` has seen, and before all that comes after `rejoin`.
    A borrowed tensor is let go only once its lender has been made to wait for the reads of it. `record_stream` would
    hold back only the allocator: autograd adds in place to a gradient that nobody else holds.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._kept: deque[tuple[Loan, torch.Event]] = deque()  # Oldest first, each with the end of its reads.
        self._kept_bytes = 0
        self._entered = threading.RLock()  # A stream remembers the one that it displaced, whichever thread that was in.

    def wait_for_current(self) -> None:
        """Wait for the current stream's work so far."""
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))

    def borrow(self, tensor: torch.Tensor) -> Loan:
        """Wait for a tensor that the current stream has made. Not for the CPU."""
        loan = Loan(tensor, torch.accelerator.current_stream(self._device))
        cast(torch.Stream, self._stream).wait_stream(loan.lender)
        tensor.record_stream(loan.lender)  # It does nothing unless another stream allocated the tensor.
        return loan

    def give_back(self, loans: Iterable[Loan]) -> None:
        """Make the lenders wait for this stream's work so far. The tensors may then be freed or written to."""
        for lender in {loan.lender for loan in loans}:
            lender.wait_stream(cast(torch.Stream, self._stream))

    def keep(self, loans: list[Loan], most_bytes: int) -> None:
        """Keep tensors whose reads are all queued, and that nothing else writes to, so that their lenders can go on.

        The oldest are given back while more than `most_bytes` are kept.
        """
        with self._entered:
            if loans:
                event = cast(torch.Stream, self._stream).record_event()
                self._kept += [(loan, event) for loan in loans]
                self._kept_bytes += sum(_bytes_of(loan.tensor) for loan in loans)
            while self._kept and (self._kept_bytes > most_bytes or self._kept[0][1].query()):
                loan, event = self._kept.popleft()
                self._kept_bytes -= _bytes_of(loan.tensor)
                loan.lender.wait_event(event)

    def rejoin(self) -> None:
        """Make the current stream wait for this one. The host does not wait."""
        if self._stream is not None:
            torch.accelerator.current_stream(self._device).wait_stream(self._stream)

    def claim_thread(self) -> None:
        """Make the device current in a new thread, which would otherwise start a context on device 0."""
        if self._stream is not None:
            torch.accelerator.set_device_index(self._device)

    def __enter__(self) -> None:
        if self._stream is not None:
            self._entered.acquire()
            self._stream.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._stream is not None:
            self._stream.__exit__(*exception)
            self._entered.release()


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize  # A sparse one has no `nbytes`.


@functools.cache
def side_stream(device: torch.device) -> SideStream:
    """The one stream on which all optimizers' gradients are packed, sent and added."""
    return SideStream(device)
