"""What a step did."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    """`optimizer.last_step`. Byte counts are this rank's payload since the step before; the rest is equal on all."""

    grad_norm: float  # before clipping
    clipped: bool
    skipped: bool
    nonfinite_parameter: str | None  # the first with inf or NaN in its gradient
    gradient_bytes_sent: int
    parameter_bytes_sent: int
    chunks: int
    largest_chunk_bytes: int
