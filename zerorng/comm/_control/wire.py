"""Framed messages over TCP, for control traffic between the ranks of one job."""

from __future__ import annotations

import contextlib
import errno
import hmac
import json
import os
import resource
import secrets
import socket
import struct
import threading
import weakref
from typing import Any

from zerorng.comm._control.addresses import allowed_ports

_LENGTH = struct.Struct("!Q")
_GREETING_BYTES = 1024
_GREETING_S = 5.0
# Seconds of silence before a probe, and between probes, so that NAT and firewalls keep an idle connection. The count is
# the most that Linux takes, which leaves it to `timeout` to give up on a peer.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 30, "TCP_KEEPCNT": 127}

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
_watching_forks = False


def _close_in_child() -> None:
    # A DataLoader worker that kept its parent's sockets open would hide the parent's death from its peers.
    for sock in list(_sockets):
        sock.close()


def track(sock: socket.socket) -> socket.socket:
    """Keep `sock` out of forked children."""
    global _watching_forks
    if not _watching_forks:
        os.register_at_fork(after_in_child=_close_in_child)
        _watching_forks = True
    _sockets.add(sock)
    return sock


def allow_connections(count: int) -> None:
    """Raise the soft limit on open files, if that many sockets would take much of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4 > 0:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen(host: str) -> socket.socket:
    """A listening socket on a free port of `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    ports = allowed_ports()
    start = secrets.randbelow(len(ports))  # A host's ranks all look at once.
    for port in (*ports[start:], *ports[:start]):
        try:
            return track(socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not port:
                raise
    raise OSError(
        errno.EADDRINUSE,
        f"All of ZERORNG_PORTS={ports[0]}-{ports[-1]} are in use on {host}. Allow four ports for each rank of a host.",
    )


def encode(message: Any) -> bytes:
    """One frame: a length, then JSON."""
    body = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTH.pack(len(body)) + body


class Connection:
    """One TCP connection to a rank of this job. Any thread may send; one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            with contextlib.suppress(AttributeError, OSError):  # Each system has some of them.
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.socket = track(sock)
        self._unread = bytearray()
        # Reentrant, because a finalizer may send from whichever thread the garbage collector interrupts.
        self._sending = threading.RLock()

    @classmethod
    def dial(cls, address: list[Any], token: str, greeting: Any, timeout_s: float) -> Connection:
        """Connect to a rank of this job, and show the job's token."""
        connection = cls(socket.create_connection((address[0], address[1]), timeout_s))
        connection.send(encode([token, greeting]))
        return connection

    @classmethod
    def answer(cls, listener: socket.socket, token: str) -> tuple[Connection, Any] | None:
        """Accept one caller, and return it with its greeting; None if it lacks the job's token."""
        return cls.greet(listener.accept()[0], token)

    @classmethod
    def greet(cls, accepted: socket.socket, token: str) -> tuple[Connection, Any] | None:
        """The part of `answer` that waits for the caller."""
        connection = cls(accepted)
        connection.socket.settimeout(_GREETING_S)
        with contextlib.suppress(OSError, ValueError, TypeError):
            shown, greeting = connection.receive(_GREETING_BYTES)
            if hmac.compare_digest(shown, token):
                return connection, greeting
        connection.close()
        return None

    def send(self, frame: bytes | memoryview) -> None:
        with self._sending:
            self.socket.sendall(frame)

    def receive(self, limit_bytes: int = 1 << 30) -> Any:
        """Wait for one message, and read nothing past it."""
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        if length > limit_bytes:
            raise ValueError(f"A message of {length} bytes is above the limit of {limit_bytes}.")
        return json.loads(self.read(length))

    def read(self, count: int) -> bytearray:
        data = bytearray(count)
        self.read_into(memoryview(data))
        return data

    def read_into(self, view: memoryview) -> None:
        while view:
            count = self.socket.recv_into(view)
            if not count:
                raise ConnectionResetError("the connection was closed")
            view = view[count:]

    def receive_ready(self) -> list[Any]:
        """The messages that are complete after one read of a socket that is known to be readable."""
        data = os.read(self.socket.fileno(), 1 << 16)  # `recv` would poll first, since there is a timeout.
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._unread += data
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(json.loads(self._unread[_LENGTH.size : end].decode()))
            del self._unread[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
