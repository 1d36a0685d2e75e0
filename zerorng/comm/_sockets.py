"""Chunks over TCP, between CPU ranks on any hosts. kernels/socket_link.cpp moves the bytes.

A process group takes whole tensors, so every chunk would be copied on its way in and again on its way out. A socket
takes a list of pieces where they lie. All optimizers of a channel share one connection to each peer.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from zerorng import _ops
from zerorng.comm import _wire
from zerorng.comm._channel import Channel
from zerorng.comm._linked import LinkedTransport
from zerorng.comm._wire import Connection

NAME = "sockets"
_WHAT = "connecting the ranks' sockets"
_DIAL_S = 10.0
_links: dict[Channel, _ops.Link] = {}


def connect(channel: Channel, chunk_bytes: int, timeout_s: float) -> LinkedTransport | str:
    """The transport on every rank, or on every rank the reason why not."""
    # Whoever has chosen gloo's transport, for TLS or InfiniBand, has chosen it for these bytes too.
    chosen = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")
    if problem := channel.first(None if chosen == "TCP" else f"GLOO_DEVICE_TRANSPORT is {chosen}", _WHAT, timeout_s):
        return problem
    if channel not in _links:
        with contextlib.ExitStack() as stack:
            sockets = _meet(channel, stack, timeout_s)
            if isinstance(sockets, str):
                return sockets
            descriptors = [sockets[peer].fileno() if peer in sockets else -1 for peer in range(channel.size)]
            link = _links[channel] = _ops.Link.sockets(channel.position, descriptors)
            thread = threading.Thread(target=link.serve, name="zerorng-sockets", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(link.close)
            stack.callback(_links.pop, channel)
            channel.on_close.append(stack.pop_all().close)
    return LinkedTransport(NAME, _links[channel], channel, chunk_bytes, timeout_s)


def _meet(channel: Channel, stack: contextlib.ExitStack, timeout_s: float) -> dict[int, socket.socket] | str:
    """A socket for each other position. Every rank calls those before it, and then answers those after it."""
    sockets, problem = {}, None
    with channel.all_or_fail(_WHAT):
        _wire.allow_connections(channel.size)
        listener = _wire.listen(_wire.reachable_address())
    with listener:
        addresses = channel.reduce(listener.getsockname()[:2], list, _WHAT, timeout_s)
        for peer, address in enumerate(addresses[: channel.position]):
            try:
                called = Connection.dial(address, channel.token, channel.position, min(timeout_s / 2, _DIAL_S))
            except OSError as error:
                caller = channel.ranks[channel.position]
                problem = f"rank {caller} can't reach rank {channel.ranks[peer]} at {address[0]} ({error})"
                break
            sockets[peer] = stack.enter_context(called.socket)
        if problem := channel.first(problem, _WHAT, timeout_s):
            return problem
        listener.settimeout(timeout_s)
        with channel.all_or_fail(_WHAT):
            while len(sockets) < channel.size - 1:
                if (answered := Connection.answer(listener, channel.token)) is not None:
                    sockets[answered[1]] = stack.enter_context(answered[0].socket)
    return sockets
