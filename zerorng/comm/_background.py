"""Exchanges that go on after their call has returned: on the side stream, or for CPU ranks in a thread."""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from zerorng._compat import native_readers
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSING, Endpoint
from zerorng.comm._streams import SideStream

_NAME = "zerorng-gather"
_workers: dict[Endpoint, "_Worker"] = {}
_latest: weakref.WeakKeyDictionary[Endpoint, "_OnStream"] = weakref.WeakKeyDictionary()


class Arrival(Protocol):
    """The end of one such exchange. They end in the order in which they began."""

    def wait(self) -> None:
        """Have the caller's later work come after it. It raises what the exchange has raised."""

    def then(self, callback: Callable[[], None]) -> None:
        """Call `callback` once `wait` would neither block nor raise, maybe in another thread."""


class Background:
    """A source of exchanges for one set of ranks. All ranks begin the same ones in the same order."""

    def __init__(self, channel: Channel, device: torch.device, stream: SideStream) -> None:
        self._channel, self._device, self._stream = channel, device, stream
        self._readers: dict[torch.Stream, int] = {}  # Each with the last exchange that it has waited for.
        self._begun = 0
        if device.type != "cpu":
            native_readers.stream_listeners.add(self)

    def stream_waits(self, stream: torch.Stream) -> None:
        """Note a stream that waits for another while exchanges go on. It would have seen them done, had they been."""
        if stream.device == self._device:
            self._readers.setdefault(stream, 0)

    def begin(self, exchange: Callable[[], None], what: str) -> Arrival:
        """Run `exchange` after the caller's work so far."""
        if self._device.type == "cpu":
            endpoint = self._channel.endpoint
            return _OnThread((_workers.get(endpoint) or _Worker(endpoint)).submit(self._channel, exchange, what))
        self._readers.setdefault(torch.accelerator.current_stream(self._device), 0)
        self._stream.wait_for_current()
        with self._stream:
            exchange()
            self._begun += 1
            arrival = _OnStream(torch.accelerator.current_stream(self._device), self._begun, self._readers)
        _latest[self._channel.endpoint] = arrival
        return arrival


def finish_background(endpoint: Endpoint) -> None:
    """Before a use of the ranks' links, groups or buffers, come after these exchanges: two users would mix."""
    if _latest and (arrival := _latest.get(endpoint)) is not None:
        arrival.precede_current()
    if _workers and (worker := _workers.get(endpoint)) is not None:
        worker.finish()


class _Worker:
    """One endpoint's thread. Its waits end at a failure or at the timeout, and so do all waits for it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._pool = endpoint, concurrent.futures.ThreadPoolExecutor(1, _NAME)
        self._last: list[concurrent.futures.Future[None]] = []
        _workers[endpoint] = self
        endpoint.subscribe(CLOSING, self._close)

    def submit(self, channel: Channel, exchange: Callable[[], None], what: str) -> concurrent.futures.Future[None]:
        def run() -> None:
            with channel.abort_on_error(what), torch.no_grad():
                exchange()

        self._last = [self._pool.submit(run)]
        return self._last[0]

    def finish(self) -> None:
        if not threading.current_thread().name.startswith(_NAME):
            concurrent.futures.wait(self._last)

    def _close(self) -> None:
        self._pool.shutdown()
        del _workers[self._endpoint]


class _OnThread:
    """The end of an exchange in a `_Worker`."""

    def __init__(self, future: concurrent.futures.Future[None]) -> None:
        self._future = future

    def wait(self) -> None:
        self._future.result()

    def then(self, callback: Callable[[], None]) -> None:
        self._future.add_done_callback(lambda future: None if future.exception() else callback())


class _OnStream:
    """What one stream has waited for may next be used on any, so every stream that has ever asked waits too."""

    def __init__(self, side: torch.Stream, number: int, readers: dict[torch.Stream, int]) -> None:
        self._side, self._device, self._event = side, side.device, side.record_event()
        self._number, self._readers = number, readers

    def precede_current(self) -> None:
        current = torch.accelerator.current_stream(self._device)
        if current != self._side and self._readers.get(current, 0) < self._number:
            current.wait_event(self._event)

    def wait(self) -> None:
        self._readers.setdefault(torch.accelerator.current_stream(self._device), 0)
        for stream, last in list(self._readers.items()):
            if last < self._number:
                stream.wait_event(self._event)
                self._readers[stream] = self._number

    def then(self, callback: Callable[[], None]) -> None:
        callback()
