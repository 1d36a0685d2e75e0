"""What each rank will hold and send, from the plan that an optimizer would make for the same shapes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from zerorng._grads.params import compact_bits, real_numel
from zerorng._ops import BLOCK_NUMEL, IN_FLIGHT, Int64s
from zerorng._ops.compact import CODED_BLOCK_BYTES
from zerorng._plan.chunks import plan_chunks, segment_numel, sum_dtype
from zerorng._plan.partition import assign
from zerorng.comm._transports.shared_memory import mapped_bytes
from zerorng.optim._options import ELEMENTS, NONE, TENSORS

_MOST_CHUNKS, _MOST_SEGMENTS = 10**6, 2 * 10**8  # Beyond these the plan itself takes minutes or gigabytes.


@dataclass(frozen=True)
class StateSize:
    """The size of an optimizer's state: so many values an element, or `of_whole` for a tensor with one owner."""

    per_element: int = 0
    of_whole: Callable[[torch.Size], int] | None = None
    is_fused: bool = False  # Only then may it be compact, or offloaded.


def _factored(shape: torch.Size) -> int:
    return math.prod(shape[:-2]) * (shape[-2] + shape[-1]) if len(shape) > 1 else shape.numel()


OPTIMIZERS = {
    "adamw": StateSize(2, is_fused=True),
    "adam": StateSize(2, is_fused=True),
    "sgd": StateSize(0, is_fused=True),
    "sgd-momentum": StateSize(1, is_fused=True),
    "adagrad": StateSize(1),
    "rmsprop": StateSize(1),
    "adafactor": StateSize(of_whole=_factored),
}


@dataclass
class Footprint:
    """The bytes that each rank holds and sends. What is sent is for one backward pass and one step."""

    parameters: Int64s
    gradients: Int64s
    masters: Int64s
    state: Int64s
    gradients_sent: Int64s
    parameters_sent: Int64s
    gradients_relayed: Int64s  # Sent once a step, however many passes it has.

    @classmethod
    def zeros(cls, ranks: int) -> Footprint:
        return cls(*np.zeros((7, ranks), dtype=np.int64))


def sharded(
    params: list[torch.Tensor],
    ranks: int,
    state: StateSize,
    chunk_bytes: int,
    *,
    relays: bool = False,
    partition: str | None = None,
    state_bits: int = 32,
    sends_sums: bool = False,
) -> tuple[Footprint, int]:
    """zerorng's footprint, and the chunks of one pass over the trainable parameters.

    A process group `relays`. A rank that `sends_sums` of several passes sends them in FP32 or wider.
    """
    _require_plannable(params, ranks, chunk_bytes)
    sizes, total = [(real_numel(param), param.requires_grad) for param in params], Footprint.zeros(ranks)
    if partition == ELEMENTS and state.of_whole is not None:
        raise ValueError("This optimizer needs whole tensors, so --partition elements would be wrong. Leave it out.")
    is_whole, everywhere = state.of_whole is not None or partition in (TENSORS, NONE), partition == NONE
    partitions = assign(sizes, ranks, whole_tensors=is_whole, everywhere=everywhere)
    slices, trainable = assign(sizes, ranks, whole_tensors=False) if relays or everywhere else partitions, []
    for index, (param, cut, sliced) in enumerate(zip(params, partitions, slices, strict=True)):
        total.parameters += param.nbytes
        if param.requires_grad:
            dtype, owned, summed = param.dtype.to_real(), cut.lengths(), sliced.lengths()
            trainable.append((index, sliced, dtype))
            itemsize = sum_dtype(dtype).itemsize
            total.gradients += summed * itemsize
            if everywhere:
                total.gradients_relayed += summed * (ranks - 1) * itemsize
            else:
                total.gradients_relayed += (summed - owned).clip(0) * itemsize
                total.parameters_sent += (owned - summed).clip(0) * dtype.itemsize
            bits = compact_bits(param.shape, param.dtype, state_bits)
            stored = itemsize if bits == 32 else bits // 8
            moment = -(-owned // BLOCK_NUMEL) * CODED_BLOCK_BYTES if bits == 8 else owned * stored
            total.masters += owned * stored * (dtype != sum_dtype(dtype))
            total.state += (
                owned.clip(max=1) * state.of_whole(param.shape) * itemsize
                if state.of_whole
                else moment * state.per_element
            )
    chunks = [chunk for chunk in plan_chunks(reversed(trainable), chunk_bytes) if ranks > 1]
    for chunk in chunks:
        total.gradients_sent += (chunk.widths.sum() - chunk.widths) * chunk.gradient_dtype(not sends_sums).itemsize
        total.parameters_sent += chunk.widths * (ranks - 1) * chunk.dtype.itemsize
    return total, len(chunks)


def replicated(params: list[torch.Tensor], ranks: int, state: StateSize, *, masters: bool) -> Footprint:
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
                state.of_whole(param.shape) if state.of_whole else numel * state.per_element
            ) * updated.itemsize
    total.gradients_sent += 2 * (ranks - 1) * int(total.gradients[0]) // ranks
    return total


def buffer_bytes(ranks: int, chunk_bytes: int, *, shared_memory: bool) -> int:
    """The most that a rank maps for chunks in flight. Between hosts, each needs an outbox and an inbox."""
    if ranks == 1:
        return 0
    return mapped_bytes(ranks, chunk_bytes) if shared_memory else IN_FLIGHT * 2 * chunk_bytes


def _require_plannable(params: list[torch.Tensor], ranks: int, chunk_bytes: int) -> None:
    trainable = [(real_numel(param), sum_dtype(param.dtype.to_real())) for param in params if param.requires_grad]
    chunks = sum(numel / ranks / segment_numel(chunk_bytes, ranks, dtype) for numel, dtype in trainable)
    if chunks > _MOST_CHUNKS or (chunks + len(params)) * ranks > _MOST_SEGMENTS:
        raise ValueError(
            f"About {chunks:,.0f} chunks of {ranks:,} lanes are too many to plan. "
            "Raise --max-chunk-bytes, or give only the ranks and parameters of one data-parallel group."
        )
