"""Timing one contender on one rank: AdamW with clipping, on a transformer with FP32 weights."""

from __future__ import annotations

import atexit
import gc
import statistics
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import zerorng
from benchmarks.contenders import CONTENDERS
from gpu.rank import Job
from gpu.support import gathered, start


class _Size(NamedTuple):
    """The workload, and how long it is timed. Steps within a round don't wait for the device."""

    layers: int
    width: int
    vocabulary: int
    tokens: int
    rounds: int
    steps: int


_LARGE, _SMALL, _TOY = _Size(24, 1024, 32768, 2048, 5, 5), _Size(8, 512, 8192, 1024, 3, 3), _Size(2, 64, 64, 8, 2, 1)
_LARGE_NEEDS_BYTES = 20 * 2**30
_WARM_UP_STEPS = 3


class _Transformer(nn.Module):
    """An encoder, with its layers in `blocks` for FSDP2 to wrap."""

    def __init__(self, size: _Size) -> None:
        super().__init__()
        layer = {"dim_feedforward": 4 * size.width, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(size.width, size.width // 64, **layer) for _ in range(size.layers))
        )
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self.blocks(self.tokens(tokens[None]))[0]), tokens)


def measure(job: Job, name: str, chunk_bytes: str | None = None) -> dict[str, Any]:
    """The slowest rank's median time, and the fullest rank's peak. NCCL's own buffers are not counted."""
    device = start(job).device
    if not dist.is_initialized():  # One rank needs no group, but the contenders ask it for their rank.
        dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
        atexit.register(dist.destroy_process_group)
    size = _size(job, device)
    torch.backends.cuda.matmul.allow_tf32 = True
    gc.collect()
    if job.has_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    left_over = torch.cuda.memory_allocated() if job.has_gpu else 0
    with device:
        model = _Transformer(size)
    numel = sum(param.numel() for param in model.parameters())
    tokens = torch.randint(size.vocabulary, (size.tokens,), generator=torch.Generator().manual_seed(job.rank)).to(
        device
    )
    options = {} if chunk_bytes is None else {"max_chunk_bytes": chunk_bytes}
    contender = CONTENDERS[name](model, 1, **options)

    def run(steps: int) -> tuple[float, float]:
        gathered(None)
        started = time.perf_counter()
        for _ in range(steps):
            loss = contender.step(lambda trained, _: trained(tokens))
        if job.has_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps * 1000, loss.item()

    _, loss = run(_WARM_UP_STEPS)
    times = [max(each) for each in zip(*gathered([run(size.steps)[0] for _ in range(size.rounds)]), strict=True)]
    peak = max(gathered(torch.cuda.max_memory_allocated() - left_over)) if job.has_gpu else None
    if isinstance(contender.optimizer, zerorng.ShardedOptimizer):
        contender.optimizer.close()
    return {
        "label": contender.label.replace("`", "") + (f", chunks of {chunk_bytes}" if chunk_bytes else ""),
        "ms": statistics.median(times),
        "spread": (max(times) - min(times)) / statistics.median(times),
        "peak_bytes": peak,
        "loss": loss,
        "workload": f"{numel / 1e6:.1f}M parameters on {size.tokens:,} tokens a rank, with TF32 products on a GPU",
    }


def _size(job: Job, device: torch.device) -> _Size:
    if not job.has_gpu:
        return _TOY
    fits = min(gathered(torch.cuda.get_device_properties(device).total_memory)) >= _LARGE_NEEDS_BYTES
    return _LARGE if fits and not job.is_sharing else _SMALL
