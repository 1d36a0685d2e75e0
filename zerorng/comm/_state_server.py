"""Serving this rank's part of an optimizer's state, or of its gradient, to a peer that asks for it alone.

A rank can't change its state before the asker joins the next step, so a thread can read it safely. Requests
carry a version, the number of changes so far, and wait for a rank that is still finishing the last one.
"""

from __future__ import annotations

import contextlib
import errno
import io
import os
import pickle
import select
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zerorng._compat.distributed import accelerator_type
from zerorng._errors import PeerError
from zerorng._messages import logger
from zerorng.comm._bytes import as_bytes
from zerorng.comm._control import wire
from zerorng.comm._control.addresses import reachable_address
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, EXIT, POLL_S, ROOT, Endpoint
from zerorng.comm._control.wire import Connection
from zerorng.comm._streams import SideStream

# It gives a value, and the stream to read its tensors on, or raises RuntimeError if that can't be had.
Answerer = Callable[..., tuple[Any, SideStream]]

_Made = TypeVar("_Made")
_SEND_BYTES = 2**21  # The timeout is for each send.
_ADDRESSES = "addresses"
_WHAT = "opening the state server"
_servers: dict[Endpoint, StateServer] = {}


def state_server(channel: Channel) -> StateServer:
    """The server of a channel's ranks. The first call opens it, so all of them must make it."""
    server = _servers.get(channel.endpoint) or StateServer(channel)
    if channel.size > 1:
        _servers[channel.endpoint] = server
    return server


def find_server(endpoint: Endpoint) -> StateServer | None:
    """The server of an endpoint of several ranks, if it has been opened."""
    return _servers.get(endpoint)


def is_serving(endpoint: Endpoint) -> bool:
    """Whether a peer on this endpoint may still ask for some state."""
    return endpoint in _servers and bool(_servers[endpoint].served)


class _Reserve:
    """A file descriptor that is kept for the day when the program has used up all the others."""

    def __init__(self) -> None:
        self._kept: list[int] = []
        self.refill()

    def open(self, make: Callable[[], _Made]) -> _Made:
        """Call `make`, which needs a descriptor. Call `refill` once that has been closed."""
        try:
            return make()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            self.release()
            return make()

    def refill(self) -> None:
        with contextlib.suppress(OSError):
            if not self._kept:
                self._kept.append(os.open(os.devnull, os.O_RDONLY))

    def release(self) -> None:
        with contextlib.suppress(IndexError):
            os.close(self._kept.pop())


