"""The time of a step and the peak of memory, taken the same way under either trainer."""

from __future__ import annotations

import resource
import statistics
import sys
import time
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

WARM_UP_STEPS = 2  # The optimizer makes its state in the first, and DDP rebuilds its buckets in the second.


class Meter(TrainerCallback):
    def __init__(self) -> None:
        self.first_validation_loss: float | None = None
        self._started = 0.0
        self._seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._seconds.append(time.perf_counter() - self._started)

    def on_evaluate(self, *_: Any, metrics: dict[str, float], **__: Any) -> None:
        if self.first_validation_loss is None:
            self.first_validation_loss = metrics["eval_loss"]

    def summary(self) -> dict[str, Any]:
        """This rank's median step, and the highest peak of host memory on any rank. Every rank must call it."""
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        steady = self._seconds[WARM_UP_STEPS:]
        return {"step_s": statistics.median(steady) if steady else None, "peak_bytes": max(gather_object([peak_bytes]))}
