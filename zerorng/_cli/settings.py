"""The options that trade speed or precision for memory: what each needs, and the cheapest that fit."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from zerorng._cli import estimate
from zerorng._cli.estimate import Footprint, StateSize
from zerorng._grads.params import FUSED_DTYPES, real_numel
from zerorng._plan.chunks import sum_dtype
from zerorng.optim._options import NONE, STATE_BITS, TENSORS


@dataclass(frozen=True)
class Settings:
    """A choice of those options."""

    state_bits: int = 32
    offload: bool = False
    per_exchange: int = 1

    def describe(self) -> str:
        chosen = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Settings, name)]
        return ", ".join(chosen) or "the defaults"


@dataclass(frozen=True)
class Job:
    """All of a plan but its `Settings`."""

    params: list[torch.Tensor]
    ranks: int
    state: StateSize
    chunk_bytes: int
    device: str
    partition: str | None
    microbatches: int  # a rank a step

    def problem(self, settings: Settings) -> str | None:
        """Why an optimizer would refuse these settings, if it would."""
        if not self.state.is_fused and (settings.offload or settings.state_bits != 32):
            return "--state-bits and --offload are for adamw, adam and sgd. Leave them out."
        if settings.offload and (self.device == "cpu" or self.partition in (TENSORS, NONE)):
            return "--offload needs --device cuda, and the partition by elements. Leave it out."
        if settings.offload and any(param.dtype not in FUSED_DTYPES for param in self.params if param.requires_grad):
            return "--offload needs parameters in fp32, bf16 or fp16. Leave it out."
        return None

    def exchanges(self, settings: Settings) -> int:
        return -(-self.microbatches // settings.per_exchange)

    def footprint(self, settings: Settings) -> tuple[Footprint, int, int]:
        """What the device holds and sends, the chunks of a pass, and the bytes that the fullest rank has offloaded."""
        has_runs = self.exchanges(settings) < self.microbatches
        way: Any = {"relays": self.device == "cuda", "partition": self.partition, "state_bits": settings.state_bits}
        found, chunks = estimate.sharded(
            self.params, self.ranks, self.state, self.chunk_bytes, sends_sums=has_runs, **way
        )
        offloaded = int((found.gradients + found.masters + found.state).max()) if settings.offload else 0
        if settings.offload:
            found.gradients, found.masters, found.state = np.zeros((3, self.ranks), dtype=np.int64)
        found.gradients += self.whole_gradient_bytes() * has_runs
        return found, chunks, offloaded

    def whole_gradient_bytes(self) -> int:
        trainable = [param for param in self.params if param.requires_grad]
        return sum(real_numel(param) * sum_dtype(param.dtype.to_real()).itemsize for param in trainable)

    def largest_gradient_bytes(self) -> int:
        return max(param.nbytes for param in self.params if param.requires_grad)

    def peak_bytes(self, settings: Settings) -> int:
        """What the fullest rank's device holds, with all that comes on top but activations."""
        found, is_shared = self.footprint(settings)[0], self.ranks > 1
        held = int((found.parameters + found.gradients + found.masters + found.state).max())
        waiting = self.largest_gradient_bytes() * (3 if is_shared and self.device == "cuda" else 1)
        whole = self.whole_gradient_bytes() if is_shared and self.partition == NONE else 0
        buffers = estimate.buffer_bytes(self.ranks, self.chunk_bytes, shared_memory=False)
        return held + max(waiting, whole) + buffers + settings.offload * self.chunk_bytes // self.ranks

    def choices(self, per_exchange: int) -> Iterator[Settings]:
        """From the cheapest. 16 bits cost next to nothing, more exchanges some time, and offload the most."""
        runs = dict.fromkeys([per_exchange, 1])
        resident = [Settings(bits, False, run) for run in runs for bits in STATE_BITS]
        offloaded = [dataclasses.replace(each, offload=True) for each in resident if each.state_bits == 32]
        return (each for each in resident + offloaded if self.problem(each) is None)
