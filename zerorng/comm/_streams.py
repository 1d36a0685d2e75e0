"""A second stream on an accelerator, so that exchanges overlap with backward. On the CPU it does nothing."""

from __future__ import annotations

import functools
from typing import Any

import torch


class SideStream:
    """Work queued inside `with` runs after all that `follow` has seen, and before all that comes after `rejoin`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = None if device.type == "cpu" else torch.Stream(device)

    def follow(self, tensor: torch.Tensor | None = None) -> None:
        """Wait for the current stream's work so far, and keep the allocator from reusing `tensor` too early."""
        if self._stream is not None:
            self._stream.wait_stream(torch.accelerator.current_stream(self._device))
            if tensor is not None:
                tensor.record_stream(self._stream)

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
            self._stream.__enter__()

    def __exit__(self, *exception: Any) -> None:
        if self._stream is not None:
            self._stream.__exit__(*exception)


@functools.cache
def exchange_stream(device: torch.device) -> SideStream:
    """The one stream on which all optimizers' gradients are packed, sent and added."""
    return SideStream(device)
