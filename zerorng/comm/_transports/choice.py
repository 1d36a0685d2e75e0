"""Choosing a transport."""

import socket
from collections import Counter

import torch

from zerorng import _ops
from zerorng.comm._control.channel import Channel
from zerorng.comm._limits import default_chunk_bytes
from zerorng.comm._transports import shared_memory, sockets
from zerorng.comm._transports.base import Alone, Transport, TransportUnavailable
from zerorng.comm._transports.messages import ring_is_lighter
from zerorng.comm._transports.process_group import ProcessGroupTransport

_WHAT = "choosing a transport"
_NATIVE = {shared_memory.NAME: shared_memory.connect, sockets.NAME: sockets.connect}  # The faster one is first.
TRANSPORTS = ("auto", *_NATIVE, ProcessGroupTransport.name)


def choose_transport(
    wanted: str, channel: Channel, device: torch.device, chunk_bytes: int, *, stages_chunks: bool = False
) -> tuple[Transport, str]:
    """The transport for these ranks, and why it is that one. Collective.

    One replica has no buffer for the limit to bound, unless it `stages_chunks` on their way to the host.
    """
    if channel.size == 1:
        return Alone(device, chunk_bytes if stages_chunks else default_chunk_bytes(device)), "there is one replica"
    is_accelerator, has_links = device.type != "cpu", channel.reduce(_ops.links_available(), all, _WHAT)
    refusals: list[str] = []
    for name in _NATIVE if wanted == "auto" else _NATIVE.keys() & {wanted}:
        try:
            if is_accelerator:
                raise TransportUnavailable(f"tensors are on {device.type}")
            if not has_links:
                raise TransportUnavailable("the native kernels are missing, or this is not Linux")
            return _NATIVE[name](channel, chunk_bytes), _reason(wanted, refusals)
        except TransportUnavailable as refusal:
            if wanted == name:
                raise ValueError(f'transport="{name}" can\'t be used: {refusal}. Use transport="auto".') from None
            refusals.append(str(refusal))
    ordered = channel.reduce(torch.are_deterministic_algorithms_enabled(), any, _WHAT)
    has_ring = is_accelerator and not ordered
    is_lighter = has_ring and channel.reduce(
        socket.gethostname(), lambda hosts: ring_is_lighter(Counter(hosts).values()), _WHAT
    )
    transport = ProcessGroupTransport(
        channel,
        device,
        chunk_bytes,
        backend_scatter=has_ring,
        backend_gather=is_accelerator,
        ring_is_lighter=is_lighter,
    )
    return transport, _reason(wanted, refusals)


def _reason(wanted: str, refusals: list[str]) -> str:
    if wanted != "auto":
        return "it was asked for"
    return ", and ".join(dict.fromkeys(refusals)) or "all ranks are on one host"
