"""Process groups that carry zerorng's tensors and nobody else's, and waiting on their work.

Chunks travel during backward and on ranks that are already in `step()`. On a group shared with the program,
they would meet its own collectives in another order on each rank.
"""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from zerorng import _torch_private
from zerorng.comm._channel import Channel

_groups: weakref.WeakKeyDictionary[Channel, dict[str, dist.ProcessGroup]] = weakref.WeakKeyDictionary()


def all_gather_single(output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start an all-gather, by the name that this version of torch has for it."""
    start: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return cast(dist.Work, start(output, input, group=group, async_op=True))


def reduce_scatter_single(output: torch.Tensor, input: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start a reduce-scatter, by the name that this version of torch has for it."""
    start: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return cast(dist.Work, start(output, input, group=group, async_op=True))


def private_group(channel: Channel, device: torch.device, timeout_s: float) -> dist.ProcessGroup:
    """The channel's group for tensors on `device`, in which a rank's number is its position. Collective at first."""
    if channel not in _groups:
        _groups[channel] = {}
        channel.on_close.append(lambda: _release(channel))
        channel.on_failure(lambda: _abort(channel))
    groups = _groups[channel]
    if device.type not in groups:
        groups[device.type] = _make(channel, device, timedelta(seconds=max(timeout_s, 30.0)))
    return groups[device.type]


def _make(channel: Channel, device: torch.device, timeout: timedelta) -> dist.ProcessGroup:
    if device.type in ("cpu", "cuda"):
        store = dist.PrefixStore(f"zerorng/{device.type}/{channel.token}", _torch_private.default_store())
        return _torch_private.unlisted_group(store, channel.position, channel.size, device.type, timeout)
    members_only = channel.size < dist.get_world_size()
    channel.require_equal(
        _torch_private.listed_group_count() if members_only else 0,
        "the number of process groups that they belong to",
        "Build the optimizer before making groups that hold only some of its ranks.",
    )
    order: dict[str, Any] = {} if list(channel.ranks) == sorted(channel.ranks) else {"sort_ranks": False}
    group: dist.ProcessGroup = dist.new_group(
        list(channel.ranks),
        timeout + timedelta(seconds=30),  # Later than our own deadline, which can name the late rank.
        backend=dist.get_default_backend_for_device(device),
        use_local_synchronization=members_only,
        **order,
    )
    return group


def _abort(channel: Channel) -> None:
    """End collectives that are queued on an accelerator, behind which the program's next read would wait for ever."""
    for kind, group in list(_groups.get(channel, {}).items()):
        if kind != "cpu":
            threading.Thread(target=group.abort, name="zerorng-abort", daemon=True).start()


def _release(channel: Channel) -> None:
    for kind, group in _groups.pop(channel).items():
        if channel.failed:
            # A group's destructor waits for work in flight, which a stalled peer will never finish.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        elif kind != "cpu":
            group.shutdown()


def finish(work: dist.Work, device: torch.device, channel: Channel, what: str, timeout_s: float | None) -> None:
    """Wait for an asynchronous collective. On an accelerator only the current stream waits, not the host."""
    if device.type != "cpu":
        channel.check()
        work.wait()
        return

    def poll(seconds: float) -> bool:
        try:
            return work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            if not work.is_completed():
                return False
        try:
            return work.wait()  # It ended just after the timeout, or with an error of its own.
        except RuntimeError as error:
            channel.explain(error)
            raise

    channel.wait(poll, what, timeout_s)


def await_device(device: torch.device, channel: Channel, what: str, timeout_s: float) -> None:
    """Wait for the current stream before reading a result: a plain read would hang if a peer had died."""
    if device.type == "cpu" or channel.size == 1:
        return
    event = torch.accelerator.current_stream(device).record_event()

    def poll(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (done := event.query()) and time.monotonic() < deadline:
            time.sleep(0)
        return bool(done)

    channel.wait(poll, what, timeout_s)
    channel.check()  # Aborted collectives end too, and leave garbage.
