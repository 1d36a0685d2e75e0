"""Serving this rank's part of an optimizer's state to a peer that asks for it alone.

A rank can't change its state before the asker joins the next step, so a thread can read it safely. Requests
carry a stamp, the number of changes so far, and wait for a rank that is still finishing the last one.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import select
import socket
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from zerorng.comm import _wire
from zerorng.comm._bytes import as_bytes
from zerorng.comm._streams import SideStream
from zerorng.comm._wire import Connection


class Served(Protocol):
    """Something whose state peers may ask for."""

    def snapshot(self, stamp: int, timeout_s: float) -> tuple[Any, SideStream]:
        """The state at `stamp`, and the stream to read it on. Raises RuntimeError if it can't be had."""


class Responder:
    """A listener, and a thread that starts with the first thing there is to serve."""

    def __init__(self) -> None:
        self.served: dict[int, Served] = {}
        self._listener = _wire.listen(_wire.reachable_address())
        self.address = list(self._listener.getsockname()[:2])
        self._thread: threading.Thread | None = None

    def serve(self, key: int, served: Served, token: str) -> None:
        self.served[key] = served
        if self._thread is None:
            self._alarm, self._bell = map(_wire.track, socket.socketpair())
            self._thread = threading.Thread(target=self._run, args=(token,), name="zerorng-responder", daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._thread is not None:
            self._bell.close()
            self._thread.join(1.0)
            self._thread = None
        self._listener.close()
        self.served.clear()

    def _run(self, token: str) -> None:
        with self._alarm:
            poller = select.poll()
            poller.register(self._alarm, select.POLLIN)
            poller.register(self._listener, select.POLLIN)
            while self._alarm.fileno() not in dict(poller.poll()):
                with contextlib.suppress(Exception):  # The asker sees its connection close, and raises.
                    if caller := Connection.answer(self._listener, token):
                        with caller[0].socket:
                            self._reply(caller[0], *caller[1])

    def _reply(self, connection: Connection, key: int, stamp: int, chunk_bytes: int, timeout_s: float) -> None:
        connection.socket.settimeout(timeout_s)
        outline = io.BytesIO()
        pickler = _Outliner(outline)
        try:
            if key not in self.served:
                raise RuntimeError("it has closed this optimizer")
            state, stream = self.served[key].snapshot(stamp, timeout_s)
            pickler.dump(state)
        except Exception as error:  # The asker raises it; this thread must live on.
            connection.send(_wire.encode({"error": str(error)}))
            return
        connection.send(_wire.encode({"bytes": outline.tell()}))
        connection.send(outline.getvalue())
        stream.claim_thread()
        with stream:
            for tensor in pickler.tensors:
                data = _bytes_of(tensor.detach().cpu())
                for start in range(0, len(data), chunk_bytes):
                    connection.send(data[start : start + chunk_bytes])


def fetch(address: list[Any], token: str, request: list[Any], await_reply: Callable[[socket.socket], None]) -> Any:
    """Ask the responder at `address` for `[key, stamp, chunk_bytes, timeout_s]`. Tensors arrive on the CPU."""
    connection = Connection.dial(address, token, request, request[-1])
    with connection.socket:
        await_reply(connection.socket)
        header = connection.receive()
        if "error" in header:
            raise ConnectionAbortedError(header["error"])
        # A pickle, as in torch.distributed's object collectives: it comes from a rank of this job.
        return _Filler(io.BytesIO(connection.read(header["bytes"])), connection).load()


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return as_bytes(tensor).numpy().data


class _Outliner(pickle.Pickler):
    """Pickles all but the tensors' contents, which follow raw."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor):
            return None
        self.tensors.append(obj)
        return tuple(obj.shape), obj.dtype


class _Filler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, connection: Connection) -> None:
        super().__init__(file)
        self._connection = connection

    def persistent_load(self, pid: Any) -> torch.Tensor:
        tensor = torch.empty(pid[0], dtype=pid[1], device="cpu")
        self._connection.read_into(_bytes_of(tensor))
        return tensor
