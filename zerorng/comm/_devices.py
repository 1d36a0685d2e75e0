"""Choosing this rank's device, and what must hold of it."""

import contextlib
import os
import socket

import torch

from zerorng._messages import name_ranks, warn
from zerorng.comm._control.channel import Channel
from zerorng.comm._launch import local_rank

_CAPTURED = (
    "A backward pass or a step of a zerorng optimizer can't be captured in a CUDA graph, because a replay would skip "
    "the Python code that exchanges the gradients. Capture the model alone, with torch.cuda.make_graphed_callables() "
    'or torch.compile(mode="reduce-overhead"), and call backward() and step() outside the graph.'
)


def device_index(kind: str) -> int:
    """This rank's device among those that it sees, for a program that has named none."""
    count, current = torch.accelerator.device_count(), torch.accelerator.current_device_index()
    found = local_rank()
    if count == 1 or found is None:
        return current
    variable, index = found
    if variable != "LOCAL_RANK":  # The program may have chosen already, and Slurm may show a task only its own devices.
        return index if current == 0 and index < count else current
    if index >= count:
        raise ValueError(
            f"This rank needs {kind}:{index}, but the host has {count} such devices. "
            'Start one rank a device, or pass device="cpu".'
        )
    return index


def warn_if_shared(channel: Channel, device: torch.device | None, what: str) -> None:
    """Say so if zerorng has put several ranks on one GPU. Collective; a rank that named its own gives None."""
    own = _identity(device) if device is not None and device.type == "cuda" else None
    if sharing := channel.reduce(own, _first_shared, what):
        warn(
            f"One GPU is the device of {name_ranks([channel.ranks[peer] for peer in sharing])}, and NCCL refuses that. "
            "Start one rank a GPU, and check that CUDA_VISIBLE_DEVICES or the scheduler shows each rank either all of "
            'its host\'s GPUs or its own. To choose for yourself, pass an index, as in device="cuda:1".'
        )


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream records a graph."""
    ask = device.type != "cpu" and getattr(getattr(torch, device.type), "is_current_stream_capturing", None)
    return bool(ask and ask())


def require_no_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(_CAPTURED)


def _identity(device: torch.device) -> list[str]:
    """What is equal on two ranks only if they have the same GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "MIG" not in visible:  # The slices of one card may report the card's UUID.
        with contextlib.suppress(AssertionError, AttributeError, RuntimeError):
            return [socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)]
    return [socket.gethostname(), visible, str(device.index)]


def _first_shared(identities: list[list[str] | None]) -> list[int]:
    users: dict[str, list[int]] = {}
    for group_rank, identity in enumerate(identities):
        if identity is not None:
            users.setdefault(repr(identity), []).append(group_rank)
    return next((ranks for ranks in users.values() if len(ranks) > 1), [])
