"""Process groups that carry zerorng's tensors and nobody else's, and waiting on their work.

Chunks travel during backward and on ranks that are already in `step()`. On a group shared with the program,
they would meet its own collectives in another order on each rank.
"""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from zerorng._compat.distributed import default_store, listed_group_count, unlisted_group
from zerorng.comm._channel import Channel

_GRACE = timedelta(seconds=30)  # A backend's watchdog comes after our own deadline, which can name the late rank.
_ABORT_S = 10.0


@dataclass
class _Groups:
    """A channel's groups, by device type."""

    by_kind: dict[str, dist.ProcessGroup] = field(default_factory=dict)
    watchdog_s: float = 0.0  # The longest timeout of any user of the NCCL group.
    aborts: list[threading.Thread] = field(default_factory=list)


_groups: weakref.WeakKeyDictionary[Channel, _Groups] = weakref.WeakKeyDictionary()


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
    channel.check()  # An aborted group would raise too, but without the cause.
    if channel not in _groups:
        _groups[channel] = _Groups()
        channel.on_close.append(lambda: _release(channel))
        channel.on_failure(lambda: _abort(channel))
    groups = _groups[channel]
    if device.type not in groups.by_kind:
        groups.by_kind[device.type] = _make(channel, device, timeout_s)
    group = groups.by_kind[device.type]
    if timeout_s > groups.watchdog_s and dist.get_default_backend_for_device(device) == "nccl":
        # Only the watchdog can end a program that waits for a stalled peer in a read of its own, such as `item()`.
        groups.watchdog_s = timeout_s
        group.set_timeout(timedelta(seconds=timeout_s) + _GRACE)
    return group


def _make(channel: Channel, device: torch.device, timeout_s: float) -> dist.ProcessGroup:
    backend, timeout = dist.get_default_backend_for_device(device), timedelta(seconds=max(timeout_s, 30.0))
    if backend == "nccl":  # NCCL's own wait for a missing rank can be neither timed nor aborted.
        channel.reduce(None, any, "the first use of NCCL", timeout_s)
    if device.type == "cpu" or backend == "nccl":
        store = dist.PrefixStore(f"zerorng/{device.type}/{channel.token}", default_store())
        return unlisted_group(store, channel.position, channel.size, device.type, timeout)
    members_only = channel.size < dist.get_world_size()
    channel.require_equal(
        listed_group_count() if members_only else 0,
        "the number of process groups that they belong to",
        "Build the optimizer before making groups that hold only some of its ranks.",
    )
    order: dict[str, Any] = {} if list(channel.ranks) == sorted(channel.ranks) else {"sort_ranks": False}
    group: dist.ProcessGroup = dist.new_group(
        list(channel.ranks), timeout + _GRACE, backend=backend, use_local_synchronization=members_only, **order
    )
    return group


def _abort(channel: Channel) -> None:
    """End collectives that are queued on an accelerator, behind which the program's next read would wait for ever."""
    groups = _groups.get(channel, _Groups())
    for kind, group in list(groups.by_kind.items()):
        if kind != "cpu":
            thread = threading.Thread(target=group.abort, name="zerorng-abort", daemon=True)
            thread.start()
            groups.aborts.append(thread)


def _release(channel: Channel) -> None:
    groups = _groups.pop(channel)
    for thread in groups.aborts:
        thread.join(_ABORT_S)  # Or the interpreter, and CUDA with it, may shut down in the middle of one.
    for kind, group in groups.by_kind.items():
        if channel.failed:
            # A group's destructor waits for work in flight, which a stalled peer will never finish.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
        elif kind != "cpu":
            group.shutdown()


def finish(work: dist.Work, device: torch.device, channel: Channel, what: str, timeout_s: float | None) -> None:
    """Wait for an asynchronous collective. On an accelerator only the current stream waits, not the host."""
    if device.type != "cpu":
        channel.check()
        try:
            work.wait()
        except RuntimeError as error:
            channel.explain(error)
            raise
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
