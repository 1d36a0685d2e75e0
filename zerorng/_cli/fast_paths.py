"""`doctor`'s comparison of each fast path with the plain way. Every rank makes these calls."""

from __future__ import annotations

import hashlib
import math
import warnings
from typing import Any

import torch
from torch import nn

import zerorng
from zerorng import rng
from zerorng._ops import fast_paths
from zerorng._ops.fast_paths import DEVICE_NORM, LAUNCH_CACHE, RELAY, RUN_AHEAD, TRANSIENT

_STEPS, _SKIPPED, _STOCK_CLIPPED = 4, 1, 3


def compare(layout: zerorng.Layout, transport: str) -> dict[str, bool]:
    """For each fast path that is on and that these ranks would take, whether it gave this rank the plain way's bits."""
    is_accelerator, has_group = layout.device.type != "cpu", transport == "process_group"
    uses = {DEVICE_NORM: is_accelerator, LAUNCH_CACHE: is_accelerator or has_group}
    uses |= {
        RELAY: has_group,
        RUN_AHEAD: is_accelerator and has_group,
        TRANSIENT: is_accelerator and transport == "none",
    }
    names = [name for name in fast_paths.NAMES if uses[name] and name in fast_paths.enabled()]
    partitions = {name: "tensors" if name == RELAY else "elements" for name in names}
    plain = {each: _train(layout, has_group, each) for each in dict.fromkeys(partitions.values())}
    return {name: _train(layout, has_group, each, name) == plain[each] for name, each in partitions.items()}


def _train(layout: zerorng.Layout, has_group: bool, partition: str, *paths: str) -> tuple[str, Any]:
    """Clipped AdamW with a skip, two passes a step and a gradient of many chunks: the weights and the last norm."""
    large, chunks = (2**22, 32) if layout.device.type == "cuda" else (2**12, 5)
    forms = [(large // 7, torch.float32), (211, torch.float32), (large // 5, torch.bfloat16), (large, torch.bfloat16)]

    def values(*labels: Any) -> list[torch.Tensor]:
        draws = rng.generator("doctor", *labels)
        return [torch.randn(numel, generator=draws).to(layout.device, dtype) for numel, dtype in forms]

    params = [nn.Parameter(value) for value in values("weights")]
    inputs = [values("inputs", layout.dp_rank, turn) for turn in range(2)]  # A later copy would make the host wait.
    options: Any = {"partition": partition, "transport": "process_group" if has_group else "auto"}
    was = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)  # An optimizer built so adds in rank order.
    try:
        with fast_paths.only(*paths):
            limit = max(4 * large // chunks, 512 * layout.dp_size)
            optimizer = zerorng.optim.AdamW(params, lr=0.02, max_grad_norm=0.1, max_chunk_bytes=limit, **options)
    finally:
        torch.use_deterministic_algorithms(was[0], warn_only=was[1])

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Step \d+ has a non-finite gradient")
        for step in range(_STEPS):
            factor = math.inf if step == _SKIPPED and layout.dp_rank == 0 else 1 + step
            for each in inputs:
                terms = [(param * value).square().sum().float() for param, value in zip(params, each, strict=True)]
                (torch.stack(terms).sum() * factor).backward()
            if step == _STOCK_CLIPPED:
                nn.utils.clip_grad_norm_(params, 0.05)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.close()
    weights = b"".join(param.detach().float().cpu().numpy().tobytes() for param in params)
    return hashlib.sha256(weights).hexdigest(), optimizer.last_step and optimizer.last_step.grad_norm
