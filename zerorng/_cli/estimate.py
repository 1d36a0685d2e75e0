"""What each rank will hold and send, from the plan that an optimizer would make for the same shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from zerorng._ops import IN_FLIGHT
from zerorng._sharding.members import real_numel
from zerorng._sharding.plan import Dealer, plan_chunks, sum_dtype
from zerorng.comm._limits import lane_numel
from zerorng.comm._shared_memory import segment_bytes
from zerorng.comm._transport import Indices

_MOST_CHUNKS, _MOST_LANES = 10**6, 2 * 10**8  # Beyond these the plan itself takes minutes or gigabytes.


@dataclass(frozen=True)
class Rule:
    """An optimizer's state: so many values an element, or else `of_whole` values for a tensor that has one owner."""

    per_element: int = 0
    of_whole: Callable[[torch.Size], int] | None = None


def _factored(shape: torch.Size) -> int:
    return math.prod(shape[:-2]) * (shape[-2] + shape[-1]) if len(shape) > 1 else shape.numel()


OPTIMIZERS = {
    "adamw": Rule(2),
    "adam": Rule(2),
    "sgd": Rule(0),
    "sgd-momentum": Rule(1),
    "adagrad": Rule(1),
    "rmsprop": Rule(1),
    "adafactor": Rule(of_whole=_factored),
}


@dataclass
class Footprint:
    """Bytes by rank. What is sent is for one backward pass and one step."""

    parameters: Indices
    gradients: Indices
    masters: Indices
    state: Indices
    gradients_sent: Indices
    parameters_sent: Indices

    @classmethod
    def zeros(cls, ranks: int) -> Footprint:
        return cls(*np.zeros((6, ranks), dtype=np.int64))


def sharded(params: list[torch.Tensor], ranks: int, rule: Rule, chunk_bytes: int) -> tuple[Footprint, int]:
    """zerorng's footprint, and the chunks of one pass over the trainable parameters."""
    _require_plannable(params, ranks, chunk_bytes)
    dealer, total = Dealer(ranks, whole_tensors=rule.of_whole is not None), Footprint.zeros(ranks)
    splits = dealer.deal([real_numel(param) for param in params], [param.requires_grad for param in params])
    trainable = []
    for index, (param, split) in enumerate(zip(params, splits, strict=True)):
        total.parameters += param.nbytes
        if param.requires_grad:
            dtype, owned = param.dtype.to_real(), split.lengths()
            trainable.append((index, split, dtype))
            itemsize = sum_dtype(dtype).itemsize
            total.gradients += owned * itemsize
            total.masters += owned * itemsize * (dtype != sum_dtype(dtype))
            total.state += (
                owned.clip(max=1) * rule.of_whole(param.shape) if rule.of_whole else owned * rule.per_element
            ) * itemsize
    chunks = [chunk for chunk in plan_chunks(reversed(trainable), chunk_bytes) if ranks > 1 and chunk.widths.any()]
    for chunk in chunks:
        total.gradients_sent += (chunk.widths.sum() - chunk.widths) * sum_dtype(chunk.dtype).itemsize
        total.parameters_sent += chunk.widths * (ranks - 1) * chunk.dtype.itemsize
    return total, len(chunks)


def replicated(params: list[torch.Tensor], ranks: int, rule: Rule, *, masters: bool) -> Footprint:
    """DDP's, with `gradient_as_bucket_view` and a ring all-reduce. Without `masters`, state has the weights' dtype."""
    total = Footprint.zeros(1)
    for param in params:
        total.parameters += param.nbytes
        if param.requires_grad:
            dtype, numel = param.dtype.to_real(), real_numel(param)
            updated = sum_dtype(dtype) if masters else dtype
            total.gradients += param.nbytes
            total.masters += numel * updated.itemsize * (updated != dtype)
            total.state += (
                rule.of_whole(param.shape) if rule.of_whole else numel * rule.per_element
            ) * updated.itemsize
    total.gradients_sent += 2 * (ranks - 1) * int(total.gradients[0]) // ranks
    return total


def buffer_bytes(ranks: int, chunk_bytes: int, *, shared_memory: bool) -> int:
    """The most that a rank maps for chunks in flight. Between hosts, each needs an outbox and an inbox."""
    if ranks == 1:
        return 0
    return segment_bytes(ranks, chunk_bytes) if shared_memory else IN_FLIGHT * 2 * chunk_bytes


def _require_plannable(params: list[torch.Tensor], ranks: int, chunk_bytes: int) -> None:
    trainable = [(real_numel(param), sum_dtype(param.dtype.to_real())) for param in params if param.requires_grad]
    chunks = sum(numel / ranks / lane_numel(chunk_bytes, ranks, dtype) for numel, dtype in trainable)
    if chunks > _MOST_CHUNKS or (chunks + len(params)) * ranks > _MOST_LANES:
        raise ValueError(
            f"About {chunks:,.0f} chunks of {ranks:,} lanes are too many to plan. "
            "Raise --max-chunk-bytes, or give only the ranks and parameters of one data-parallel group."
        )
