"""The control channel of a set of ranks: small values on the CPU, and waits that always end.

It has sockets of its own because a process group can't say which rank is late or dead, can't be interrupted,
and is gone after `destroy_process_group`. Each call costs one message up and one down a rank.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import multiprocessing.util
import select
import socket
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from zerorng._compat.distributed import default_store, group_timeout
from zerorng._errors import PeerError, RankMismatchError
from zerorng._layout import world
from zerorng._messages import logger, name_ranks
from zerorng.comm import _rendezvous, _responder
from zerorng.comm._differences import group_equal, require_equal
from zerorng.comm._links import HUB, Links, describe_lateness

_Value = TypeVar("_Value")

POLL_S = 0.1
_ROLL_CALL_S = 0.5

# The channels that optimizers use, each with the function that waits until all its ranks have reached a call.
training_channels: dict[Channel, Callable[[str], None]] = {}


class Channel:
    """Collectives on JSON values among `ranks`, which are global ranks; `position` is this rank's index in them."""

    def __init__(self, ranks: tuple[int, ...], key: str, timeout_s: float, *, is_world: bool = False) -> None:
        self.ranks, self.size, self.timeout_s = ranks, len(ranks), timeout_s
        self.position = ranks.index(world()[0])
        self.unfinished: str | None = None  # An exchange that peers would wait on for ever if this rank left now.
        self.on_close: list[Callable[[], object]] = []
        self.closed = False
        self._is_world = is_world
        self._linger_s = 0.0
        self._responder = _responder.Responder() if self.size > 1 else None
        star = _rendezvous.Star()
        if self._responder is not None:
            store = default_store()
            star = _rendezvous.connect(store, key, ranks, self.position, self._responder.address, timeout_s)
        self.token = star.token
        self._links = Links(star, ranks, self.position, self.stop_serving)
        # Unlike atexit, this also runs in a child of multiprocessing, and never in a forked DataLoader worker.
        self._at_exit = multiprocessing.util.Finalize(None, self._leave, exitpriority=0)

    @property
    def failed(self) -> bool:
        return self._links.failure is not None

    @property
    def is_serving(self) -> bool:
        return self._responder is not None and bool(self._responder.served)

    def on_failure(self, react: Callable[[], None]) -> None:
        """Call `react` as soon as any rank fails, from whichever thread hears of it. It must not wait."""
        self._links.on_failure.append(react)

    def check(self) -> None:
        """Raise if any rank has failed."""
        self._links.check()

    def reduce(
        self, value: Any, merge: Callable[[list[Any]], Any], what: str, timeout_s: float | None = None, topic: str = ""
    ) -> Any:
        """Give every rank `merge(values by position)`, computed once, at the hub.

        `what` names the call in errors. All ranks must give the same one, or else the same `topic`.
        """
        self.check()
        if self.size == 1:
            return json.loads(json.dumps(merge(json.loads(json.dumps([value])))))
        with self.all_or_fail(what):
            if self.position == HUB:
                calls = [
                    json.loads(json.dumps([topic or what, value])),
                    *self._take(range(1, self.size), what, timeout_s),
                ]
                names = group_equal([name for name, _ in calls], self.ranks)
                reply = [names, merge([value for _, value in calls]) if len(names) == 1 else None]
                self._links.tell_others("data", reply)
                reply = json.loads(json.dumps(reply))
            else:
                self._links.post(HUB, "data", [topic or what, value])
                (reply,) = self._take(range(1), what, timeout_s)
        if len(reply[0]) > 1:
            raise different_calls(reply[0])
        return reply[1]

    def catch_up(self, what: str) -> None:
        """Before a collective that has no part in training, serve the ranks that are still busy with a gradient."""
        for channel, serve in list(training_channels.items()):
            if (self._is_world or channel is self) and is_current(channel):
                serve(what)

    def all_gather(self, value: Any, what: str, timeout_s: float | None = None) -> list[Any]:
        """Every rank's value, by position."""
        self.catch_up(what)
        return list(self.reduce(value, list, what, timeout_s))

    def first(self, value: _Value | None, what: str, timeout_s: float | None = None) -> _Value | None:
        """The value of the first rank that has one."""
        found: _Value | None = self.reduce(value, lambda values: next(filter(None, values), None), what, timeout_s)
        return found

    def distinct(self, value: Any, what: str, timeout_s: float | None = None, topic: str = "") -> list[list[Any]]:
        """The distinct values, as `group_equal` gives them."""
        return list(self.reduce(value, lambda values: group_equal(values, self.ranks), what, timeout_s, topic))

    def require_equal(self, value: Any, what: str, cure: str, timeout_s: float | None = None) -> None:
        """Raise on every rank unless all gave the same value."""
        require_equal(self.distinct(value, what, timeout_s), what, cure)

    def wait(self, poll: Callable[[float], bool], what: str, timeout_s: float | None = None) -> None:
        """Call `poll(seconds it may block)` until it is true. Raise when a peer fails, or at the timeout."""
        timeout_s = timeout_s or self.timeout_s
        deadline = time.monotonic() + timeout_s
        self._links.waiting_for = what
        try:
            while not poll(POLL_S):
                self._links.check()
                if time.monotonic() > deadline:
                    self._blame(f"Rank {self.ranks[self.position]} waited {timeout_s:g} s for {what}.")
        finally:
            self._links.waiting_for = None

    @contextlib.contextmanager
    def all_or_fail(self, what: str) -> Iterator[None]:
        """A stretch that no rank may leave alone: an exception in it, Ctrl-C included, fails the channel for all."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, dist.DistBackendError):  # A peer's failure aborts NCCL, maybe in the middle of a call.
                self.explain(error)
            self.fail(what, error)
            raise

    def fail(self, what: str, error: BaseException) -> None:
        """Tell the peers that this rank won't finish `what`."""
        self._links.fail(
            f"Rank {self.ranks[self.position]} stopped during {what} with {error!r}, so the ranks are out of step. "
            "Restart from the last checkpoint."
        )

    def explain(self, error: Exception) -> None:
        """Raise the failure behind a transport's error, if news of one arrives soon."""
        with self._links.changed:
            self._links.changed.wait_for(lambda: self.failed, 2.0)
        try:
            self._links.check()
        except PeerError as failure:
            raise failure from error

    def serve(self, key: int, served: _responder.Served, timeout_s: float) -> None:
        """Let peers `fetch` from `served`, until every rank has called `release(key)` or `timeout_s` after exit."""
        self._linger_s = max(self._linger_s, timeout_s)
        if self._responder is not None:
            self._responder.serve(key, served, self.token)

    def release(self, key: int) -> None:
        """Say that this rank will never fetch `key` again. It does not wait."""
        if self.failed:
            self.stop_serving(key)
        elif self._responder is not None and not self.closed:
            self._links.post(HUB, "release", key)

    def stop_serving(self, key: int) -> None:
        if self._responder is not None:
            self._responder.served.pop(key, None)

    def fetch(self, position: int, key: int, stamp: int, chunk_bytes: int, timeout_s: float) -> Any:
        """What the rank at `position` serves under `key`. No other rank needs to take part."""
        what = f"the optimizer state of rank {self.ranks[position]}"

        def await_reply(sock: socket.socket) -> None:
            poller = select.poll()
            poller.register(sock, select.POLLIN)
            self.wait(lambda seconds: bool(poller.poll(1000 * seconds)), what, timeout_s)

        try:
            if not self._links.addresses:
                self._links.post(HUB, "lookup")
                self._await(lambda: bool(self._links.addresses) or HUB in self._links.left, what, timeout_s)
                self._await(lambda: bool(self._links.addresses), what, 2 * _ROLL_CALL_S)
            address = self._links.addresses[position]
            return _responder.fetch(address, self.token, [key, stamp, chunk_bytes, timeout_s], await_reply)
        except PeerError:
            raise
        except OSError as error:
            self.explain(error)
            raise PeerError(f"Could not get {what}: {error}. Resume from the last checkpoint.") from error

    def close(self) -> None:
        """Release the sockets and threads. Peers that still wait for this rank raise."""
        if self.closed:
            return
        self.closed = True
        self._at_exit.cancel()
        training_channels.pop(self, None)
        self._links.tell_others("leaving")
        for release in self.on_close:
            release()
        self._links.close()
        self._links.failure = self._links.failure or ("This rank has closed its connection to the others.", False)
        if self._responder is not None:
            self._responder.close()

    def _await(self, condition: Callable[[], bool], what: str, timeout_s: float | None) -> None:
        changed = self._links.changed

        def poll(seconds: float) -> bool:
            with changed:
                changed.wait_for(lambda: condition() or self.failed, seconds)
                return condition()

        self.wait(poll, what, timeout_s)

    def _take(self, positions: range, what: str, timeout_s: float | None) -> list[Any]:
        links = self._links
        missing = list(positions)

        def all_here() -> bool:
            while missing and links.inbox[missing[-1]]:
                missing.pop()
            if gone := [self.ranks[place] for place in links.left if place in positions and not links.inbox[place]]:
                links.fail(
                    f"The program has ended on {name_ranks(gone)} while others wait for {what}. Make the same "
                    "calls on every rank; if data runs out early on some, train inside `with zerorng.join():`."
                )
            return not missing

        self._await(all_here, what, timeout_s)
        return [links.inbox[position].popleft() for position in positions]

    def _blame(self, complaint: str) -> None:
        """Find out who is late, tell everyone, and raise."""
        links = self._links
        links.post(HUB, "roll_call")
        with links.changed:
            links.changed.wait_for(lambda: self.failed or len(links.whereabouts) == self.size, _ROLL_CALL_S)
            links.post(HUB, "blame", complaint)
            links.changed.wait_for(lambda: self.failed, _ROLL_CALL_S)
        links.fail(describe_lateness(complaint, [], [self.ranks[HUB]]), timed_out=True)
        links.check()

    def _leave(self) -> None:
        """At exit, stay for as long as a peer may still ask for this rank's state."""
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.fail("its program", error)
        elif self.unfinished is not None:
            self.fail(self.unfinished, SystemExit())
        elif self._responder is not None and self._responder.served:
            served = self._responder.served

            def is_over() -> bool:
                return not served or self.failed or self._links.hub_is_gone

            self._links.tell_others("leaving")
            for key in list(served):
                self.release(key)
            with self._links.changed:
                released = self._links.changed.wait_for(is_over, min(self._linger_s, 2.0))
            if not released:
                logger.info("Rank %d stays until its peers end, in case they save.", self.ranks[self.position])
                if dist.is_initialized():
                    dist.destroy_process_group()  # Or a peer in a collective of the user's would wait for us.
                with self._links.changed:
                    self._links.changed.wait_for(is_over, self._linger_s - 2.0)
        self.close()


