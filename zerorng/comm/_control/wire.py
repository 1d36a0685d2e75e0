"""Framed messages over TCP, for control traffic between the ranks of one job."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import json
import os
import resource
import socket
import struct
import threading
import weakref
from typing import Any

import psutil

_LENGTH = struct.Struct("!Q")
_GREETING_BYTES = 1024
_GREETING_S = 5.0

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


def reachable_address() -> str:
    """An address of this host that the job's other ranks can reach: loopback if there is no other host."""
    for variable in ("ZERORNG_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        if name := os.environ.get(variable, "").split(",")[0]:
            found = psutil.net_if_addrs().get(name, [])
            for family in (socket.AF_INET, socket.AF_INET6):
                for entry in found:
                    if entry.family == family:
                        return str(entry.address)
            raise ValueError(f"{variable}={name!r} names no interface with an address. Use one that `ip addr` lists.")
    if os.environ.get("LOCAL_WORLD_SIZE", "") == os.environ.get("WORLD_SIZE"):
        return "127.0.0.1"
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # Sends nothing: it only asks the kernel which interface leads there.
            address = str(probe.getsockname()[0])
    except OSError:
        address = "127.0.0.1"
    # Debian resolves a host's own name to loopback, which other hosts can't reach.
    has_other_hosts = "LOCAL_WORLD_SIZE" in os.environ
    return (has_other_hosts and ipaddress.ip_address(address).is_loopback and _outward_address()) or address


def _outward_address() -> str | None:
    """The first interface that is up and is not loopback; one that NCCL has been told to use comes first."""
    preferred = tuple(os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("=").split(","))
    states = psutil.net_if_stats()
    found = [
        (not name.startswith(preferred), entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup
        if not ipaddress.ip_address(entry.address).is_loopback
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else None


def allow_connections(count: int) -> None:
    """Raise the soft limit on open files, if that many sockets would take much of it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count > soft // 4 > 0:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen(host: str) -> socket.socket:
    """A listening socket on a free port of `host`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return track(socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN))


def encode(message: Any) -> bytes:
    """One frame: a length, then JSON."""
    body = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTH.pack(len(body)) + body


class Connection:
    """One TCP connection to a rank of this job. Any thread may send; one thread receives."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
        connection = cls(listener.accept()[0])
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
        data = self.socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the connection was closed")
        self._unread += data
        messages = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            messages.append(json.loads(self._unread[_LENGTH.size : end]))
            del self._unread[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
