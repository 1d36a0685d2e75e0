"""The thread that listens to a star's connections, whatever the main thread is doing.

It queues data for the main thread, and deals with the rest itself: a peer's death, a roll call after a
timeout, and the count of ranks that have let go of an optimizer. Every message is `[kind, *arguments]`, and
`_on_<kind>` handles it. The hub posts to itself as to any other rank.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from zerorng._errors import PeerError, PeerTimeoutError
from zerorng._messages import name_ranks
from zerorng.comm import _wire
from zerorng.comm._rendezvous import Star

HUB = 0
_SEND_S = 60.0


class Links:
    """One rank's end of a star. `changed` is notified after every message."""

    def __init__(self, star: Star, ranks: tuple[int, ...], position: int, on_released: Callable[[int], None]) -> None:
        self.changed = threading.Condition()
        self.inbox: dict[int, deque[Any]] = defaultdict(deque)
        self.left: set[int] = set()
        self.addresses = [star.addresses[place] for place in sorted(star.addresses)]
        self.waiting_for: str | None = None
        self.whereabouts: dict[int, str | None] = {}
        self.failure: tuple[str, bool] | None = None
        self.on_failure: list[Callable[[], None]] = []
        self.hub_is_gone = False
        self._ranks, self._position, self._connections = ranks, position, star.connections
        self._released_here = on_released
        self._releases: dict[int, set[int]] = defaultdict(set)
        self._thread: threading.Thread | None = None
        if self._connections:
            self._alarm, self._bell = map(_wire.track, socket.socketpair())
            self._thread = threading.Thread(target=self._listen, name="zerorng-links", daemon=True)
            self._thread.start()

    def post(self, position: int, *message: Any) -> None:
        """Send to one rank. A broken connection is left for the listening thread to report."""
        if position == self._position:
            self._handle(position, list(message))
        else:
            self._send([position], message)

    def tell_others(self, *message: Any) -> None:
        """Send to every rank that this one is connected to."""
        self._send(list(self._connections), message)

    def fail(self, message: str, timed_out: bool = False) -> None:
        """Record the first failure, and pass it on."""
        with self.changed:
            if self.failure is not None:
                return
            self.failure = (message, timed_out)
            self.tell_others("failed", message, timed_out)
            for react in self.on_failure:
                react()
            self.changed.notify_all()

    def check(self) -> None:
        """Raise if any rank has failed."""
        if self.failure is not None:
            message, timed_out = self.failure
            raise (PeerTimeoutError if timed_out else PeerError)(message)

    def close(self) -> None:
        if self._thread is not None:
            self._bell.close()
            self._thread.join()
            self._alarm.close()
            self._thread = None
        for connection in self._connections.values():
            connection.close()

    def _send(self, positions: list[int], message: Any) -> None:
        frame = _wire.encode(message)
        for position in positions:
            with contextlib.suppress(OSError):
                self._connections[position].send(frame)

    def _listen(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._alarm, selectors.EVENT_READ)
            for position, connection in self._connections.items():
                connection.socket.settimeout(_SEND_S)
                selector.register(connection.socket, selectors.EVENT_READ, position)
            while True:
                for key, _ in selector.select():
                    if key.data is None:
                        return
                    try:
                        messages = self._connections[key.data].receive_ready()
                    except OSError:
                        selector.unregister(key.fileobj)
                        messages = [["gone"]]
                    for message in messages:
                        self._handle(key.data, message)

    def _handle(self, sender: int, message: list[Any]) -> None:
        with self.changed:
            getattr(self, f"_on_{message[0]}")(sender, *message[1:])
            self.changed.notify_all()

    def _on_data(self, sender: int, data: Any) -> None:
        self.inbox[sender].append(data)

    def _on_failed(self, _: int, message: str, timed_out: bool) -> None:
        self.fail(message, timed_out)

    def _on_leaving(self, sender: int) -> None:
        self.left.add(sender)

    def _on_gone(self, sender: int) -> None:
        self.hub_is_gone |= sender == HUB
        if sender not in self.left:
            self.fail(
                f"The process of rank {self._ranks[sender]} died. See its own output for the cause, "
                "then restart the job from its last checkpoint."
            )

    def _on_lookup(self, sender: int) -> None:
        self.post(sender, "addresses", self.addresses)

    def _on_addresses(self, _: int, addresses: list[Any]) -> None:
        self.addresses = addresses

    def _on_release(self, sender: int, key: int) -> None:
        self._releases[key].add(sender)
        if len(self._releases[key]) == len(self._ranks):
            del self._releases[key]
            self.tell_others("released", key)
            self._released_here(key)

    def _on_released(self, _: int, key: int) -> None:
        self._released_here(key)

    def _on_roll_call(self, _: int) -> None:
        if not self.whereabouts:
            self.whereabouts[HUB] = self.waiting_for
            self.tell_others("where")

    def _on_where(self, _: int) -> None:
        self.post(HUB, "here", self.waiting_for)

    def _on_here(self, sender: int, waiting_for: str | None) -> None:
        self.whereabouts[sender] = waiting_for

    def _on_blame(self, _: int, complaint: str) -> None:
        """End a roll call. The late ranks are those that were not waiting themselves, or did not answer."""
        silent = [rank for position, rank in enumerate(self._ranks) if position not in self.whereabouts]
        busy = [self._ranks[position] for position, doing in self.whereabouts.items() if doing is None]
        self.fail(describe_lateness(complaint, busy, silent), timed_out=True)


def describe_lateness(complaint: str, busy: list[int], silent: list[int]) -> str:
    """The message of a timeout."""
    parts = [complaint]
    if busy:
        parts.append(
            f"Late: {name_ranks(busy)}, running but elsewhere. Make the same calls on every rank, with no "
            "collective in between that only some have reached, whether your own or that of an optimizer on another "
            "process group. If the rank is only slow, raise `timeout`."
        )
    if silent:
        parts.append(f"No answer from {name_ranks(silent)}: the process is stopped, or the link to it is cut.")
    if not busy and not silent:
        parts.append("Every rank is waiting, so the link that carries tensors is cut or too slow for `timeout`.")
    return " ".join(parts)
