"""What `doctor` tries out. Every rank makes these calls, and each returns its own findings."""

from __future__ import annotations

import copy
import hashlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import zerorng
from zerorng import rng
from zerorng.optim import _access

TOLERANCE = 1e-4  # of the weights' change; FP32 rounding stays far below it, and any lost gradient far above
_PROBE_NUMEL = 2**23
_CLIP = 0.1  # below the norm of the gradient


def probe_transport(device: torch.device, transport: Any) -> dict[str, Any]:
    """The transport that an optimizer gets, and the bytes a second of a plain copy, a backward pass and a step."""
    param = nn.Parameter(torch.zeros(_PROBE_NUMEL, device=device))
    optimizer = zerorng.optim.SGD([param], lr=0.1, transport=transport)
    ones, spare = torch.ones_like(param), torch.empty_like(param)
    calls = {"copy": lambda: spare.copy_(ones), "backward": lambda: param.backward(ones), "step": optimizer.step}
    rounds = []
    for _ in range(4):
        rounds.append({name: _seconds(call, device) for name, call in calls.items()})
        optimizer.zero_grad()
    rates = {name: param.nbytes / statistics.median(seconds[name] for seconds in rounds[1:]) for name in calls}
    report = optimizer.last_step
    sent = report.gradient_bytes_sent + report.parameter_bytes_sent if report else 0
    found: dict[str, Any] = {
        "transport": optimizer.transport,
        "reason": _access.config(optimizer).transport_reason,
        "rates": rates,
    }
    found |= {"probe_bytes": param.nbytes, "sent_bytes": sent, "chunk_bytes": optimizer.max_chunk_bytes}
    optimizer.close()
    return found


def train_beside_torch(name: str, layout: zerorng.Layout, transport: Any, clip: float | None) -> dict[str, Any]:
    """Train with zerorng, and with plain torch on all ranks' batches. Sizes are prime, and chunks are small."""
    with rng.fork("init", "doctor"):
        ours = nn.Sequential(nn.Linear(37, 211), nn.Tanh(), nn.Linear(211, 13)).to(layout.device)
    plain, start = copy.deepcopy(ours), _flat(ours)
    chunk_bytes, count = max(2**14, 4 * layout.dp_size), layout.dp_size + 1
    sharded = getattr(zerorng.optim, name)(
        ours.parameters(), lr=0.02, max_grad_norm=clip, max_chunk_bytes=chunk_bytes, transport=transport
    )
    reference = getattr(torch.optim, name)(plain.parameters(), lr=0.02)

    def loss(model: nn.Module, step: int, index: int) -> Any:
        batch = torch.randn(16, 50, generator=rng.generator("doctor", step, index)).to(layout.device)
        return (model(batch[:, :37]) - batch[:, 37:]).square().mean()

    for step in range(3):
        for index in zerorng.microbatches(count):
            loss(ours, step, index).backward()
        for index in range(count):
            (loss(plain, step, index) / count).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(plain.parameters(), clip)
        for optimizer in (sharded, reference):
            optimizer.step()
            optimizer.zero_grad()
    sharded.close()
    error = (_flat(ours) - _flat(plain)).norm() / (_flat(plain) - start).norm()
    return {"error": error.item(), "weights": hashlib.sha256(_flat(ours).numpy().tobytes()).hexdigest()}


def self_test(layout: zerorng.Layout, transport: Any) -> dict[str, dict[str, Any]]:
    """Unclipped SGD shows a gradient of the wrong scale, which Adam and clipping would hide."""
    return {
        "SGD": train_beside_torch("SGD", layout, transport, None),
        "AdamW with clipping": train_beside_torch("AdamW", layout, transport, _CLIP),
    }


def draws(device: torch.device) -> dict[str, list[int]]:
    """Numbers drawn from each stream, so that sharing is observed and not inferred."""
    drawn = {}
    for name in rng.streams():
        with rng.fork(name):
            drawn[name] = torch.randint(2**31, (4,), device=device).tolist()
    return drawn


def _flat(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start
