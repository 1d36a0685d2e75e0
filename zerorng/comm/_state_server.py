"""Serving this rank's part of an optimizer's state to a peer that asks for it alone.

A rank can't change its state before the asker joins the next step, so a thread can read it safely. Requests
carry a version, the number of changes so far, and wait for a rank that is still finishing the last one.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import select
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from zerorng._errors import PeerError
from zerorng._messages import logger
from zerorng.comm._bytes import as_bytes
from zerorng.comm._control import wire
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, EXIT, ROOT, Endpoint
from zerorng.comm._control.wire import Connection
from zerorng.comm._streams import SideStream

# Given a version and a timeout: the state, and the stream to read it on. It raises RuntimeError if that can't be had.
Snapshot = Callable[[int, float], tuple[Any, SideStream]]

_WHAT = "opening the state server"
_servers: dict[Endpoint, StateServer] = {}


def state_server(channel: Channel) -> StateServer:
    """The server of a channel's ranks. The first call opens it, so all of them must make it."""
    if channel.endpoint not in _servers:
        _servers[channel.endpoint] = StateServer(channel)
    return _servers[channel.endpoint]


def is_serving(endpoint: Endpoint) -> bool:
    """Whether a peer on this endpoint may still ask for some state."""
    return endpoint in _servers and bool(_servers[endpoint].served)


class StateServer:
    """A thread that hands optimizers' state to peers, and the client that asks theirs.

    An optimizer is served until every rank has released it, even after this rank's program has ended.
    """

    def __init__(self, channel: Channel) -> None:
        self._endpoint = endpoint = channel.endpoint
        self.served: dict[str, Snapshot] = {}
        self._releases: dict[str, set[int]] = defaultdict(set)  # at the root
        self._linger_s = 0.0
        endpoint.subscribe(CLOSE, lambda: _servers.pop(endpoint, None))
        if channel.size == 1:
            return
        with channel.abort_on_error(_WHAT):
            self._listener = wire.listen(wire.reachable_address())
            self._alarm, self._bell = map(wire.track, socket.socketpair())
        self._thread = threading.Thread(target=self._run, name="zerorng-state", daemon=True)
        self._thread.start()
        endpoint.subscribe("release", self._count_release)
        endpoint.subscribe("released", lambda _, optimizer_id: self.stop_serving(optimizer_id))
        endpoint.subscribe(EXIT, self._linger)
        endpoint.subscribe(CLOSE, self._close)
        # Only the root keeps every address, and adds them to its replies, so this costs W and not W squared.
        self._addresses: list[Any] = []
        root = channel.reduce(self._listener.getsockname()[:2], self._keep_addresses, _WHAT)
        self._addresses = self._addresses or [root]

    def serve(self, optimizer_id: str, snapshot: Snapshot, timeout_s: float) -> None:
        """Let peers `fetch` this state, until every rank has called `release` or for `timeout_s` after exit."""
        if len(self._endpoint.ranks) > 1:
            self.served[optimizer_id], self._linger_s = snapshot, max(self._linger_s, timeout_s)

    def release(self, optimizer_id: str) -> None:
        """Say that this rank will never fetch that state again. It does not wait."""
        if self._endpoint.failed:
            self.stop_serving(optimizer_id)
        elif optimizer_id in self.served and not self._endpoint.closed:
            self._endpoint.post(ROOT, "release", optimizer_id)

    def stop_serving(self, optimizer_id: str) -> None:
        self.served.pop(optimizer_id, None)

    def fetch(self, group_rank: int, optimizer_id: str, version: int, chunk_bytes: int, timeout_s: float) -> Any:
        """A peer's state, on the CPU. No other rank needs to take part. Ask the root before any other."""
        endpoint = self._endpoint
        what = f"the optimizer state of rank {endpoint.ranks[group_rank]}"
        try:
            request = [optimizer_id, version, chunk_bytes, timeout_s]
            connection = Connection.dial(self._addresses[group_rank], endpoint.token, request, timeout_s)
            with connection.socket:
                poller = select.poll()
                poller.register(connection.socket, select.POLLIN)
                endpoint.wait(lambda seconds: bool(poller.poll(1000 * seconds)), what, timeout_s)
                header = connection.receive()
                if "error" in header:
                    raise ConnectionAbortedError(header["error"])
                self._addresses = header["addresses"] or self._addresses
                # A pickle, as in torch.distributed's object collectives: it comes from a rank of this job.
                return _TensorUnpickler(io.BytesIO(connection.read(header["bytes"])), connection).load()
        except PeerError:
            raise
        except OSError as error:
            endpoint.explain(error)
            raise PeerError(f"Could not get {what}: {error}. Resume from the last checkpoint.") from error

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

        endpoint.tell_others("leaving")
        for optimizer_id in list(self.served):
            self.release(optimizer_id)
        if not endpoint.pause(is_over, min(self._linger_s, 2.0)):
            logger.info("Rank %d stays until its peers end, in case they save.", endpoint.rank)
            if dist.is_initialized():
                dist.destroy_process_group()  # Or a peer in a collective of the user's would wait for us.
            endpoint.pause(is_over, self._linger_s - 2.0)

    def _close(self) -> None:
        self._bell.close()
        self._thread.join(1.0)
        self._listener.close()
        self.served.clear()

    def _run(self) -> None:
        with self._alarm:
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            poller.register(self._listener, select.POLLIN)
            while self._alarm.fileno() not in dict(poller.poll()):
                with contextlib.suppress(Exception):  # The asker sees its connection close, and raises.
                    if caller := Connection.answer(self._listener, self._endpoint.token):
                        with caller[0].socket:
                            self._reply(caller[0], *caller[1])

    def _reply(self, asker: Connection, optimizer_id: str, version: int, chunk_bytes: int, timeout_s: float) -> None:
        asker.socket.settimeout(timeout_s)
        outline = io.BytesIO()
        pickler = _TensorPickler(outline)
        try:
            if optimizer_id not in self.served:
                raise RuntimeError("it has closed this optimizer")
            state, stream = self.served[optimizer_id](version, timeout_s)
            pickler.dump(state)
        except Exception as error:  # The asker raises it; this thread must live on.
            asker.send(wire.encode({"error": str(error)}))
            return
        addresses = self._addresses if self._endpoint.group_rank == ROOT else None
        asker.send(wire.encode({"bytes": outline.tell(), "addresses": addresses}))
        asker.send(outline.getvalue())
        stream.claim_thread()
        with stream:
            for tensor in pickler.tensors:
                data = _bytes_of(tensor.detach().cpu())
                for start in range(0, len(data), chunk_bytes):
                    asker.send(data[start : start + chunk_bytes])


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
