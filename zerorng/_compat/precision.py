"""torch's flags for the precision of products, which differ by version."""

from __future__ import annotations

from typing import Any

import torch

_FLAGS = [(backend, operation) for backend in ("cuda", "mkldnn") for operation in ("matmul", "conv", "rnn")]


def fp32_precisions() -> dict[tuple[str, str], str]:
    """Each backend's `fp32_precision` for each kind of operation. torch 2.8 has only the older flags."""
    if not hasattr(torch._C, "_get_fp32_precision_getter"):
        return {}
    return {flag: torch._C._get_fp32_precision_getter(*flag) for flag in _FLAGS}


def set_fp32_precisions(precisions: dict[tuple[str, str], str]) -> None:
    """Set those that differ, so that the others go on inheriting. Not all have a public setter that works."""
    for flag, precision in precisions.items():
        if torch._C._get_fp32_precision_getter(*flag) != precision:
            torch._C._set_fp32_precision_setter(*flag, precision)


def reduction_setting(name: str, allowed: bool) -> Any:
    """What to assign to one of cuBLAS's flags for 16-bit sums. A plain bool would reset its split-K half, if any."""
    split_k = getattr(torch.backends.cuda.matmul, f"{name}_split_k", None)
    return allowed if split_k is None else (allowed, split_k)
