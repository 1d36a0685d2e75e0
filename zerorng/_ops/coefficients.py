"""An optimizer's hyperparameters as the row of numbers that the fused update reads.

They are worked out in float64, and rounded once by the kernel. kernels/spans.h has the same fields in the same order.
"""

from __future__ import annotations

import math
from typing import NamedTuple


class AdamRow(NamedTuple):
    sign: float
    l2: float  # The weight decay that is added to the gradient.
    keep: float  # What decoupled weight decay leaves of a weight.
    blend: float  # 1 - beta1
    beta2: float
    one_minus_beta2: float
    correction: float  # Removes the bias of the second moment's root.
    eps: float
    step_size: float


class SgdRow(NamedTuple):
    sign: float
    l2: float
    momentum: float
    one_minus_dampening: float
    nesterov: float
    first_step: float
    lr: float


ROW_LENGTHS = {"adam": len(AdamRow._fields), "sgd": len(SgdRow._fields)}


def adam_coefficients(
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    step: float,
) -> tuple[float, ...]:
    """The row for Adam, or for AdamW if `decoupled`. The first step is 1."""
    if step < 1:
        raise ValueError(f"step={step} is too small: Adam's steps count from 1.")
    return AdamRow(
        sign=-1.0 if maximize else 1.0,
        l2=0.0 if decoupled else weight_decay,
        keep=1 - lr * weight_decay if decoupled else 1.0,
        blend=1 - beta1,
        beta2=beta2,
        one_minus_beta2=1 - beta2,
        correction=1 / math.sqrt(1 - beta2**step),
        eps=eps,
        step_size=lr / (1 - beta1**step),
    )


def sgd_coefficients(
    *,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    first_step: bool,
) -> tuple[float, ...]:
    """The row for SGD. On its `first_step` the momentum buffer is set to the gradient, whatever it held."""
    return SgdRow(
        sign=-1.0 if maximize else 1.0,
        l2=weight_decay,
        momentum=momentum,
        one_minus_dampening=1 - dampening,
        nesterov=float(nesterov),
        first_step=float(first_step),
        lr=lr,
    )
