"""torch's `fp32_precision` flags, which say whether float32 operations may use TF32 or bfloat16."""

from __future__ import annotations

import torch

_FLAGS = [(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn")]


def fp32_precisions() -> dict[tuple[str, str], str]:
    """Each backend's `fp32_precision` for each kind of operation."""
    return {flag: torch._C._get_fp32_precision_getter(*flag) for flag in _FLAGS}


def set_fp32_precisions(precisions: dict[tuple[str, str], str]) -> None:
    """Set those that differ, so that the others go on inheriting. Not all have a public setter that works."""
    for flag, precision in precisions.items():
        if torch._C._get_fp32_precision_getter(*flag) != precision:
            torch._C._set_fp32_precision_setter(*flag, precision)
