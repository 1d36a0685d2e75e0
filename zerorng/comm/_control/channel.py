"""Collectives on small values, over the control connections.

They have sockets of their own because a process group can't say which rank is late or dead, can't be interrupted,
and is gone after `destroy_process_group`. Each call is one round trip: a message up to the root, and one down.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from zerorng._compat.distributed import real_cause
from zerorng.comm._control.differences import different_calls, group_equal, require_equal
from zerorng.comm._control.endpoint import ROOT, Endpoint

_Value = TypeVar("_Value")


class Withdrawn(Exception):
    """The sign that this rank has taken its value back before the root used it. The others wait on as before."""


class Channel:
    """A handle for collectives on JSON values: an endpoint, and the timeout of every wait that is made through it.

    It has no state of its own, so optimizers with different timeouts each hold one on the same endpoint.
    `ranks` are global ranks, and `group_rank` is this rank's index in them.
    """

    def __init__(self, endpoint: Endpoint, timeout_s: float | None = None) -> None:
        self.endpoint, self.timeout_s = endpoint, timeout_s or endpoint.default_timeout_s
        self.ranks, self.size, self.group_rank = endpoint.ranks, len(endpoint.ranks), endpoint.group_rank

    def reduce(
        self,
        value: Any,
        merge: Callable[[list[Any]], Any],
        what: str,
        topic: str = "",
        gives_up: Callable[[], bool] | None = None,
    ) -> Any:
        """Give every rank `merge(values by group rank)`, computed once, at the root.

        `what` names the call in errors. All ranks must give the same one, or else the same `topic`. `gives_up` is asked
        now and then while this rank waits. If it says so, and it is not too late, the call raises `Withdrawn`.
        """
        endpoint, call = self.endpoint, [topic or what, value]
        endpoint.require_own_process()
        endpoint.check()
        if self.size == 1:
            return _as_received(merge([_as_received(value)]))
        with self.abort_on_error(what):
            if self.group_rank != ROOT:
                endpoint.submit(call)
                (reply,) = endpoint.receive(what, self.timeout_s, gives_up)
            elif reply := endpoint.receive(what, self.timeout_s, gives_up):
                calls = [_as_received(call), *reply]
                names = group_equal([name for name, _ in calls], self.ranks)
                reply = [names, merge([value for _, value in calls]) if len(names) == 1 else None]
                endpoint.submit(reply)
                reply = _as_received(reply)
        if not reply:
            raise Withdrawn
        if len(reply[0]) > 1:
            raise different_calls(reply[0])
        return reply[1]

    def forestall(self, value: Any, result: Any, what: str) -> None:
        """Take part in a `reduce` without waiting, on a rank that knows the `result` which its `value` leads to."""
        endpoint = self.endpoint
        endpoint.check()
        if self.size > 1:
            with self.abort_on_error(what):
                endpoint.ignore()
                endpoint.submit([[[what, [], self.size]], result] if self.group_rank == ROOT else [what, value])

    def first(self, value: _Value | None, what: str) -> _Value | None:
        """The value of the first rank that has one."""
        found: _Value | None = self.reduce(value, lambda values: next(filter(None, values), None), what)
        return found

    def distinct(self, value: Any, what: str) -> list[list[Any]]:
        """The distinct values, as `group_equal` gives them."""
        return list(self.reduce(value, lambda values: group_equal(values, self.ranks), what))

    def require_equal(self, value: Any, what: str, cure: str) -> None:
        """Raise on every rank unless all gave the same value."""
        require_equal(self.distinct(value, what), what, cure)

    def wait(self, poll: Callable[[float], bool], what: str) -> None:
        """Call `poll(seconds it may block)` until it is true. Raise when a peer fails, or at the timeout."""
        self.endpoint.wait(poll, what, self.timeout_s)

    @contextlib.contextmanager
    def abort_on_error(self, what: str) -> Iterator[None]:
        """A stretch that no rank may leave alone: an exception in it, Ctrl-C included, fails the channel for all."""
        try:
            yield
        except BaseException as raised:
            error = real_cause(raised)
            if isinstance(error, dist.DistBackendError):  # A peer's failure aborts NCCL, maybe in the middle of a call.
                self.endpoint.explain(error)
            self.endpoint.abort(what, error)
            if error is not raised:
                raise error from error.__cause__
            raise


def _as_received(value: Any) -> Any:
    return json.loads(json.dumps(value))
