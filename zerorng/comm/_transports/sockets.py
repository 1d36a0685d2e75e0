"""Chunks over TCP, between CPU ranks on any hosts. kernels/socket_link.cpp moves the bytes.

A process group takes whole tensors, so every chunk would be copied on its way in and again on its way out. A socket
takes a list of pieces where they lie. All optimizers of a channel share one connection to each peer.
"""

import contextlib
import os
import socket
import threading

from zerorng import _ops
from zerorng.comm._control import wire
from zerorng.comm._control.addresses import reachable_address
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.endpoint import CLOSE, Endpoint
from zerorng.comm._control.wire import Connection
from zerorng.comm._transports.base import TransportUnavailable
from zerorng.comm._transports.native import NativeTransport

NAME = "sockets"
_WHAT = "connecting the ranks' sockets"
_DIAL_S = 10.0
_links: dict[Endpoint, _ops.Link] = {}


def connect(channel: Channel, chunk_bytes: int) -> NativeTransport:
    """Collective."""
    endpoint = channel.endpoint
    # Whoever has chosen gloo's transport, for TLS or InfiniBand, has chosen it for these bytes too.
    chosen = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")
    if problem := channel.first(None if chosen == "TCP" else f"GLOO_DEVICE_TRANSPORT is {chosen}", _WHAT):
        raise TransportUnavailable(problem)
    if endpoint not in _links:
        with contextlib.ExitStack() as stack:
            sockets = _meet(channel, stack)
            descriptors = [sockets[peer].fileno() if peer in sockets else -1 for peer in range(channel.size)]
            link = _links[endpoint] = _ops.Link.sockets(channel.group_rank, descriptors)
            thread = threading.Thread(target=link.serve, name="zerorng-sockets", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(link.close)
            stack.callback(_links.pop, endpoint)
            endpoint.subscribe(CLOSE, stack.pop_all().close)
    return NativeTransport(NAME, _links[endpoint], channel, chunk_bytes)


def _meet(channel: Channel, stack: contextlib.ExitStack) -> dict[int, socket.socket]:
    """A socket for each other group rank. Every rank calls those before it, and then answers those after it."""
    sockets, problem, token = {}, None, channel.endpoint.token
    with channel.abort_on_error(_WHAT):
        wire.allow_connections(channel.size)
        listener = wire.listen(reachable_address())
    with listener:
        addresses = channel.reduce(listener.getsockname()[:2], list, _WHAT)
        for peer, address in enumerate(addresses[: channel.group_rank]):
            try:
                called = Connection.dial(address, token, channel.group_rank, min(channel.timeout_s / 2, _DIAL_S))
            except OSError as error:
                caller = channel.ranks[channel.group_rank]
                problem = f"rank {caller} can't reach rank {channel.ranks[peer]} at {address[0]} ({error})"
                break
            sockets[peer] = stack.enter_context(called.socket)
        if problem := channel.first(problem, _WHAT):
            raise TransportUnavailable(problem)
        listener.settimeout(channel.timeout_s)
        with channel.abort_on_error(_WHAT):
            while len(sockets) < channel.size - 1:
                if (answered := Connection.answer(listener, token)) is not None:
                    sockets[answered[1]] = stack.enter_context(answered[0].socket)
    return sockets
