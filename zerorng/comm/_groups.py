"""Process groups that carry zerorng's tensors and nobody else's, and waiting on their work.

Chunks travel during backward and on ranks that are already in `step()`. On a group shared with the program,
they would meet its own collectives in another order on each rank.
"""

from __future__ import annotations

import hashlib
import math
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zerorng._compat.distributed import listed_group_count, set_group_timeout, unlisted_group
from zerorng.comm._background import finish_background
from zerorng.comm._control.addresses import steer_gloo
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, FAILURE, Endpoint
from zerorng.comm._launch_order import LaunchOrder
from zerorng.comm._shutdown import shutdown

_GRACE = timedelta(seconds=30)  # A backend's watchdog comes after our own deadline, which can name the late rank.
_ABORT_S = 10.0
_groups: dict[Endpoint, _PrivateGroups] = {}


class _PrivateGroups:
    """One endpoint's process groups, by device type. They are aborted when a rank fails, and end with the endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._by_kind: dict[str, dist.ProcessGroup] = {}
        self._watchdog_s: dict[str, float] = {}  # The longest timeout of any user of a group, if it is NCCL's.
        self._aborts: list[threading.Thread] = []
        self._order = LaunchOrder(endpoint)
        endpoint.subscribe(FAILURE, self._abort)
        endpoint.subscribe(CLOSE, self._release)

    def get(self, channel: Channel, device: torch.device) -> dist.ProcessGroup:
        if device.type not in self._by_kind:
            self._by_kind[device.type] = _make(channel, device)
            self._watchdog_s[device.type] = 0 if dist.get_default_backend_for_device(device) == "nccl" else math.inf
        if channel.timeout_s > self._watchdog_s[device.type]:
            # Only the watchdog can end a program that waits for a stalled peer in a read of its own, such as `item()`.
            self._watchdog_s[device.type] = channel.timeout_s
            set_group_timeout(self._by_kind[device.type], device, timedelta(seconds=channel.timeout_s) + _GRACE)
        if device.type != "cpu":
            self._order.note()
        return self._by_kind[device.type]

    def _abort(self) -> None:
        """End collectives queued on an accelerator, behind which the program's next read would wait for ever."""
        for kind, group in list(self._by_kind.items()):
            if kind != "cpu":
                thread = threading.Thread(target=group.abort, name="zerorng-abort", daemon=True)
                thread.start()
                self._aborts.append(thread)

    def _release(self) -> None:
        del _groups[self._endpoint]
        for thread in self._aborts:
            thread.join(_ABORT_S)  # Or the interpreter, and CUDA with it, may shut down in the middle of one.
        while self._by_kind:
            kind, group = self._by_kind.popitem()
            if self._endpoint.failed:
                shutdown.abandon(group)
            elif kind != "cpu" and self._endpoint.is_exiting:
                shutdown.add(group)
            elif kind != "cpu":
                group.shutdown()


def private_group(channel: Channel, device: torch.device) -> dist.ProcessGroup:
    """The channel's group for tensors on `device`, whose ranks are the channel's group ranks.

    Collective at first. Ask for it anew for each collective, which is how their order is watched.
    """
    finish_background(channel.endpoint)
    channel.endpoint.check()  # An aborted group would raise too, but without the cause.
    if channel.endpoint not in _groups:
        _groups[channel.endpoint] = _PrivateGroups(channel.endpoint)
    return _groups[channel.endpoint].get(channel, device)


def _make(channel: Channel, device: torch.device) -> dist.ProcessGroup:
    backend, timeout = dist.get_default_backend_for_device(device), timedelta(seconds=max(channel.timeout_s, 30.0))
    if device.type == "cpu":
        steer_gloo()
    else:
        shutdown.arm(channel.timeout_s)
    if backend == "nccl":  # NCCL's own wait for a missing rank can be neither timed nor aborted.
        channel.reduce(None, any, "the first use of NCCL")
    if device.type == "cpu" or backend == "nccl":
        # The name is logged, and the token is a secret.
        name = f"zerorng/{device.type}/{hashlib.sha256(channel.endpoint.token.encode()).hexdigest()[:16]}"
        return unlisted_group(name, channel.group_rank, channel.size, device.type, timeout)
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


def finish(work: dist.Work, device: torch.device, channel: Channel, what: str) -> None:
    """Wait for an asynchronous collective. On an accelerator only the current stream waits, not the host."""
    if device.type != "cpu":
        channel.endpoint.check()
        try:
            work.wait()
        except RuntimeError as error:
            channel.endpoint.explain(error)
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
            channel.endpoint.explain(error)
            raise

    channel.wait(poll, what)


def await_device(device: torch.device, channel: Channel, what: str, event: torch.Event | None = None) -> None:
    """Wait for `event`, or the current stream, before reading a result: a plain read would hang if a peer had died."""
    if device.type == "cpu" or channel.size == 1:
        return
    awaited = event or torch.accelerator.current_stream(device).record_event()

    def poll(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not (done := awaited.query()) and time.monotonic() < deadline:
            time.sleep(0)
        return bool(done)

    channel.wait(poll, what)
    channel.endpoint.check()  # Aborted collectives end too, and leave garbage.