class StateServer:
    """A thread that hands optimizers' state to peers, and the client that asks theirs.

    An optimizer is served until every rank has released it, even after this rank's program has ended.
    """

    def __init__(self, channel: Channel) -> None:
        self._endpoint = endpoint = channel.endpoint
        self.served: dict[str, dict[str, Answerer]] = {}
        self._releases: dict[str, set[int]] = defaultdict(set)  # at the root
        self._linger_s = 0.0
        if channel.size == 1:
            return
        with channel.abort_on_error(_WHAT):
            self._listener = wire.listen(reachable_address())
            self._alarm, self._bell = map(wire.track, socket.socketpair())
        self._reserve, self._replying = _Reserve(), threading.Lock()
        self._callers: dict[socket.socket, threading.Thread] = {}  # with the thread that answers each
        self._thread = threading.Thread(target=self._run, name="zerorng-state", daemon=True)
        self._thread.start()
        endpoint.subscribe("release", self._count_release)
        endpoint.subscribe("released", lambda _, optimizer_id: self.stop_serving(optimizer_id))
        endpoint.subscribe(EXIT, self._linger)
        endpoint.subscribe(CLOSE, self._close)
        # Only the root keeps every address, and gives them to whoever asks, so this costs W and not W squared.
        self._addresses: list[Any] = []
        root = channel.reduce(self._listener.getsockname()[:2], self._keep_addresses, _WHAT)
        self._addresses = self._addresses or [root]

    def serve(self, optimizer_id: str, answerers: dict[str, Answerer], timeout_s: float) -> None:
        """Answer these questions too, until every rank has called `release` or for `timeout_s` after exit."""
        if len(self._endpoint.ranks) > 1:
            self.served[optimizer_id] = self.served.get(optimizer_id, {}) | answerers
            self._linger_s = max(self._linger_s, timeout_s)

    def release(self, optimizer_id: str) -> None:
        """Say that this rank will never fetch that state again. It does not wait."""
        if self._endpoint.failed:
            self.stop_serving(optimizer_id)
        elif optimizer_id in self.served and not self._endpoint.closed:
            self._endpoint.post(ROOT, "release", optimizer_id)

    def stop_serving(self, optimizer_id: str) -> None:
        self.served.pop(optimizer_id, None)

    def fetch(self, channel: Channel, group_rank: int, optimizer_id: str, question: str, *arguments: Any) -> Any:
        """A peer's answer, with its tensors on the CPU. No other rank needs to take part."""
        endpoint, timeout_s = self._endpoint, channel.timeout_s
        endpoint.require_own_process()
        if group_rank >= len(self._addresses):
            self._addresses = self.fetch(channel, ROOT, optimizer_id, _ADDRESSES)
        what = f"the optimizer state of rank {endpoint.ranks[group_rank]}"
        try:
            request = [optimizer_id, timeout_s, question, arguments]
            call = self._addresses[group_rank], endpoint.token, request, min(timeout_s, 10.0)
            connection = self._reserve.open(lambda: Connection.dial(*call))
            with connection.socket:
                connection.socket.settimeout(timeout_s)
                poller = select.poll()
                poller.register(connection.socket, select.POLLIN)
                endpoint.wait(lambda seconds: bool(poller.poll(1000 * seconds)), what, timeout_s)
                header = connection.receive()
                if "error" in header:
                    raise ConnectionAbortedError(header["error"])
                # A pickle, as in torch.distributed's object collectives: it comes from a rank of this job.
                return _TensorUnpickler(io.BytesIO(connection.read(header["bytes"])), connection).load()
        except PeerError:
            raise
        except OSError as error:
            endpoint.explain(error)
            raise PeerError(f"Could not get {what}: {error}. Resume from the last checkpoint.") from error
        finally:
            self._refill_reserve()

    def _refill_reserve(self) -> None:
        if not self._endpoint.closed:
            self._reserve.refill()

    def _keep_addresses(self, addresses: list[Any]) -> Any:
        self._addresses = addresses
        return addresses[ROOT]

    def _count_release(self, sender: int, optimizer_id: str) -> None:
        self._releases[optimizer_id].add(sender)
        if len(self._releases[optimizer_id]) == len(self._endpoint.ranks):
            del self._releases[optimizer_id]
            self._endpoint.tell_others("released", optimizer_id)
            self.stop_serving(optimizer_id)

    def _linger(self) -> None:
        """At exit, stay for as long as a peer may still ask for this rank's state."""
        endpoint = self._endpoint

        def is_over() -> bool:
            return not self.served or endpoint.failed or endpoint.root_is_gone

        endpoint.say_goodbye()
        for optimizer_id in list(self.served):
            self.release(optimizer_id)
        if not endpoint.pause(is_over, min(self._linger_s, 2.0)):
            logger.info("Rank %d stays until its peers end, in case they save.", endpoint.rank)
            if dist.is_initialized() and accelerator_type(None) is None:  # An accelerator's ends in _shutdown.py.
                dist.destroy_process_group()  # Or a peer in a collective of the user's would wait for us.
            endpoint.pause(is_over, self._linger_s - 2.0)

    def _close(self) -> None:
        _servers.pop(self._endpoint, None)
        self._bell.close()
        self._thread.join(1.0)
        for caller, thread in list(self._callers.items()):
            with contextlib.suppress(OSError):
                caller.shutdown(socket.SHUT_RD)  # One that has said nothing is not waited for.
            thread.join(1.0)
        self._listener.close()
        self._reserve.release()
        self.served.clear()

    def _run(self) -> None:
        with self._alarm:
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            poller.register(self._listener, select.POLLIN)
            while self._alarm.fileno() not in dict(poller.poll()):
                try:
                    caller = wire.track(self._reserve.open(self._listener.accept)[0])
                    thread = threading.Thread(target=self._answer, args=(caller,), name="zerorng-state", daemon=True)
                    thread.start()
                    self._callers = {each: its for each, its in self._callers.items() if its.is_alive()}
                    self._callers[caller] = thread
                except (OSError, RuntimeError):  # No descriptor, or no thread, just now.
                    time.sleep(POLL_S)

    def _answer(self, caller: socket.socket) -> None:
        """Each caller has a thread, so that one which says nothing, such as a port scanner, holds up no other."""
        with caller, contextlib.suppress(Exception):  # The asker sees its connection close, and raises.
            if greeted := Connection.greet(caller, self._endpoint.token):
                with self._replying:
                    self._reply(greeted[0], *greeted[1])
        self._refill_reserve()

    def _reply(self, asker: Connection, optimizer_id: str, timeout_s: float, question: str, arguments: Any) -> None:
        asker.socket.settimeout(timeout_s)
        outline = io.BytesIO()
        pickler = _TensorPickler(outline)
        try:
            if question == _ADDRESSES:
                state, stream = self._addresses, SideStream(torch.device("cpu"))
            elif optimizer_id in self.served:
                state, stream = self.served[optimizer_id][question](*arguments)
            else:
                raise RuntimeError("it has closed this optimizer")
            pickler.dump(state)
        except Exception as error:  # The asker raises it; this thread must live on.
            asker.send(wire.encode({"error": str(error)}))
            return
        asker.send(wire.encode({"bytes": outline.tell()}))
        asker.send(outline.getvalue())
        stream.claim_thread()
        with stream:
            for tensor in pickler.tensors:
                data = _bytes_of(tensor.detach().cpu())
                for start in range(0, len(data), _SEND_BYTES):
                    asker.send(data[start : start + _SEND_BYTES])


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class _TensorPickler(pickle.Pickler):
    """A pickler that leaves out the tensors' contents, which follow raw."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return None
        self.tensors.append(obj)
        return tuple(obj.shape), obj.dtype


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that reads each tensor's contents straight from the connection."""

    def __init__(self, file: io.BytesIO, connection: Connection) -> None:
        super().__init__(file)
        self._connection = connection

    def persistent_load(self, pid: Any) -> torch.Tensor:
        tensor = torch.empty(pid[0], dtype=pid[1], device="cpu")
        self._connection.read_into(_bytes_of(tensor))
        return tensor
