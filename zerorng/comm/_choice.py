"""Choosing a transport."""

from __future__ import annotations

import torch

from zerorng import _ops
from zerorng.comm import _shared_memory, _sockets
from zerorng.comm._channel import Channel
from zerorng.comm._limits import default_chunk_bytes
from zerorng.comm._process_group import ProcessGroupTransport
from zerorng.comm._transport import Alone, Transport

_WHAT = "choosing a transport"
_LINKED = {_shared_memory.NAME: _shared_memory.connect, _sockets.NAME: _sockets.connect}  # The faster one is first.
TRANSPORTS = ("auto", *_LINKED, ProcessGroupTransport.name)


def choose_transport(
    wanted: str, channel: Channel, device: torch.device, chunk_bytes: int, timeout_s: float
) -> tuple[Transport, str]:
    """The transport for these ranks, and why it is that one. Collective."""
    if channel.size == 1:
        return Alone(device, default_chunk_bytes(device)), "there is one replica"
    obstacle = None if device.type == "cpu" else f"tensors are on {device.type}"
    if not channel.reduce(_ops.links_available(), all, _WHAT, timeout_s):
        obstacle = obstacle or "the native kernels are missing, or this is not Linux"
    refusals: list[str] = []
    for name, connect in _LINKED.items():
        if wanted in ("auto", name):
            found = obstacle or connect(channel, chunk_bytes, timeout_s)
            if not isinstance(found, str):
                return found, _reason(wanted, refusals)
            if wanted == name:
                raise ValueError(f'transport="{name}" can\'t be used: {found}. Use transport="auto".')
            refusals.append(found)
    rings = device.type != "cpu"
    ordered = channel.reduce(torch.are_deterministic_algorithms_enabled(), any, _WHAT, timeout_s)
    transport = ProcessGroupTransport(
        channel, device, chunk_bytes, timeout_s, ring_scatter=rings and not ordered, ring_gather=rings
    )
    return transport, _reason(wanted, refusals)


def _reason(wanted: str, refusals: list[str]) -> str:
    if wanted != "auto":
        return "it was asked for"
    return ", and ".join(dict.fromkeys(refusals)) or "all ranks are on one host"
