"""Small values that stay on an accelerator: adding them up over ranks, and reading them when they are wanted."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from zerorng.comm._control.channel import Channel
from zerorng.comm._groups import await_device, finish, private_group


def add_up(words: torch.Tensor, channel: Channel, chunk_bytes: int, what: str, *, largest: bool = False) -> None:
    """Replace flat integers by their sums over the ranks, or the `largest`. Any order gives the same. No host waits."""
    if channel.size == 1:
        return
    op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
    with channel.abort_on_error(what):
        for part in words.split(max(chunk_bytes // words.itemsize, 1)):
            work = dist.all_reduce(part, op, private_group(channel, words.device), async_op=True)
            finish(work, words.device, channel, what)


class Download:
    """A copy to the host of a tensor as the current stream will leave it, which may depend on the `channels`' ranks."""

    def __init__(self, tensor: torch.Tensor, channels: Iterable[Channel | None], what: str) -> None:
        self._device, self._what = tensor.device, what
        self._channels = [channel for channel in channels if channel is not None and channel.size > 1]
        self._copy, self._event = tensor, None
        if not tensor.is_cpu:
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._copy = pinned.copy_(tensor, non_blocking=True)
            self._event = torch.accelerator.current_stream(tensor.device).record_event()

    def has_arrived(self) -> bool:
        return self._event is None or bool(self._event.query())

    def result(self) -> torch.Tensor:
        """The copy. It waits for nothing that was queued later, and raises if a peer has failed."""
        if self._event is not None:
            if self._channels:
                await_device(self._device, self._channels[-1], self._what, self._event)
            elif not self.has_arrived():
                self._event.synchronize()
            for channel in self._channels:
                channel.endpoint.check()  # Aborted collectives end too, and leave garbage.
        return self._copy
