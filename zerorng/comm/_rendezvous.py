"""Connecting a set of ranks in a star: every rank to the first, which is the hub."""

from __future__ import annotations

import contextlib
import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from zerorng._errors import PeerTimeoutError
from zerorng._messages import name_ranks
from zerorng.comm import _wire
from zerorng.comm._wire import Connection

_ADVICE = (
    "Every rank must make this call. If all do, check that the hosts can reach each other over TCP, "
    "and name their interface in GLOO_SOCKET_IFNAME."
)


@dataclass
class Star:
    """This rank's connections, by the position of the rank at the other end."""

    token: str = ""
    connections: dict[int, Connection] = field(default_factory=dict)
    addresses: dict[int, Any] = field(default_factory=dict)  # of the ranks' responders; at the hub only


def connect(store: dist.Store, key: str, ranks: tuple[int, ...], position: int, address: Any, timeout_s: float) -> Star:
    """Meet the other `ranks` through `key` in the store, and leave this rank's responder `address` with the hub."""
    if position == 0:
        return _host(store, key, ranks, address, timeout_s)
    deadline = time.monotonic() + timeout_s
    pause_s = 0.002
    while time.monotonic() < deadline:
        # A restarted job may find the key of the attempt before it, until the new hub overwrites it.
        if store.check([key]):
            hub, token = json.loads(store.get(key))
            with contextlib.suppress(OSError, ValueError):
                connection = Connection.dial(hub, token, [position, address], min(timeout_s, 10.0))
                if connection.receive() == "welcome":
                    return Star(token, {0: connection})
        time.sleep(pause_s := min(2 * pause_s, 0.1))
    raise PeerTimeoutError(f"zerorng waited {timeout_s:g} s for rank {ranks[0]} to connect. {_ADVICE}")


def _host(store: dist.Store, key: str, ranks: tuple[int, ...], address: Any, timeout_s: float) -> Star:
    _wire.allow_connections(len(ranks))
    star = Star(secrets.token_hex(16), addresses={0: address})
    deadline = time.monotonic() + timeout_s
    with _wire.listen(address[0]) as listener:
        store.set(key, json.dumps([listener.getsockname()[:2], star.token]))
        while len(star.addresses) < len(ranks):
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                caller = Connection.answer(listener, star.token)
            except TimeoutError:
                late = name_ranks([rank for position, rank in enumerate(ranks) if position not in star.addresses])
                message = f"zerorng waited {timeout_s:g} s for {late} to connect. {_ADVICE}"
                for connection in star.connections.values():
                    with contextlib.suppress(OSError):
                        connection.send(_wire.encode(["failed", message, True]))
                raise PeerTimeoutError(message) from None
            if caller is not None:
                connection, (position, star.addresses[position]) = caller
                star.connections[position] = connection
                connection.send(_wire.encode("welcome"))
    store.delete_key(key)
    return star


def unused_part(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of `store` that no earlier attempt at this job has written to.

    After a restart, torchrun's store still holds the addresses of the ranks that died, and its hosts need not agree on
    how many restarts there were. So rank 0 draws a prefix, and gives it to each rank under a name that the rank drew.
    """
    drawn = secrets.token_hex(16)
    if rank != 0:
        store.set(f"zerorng/hello/{rank}", drawn)
        fresh = dist.PrefixStore(store.get(f"zerorng/welcome/{drawn}").decode(), store)
        fresh.set(f"here/{rank}", "")
        return fresh
    fresh, missing = dist.PrefixStore(drawn, store), list(range(1, size))
    timeout = dist.constants.default_pg_timeout
    deadline = time.monotonic() + timeout.total_seconds()
    while missing := [other for other in missing if not fresh.check([f"here/{other}"])]:
        if time.monotonic() > deadline:
            raise PeerTimeoutError(f"zerorng.init() waited {timeout} for {name_ranks(missing)}. {_ADVICE}")
        for other in missing:
            if store.check([f"zerorng/hello/{other}"]):
                store.set(f"zerorng/welcome/{store.get(f'zerorng/hello/{other}').decode()}", drawn)
        time.sleep(0.01)
    return fresh
