"""A second stream on an accelerator, so that exchanges overlap with backward. On the CPU it does nothing."""

import functools
import threading
from typing import Any

import torch


class SideStream:
    """A stream beside the program's own, and the waits between the two.

    Work queued inside `with` runs after all that `wait_for_current` has seen, and before all that comes after `rejoin`.
    A stream that has lent it a tensor waits at the end of every `with`, so that the tensor can be let go at once.
    `record_stream` would hold back only the allocator: autograd adds in place to a gradient that nobody else holds.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        self._lenders: set[torch.Stream] = set()
        self._entered = threading.RLock()  # A stream remembers the one that it displaced, whichever thread that was in.

    def wait_for_current(self, tensor: torch.Tensor | None = None) -> None:
        """Wait for the current stream's work so far, and borrow `tensor` from it."""
        if self._stream is not None:
            current = torch.accelerator.current_stream(self._device)
            self._stream.wait_stream(current)
            if tensor is not None:
                self._lenders.add(current)
                tensor.record_stream(current)  # It does nothing unless another stream allocated the tensor.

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
            for lender in tuple(self._lenders):
                lender.wait_stream(self._stream)


@functools.cache
def side_stream(device: torch.device) -> SideStream:
    """The one stream on which all optimizers' gradients are packed, sent and added."""
    return SideStream(device)
