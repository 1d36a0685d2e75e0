"""Choosing a transport."""

from __future__ import annotations

import torch

from zerorng.comm._channel import Channel
from zerorng.comm._process_group import ProcessGroupTransport
from zerorng.comm._shared_memory import SharedMemoryTransport
from zerorng.comm._transport import Alone, Transport

TRANSPORTS = ("auto", "shared_memory", "process_group")


def choose_transport(
    wanted: str, channel: Channel, device: torch.device, chunk_bytes: int, timeout_s: float
) -> tuple[Transport, str]:
    """The transport for these ranks, and why it is that one. Collective."""
    if channel.size == 1:
        return Alone(device), "there is one replica"
    reason = "it was asked for"
    if wanted != "process_group":
        on_cpu = device.type == "cpu"
        shared = (
            SharedMemoryTransport.connect(channel, chunk_bytes, timeout_s) if on_cpu else f"tensors are on {device}"
        )
        if not isinstance(shared, str):
            return shared, "all ranks are on one host"
        if wanted == "shared_memory":
            raise ValueError(f'transport="shared_memory" can\'t be used: {shared}. Use transport="auto".')
        reason = f"shared memory can't be used: {shared}"
    rings = device.type != "cpu"
    ordered = channel.reduce(torch.are_deterministic_algorithms_enabled(), any, "choosing a transport", timeout_s)
    transport = ProcessGroupTransport(
        channel, device, chunk_bytes, timeout_s, ring_scatter=rings and not ordered, ring_gather=rings
    )
    return transport, reason
