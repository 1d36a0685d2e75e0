"""What the checks share: starting a rank, a small model, and comparing it with its plain copy."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zerorng
from gpu.rank import Job

TOLERANCE = 1e-4  # of the weights' change; FP32 rounding stays far below it, and any lost gradient far above
INPUTS, OUTPUTS = 67, 131
# Chunks are small, so that many are in flight. CPU ranks take the transport that GPUs do.
OPTIONS: dict[str, Any] = {"max_chunk_bytes": "32KiB", "transport": "process_group"}
_TIMEOUT_S = 90  # Triton compiles inside the first steps.


class CheckFailed(Exception):
    """A result that is wrong."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


def start(job: Job, **options: Any) -> zerorng.Layout:
    """`init` as a user calls it. On a GPU it chooses the device by itself."""
    return zerorng.init(0, device=None if job.has_gpu else "cpu", timeout=_TIMEOUT_S, draws="same", **options)


def mlp(device: torch.device | str, hidden: int = 509, dropout: bool = False) -> nn.Sequential:
    """The same weights at every call. No size is a multiple of a block."""
    model = nn.Sequential(nn.Linear(INPUTS, hidden), nn.Tanh(), nn.Linear(hidden, OUTPUTS))
    with torch.no_grad():
        for number, param in enumerate(model.parameters()):
            param.copy_(numbers("weights", number, shape=param.shape) * 0.1)
    return model.extend([nn.Dropout(0.2), zerorng.nn.Dropout(0.1)] * dropout).to(device)


def numbers(*labels: object, shape: Iterable[int] = (8, INPUTS)) -> Tensor:
    """Normal numbers on the CPU that depend on the labels alone, and not on zerorng."""
    seed = int.from_bytes(hashlib.sha256(repr(labels).encode()).digest()[:4], "little")
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed))


def loss_of(model: nn.Module, *labels: object) -> Tensor:
    first = next(model.parameters())
    inputs = numbers(*labels).to(first.dtype)
    # A copy from pinned memory lets the host run ahead of the GPU, as it does in real training.
    inputs = inputs.pin_memory().to(first.device, non_blocking=True) if first.is_cuda else inputs
    return (model(inputs).float() - 1).square().mean()


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float().cpu() for tensor in tensors])


def digest(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(flat(tensors).numpy().tobytes()).hexdigest()[:16]


def gathered(value: Any) -> list[Any]:
    """Every rank's value, by torch's own collective."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def require_match(ours: Iterable[Tensor], plain: Iterable[Tensor], hidden: int = 509) -> str:
    """Check two trained copies of `mlp` against each other, and that all ranks have the same bits."""
    got, expected = flat(ours), flat(plain)
    error = ((got - expected).norm() / (expected - flat(mlp("cpu", hidden).parameters())).norm()).item()
    require(error <= TOLERANCE, f"The weights' change is off by {error:.1e} of plain torch's.")
    require(len(set(digests := gathered(digest([got])))) == 1, f"The ranks' weights differ: {digests}.")
    return f"off by {error:.0e}"