def different_calls(groups: list[list[Any]]) -> RankMismatchError:
    """The error for ranks that are in different calls, given `group_equal` of the calls' names."""
    where = "; ".join(f"{name_ranks(ranks, count)} in {name}" for name, ranks, count in groups[:4])
    return RankMismatchError(
        f"Ranks are in different calls: {where}. Every rank must make these calls, in the same order. "
        "If data runs out early on some ranks, train inside `with zerorng.join():`."
    )


_open: dict[tuple[str, tuple[int, ...]], Channel] = {}
_opened: Counter[tuple[str, tuple[int, ...]]] = Counter()
_job: weakref.ref[dist.ProcessGroup] | None = None


def open_channel(ranks: tuple[int, ...], name: str = "main", timeout_s: float | None = None) -> Channel:
    """The channel called `name` among `ranks`. The first call connects them, so all of them must make it."""
    global _job
    job = dist.group.WORLD if dist.is_initialized() else None
    if job is not None and (_job is None or _job() is not job):
        _open.clear()
        _opened.clear()
        _job = weakref.ref(job)
    channel = _open.get((name, ranks))
    if channel is not None and channel.size > 1 and not channel.closed:
        channel.check()  # Connecting afresh would mean waiting for a rank that may be dead.
    if channel is None or channel.failed:
        _opened[name, ranks] += 1
        key = f"zerorng/{name}/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}/{_opened[name, ranks]}"
        default_s = group_timeout(job).total_seconds()
        is_world = name == "main" and ranks == tuple(range(world()[1]))
        channel = _open[name, ranks] = Channel(ranks, key, timeout_s or default_s, is_world=is_world)
        channel.timeout_s = default_s
    return channel


def is_current(channel: Channel) -> bool:
    """Whether a channel works, and does not belong to a process group that has since been destroyed."""
    return not channel.failed and (channel.size == 1 or (dist.is_initialized() and channel in _open.values()))


def world_channel(timeout_s: float | None = None) -> Channel:
    """The main channel among all ranks."""
    return open_channel(tuple(range(world()[1])), timeout_s=timeout_s)
