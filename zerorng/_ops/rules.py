"""The fused optimizers: one `Rule` each, which says what it serves, what state it keeps, and its coefficients.

A rule's arithmetic is written once for each backend: `<name>_step` in reference.py and in triton_kernels.py, and a
struct in kernels/update_loops.h. Coefficients are worked out here in float64, and rounded once by the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Group = dict[str, Any]  # One of an optimizer's `param_groups`.

MAX_STATE_COUNT = 4  # The state tables that the kernels have room for. kernels/spans.h has the same number.


@dataclass(frozen=True)
class Rule:
    """One fused optimizer's description: all that is known of it outside its arithmetic.

    A row of coefficients begins with `sign` and `l2`. The kernels apply those two themselves, so a rule's arithmetic
    starts from the gradient `(grad / divisor) * (clip * sign) + weight * l2`. It ends with `key`, a whole number
    below 2**24 from which they draw the noise that rounds compact state.
    """

    name: str
    id: int  # Its place in `RULES`, and in `kRules` of kernels/update_loops.h.
    row_type: Any  # A NamedTuple of floats, with the C++ struct's fields in the same order.
    optimizers: tuple[type, ...]  # The torch.optim classes that it serves.
    counts_steps: bool  # Whether torch keeps a "step" in the state. If not, steps only tell the first from the rest.
    state_count: int  # The most state tables that it uses.
    unsigned: tuple[int, ...]  # The tables that hold no negative value.
    covers: Callable[[Group], bool]  # Whether the kernel implements a group's options.
    state_keys: Callable[[Group], tuple[str, ...]]  # torch's name for each table that a group uses, from table 0 on.
    state_used: Callable[[Any], int]  # How many keys that is, told from the group's row.
    coefficients: Callable[[Group, float], tuple[float, ...]]  # A group's row for a step, counted from 1.

    @property
    def row_length(self) -> int:
        return len(self.row_type._fields)


class AdamRow(NamedTuple):
    """The coefficients of one step of Adam or AdamW."""

    sign: float
    l2: float  # The weight decay that is added to the gradient.
    keep: float  # What decoupled weight decay leaves of a weight.
    blend: float  # 1 - beta1
    beta2: float
    one_minus_beta2: float
    correction: float  # Removes the bias of the second moment's root.
    eps: float
    step_size: float
    key: float = 0.0

    @classmethod
    def of(cls, group: Group, step: float) -> AdamRow:
        if step < 1:
            raise ValueError(f"step={step} is too small: Adam's steps count from 1.")
        lr, weight_decay, decoupled = float(group["lr"]), float(group["weight_decay"]), group["decoupled_weight_decay"]
        beta1, beta2 = float(group["betas"][0]), float(group["betas"][1])
        return cls(
            sign=-1.0 if group["maximize"] else 1.0,
            l2=0.0 if decoupled else weight_decay,
            keep=1 - lr * weight_decay if decoupled else 1.0,
            blend=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            correction=1 / math.sqrt(1 - beta2**step),
            eps=float(group["eps"]),
            step_size=lr / (1 - beta1**step),
        )


ADAM = Rule(
    name="adam",
    id=0,
    row_type=AdamRow,
    optimizers=(torch.optim.Adam, torch.optim.AdamW),
    counts_steps=True,
    state_count=2,
    unsigned=(1,),
    covers=lambda group: not group["amsgrad"],
    state_keys=lambda group: ("exp_avg", "exp_avg_sq"),
    state_used=lambda row: 2,
    coefficients=AdamRow.of,
)


class SgdRow(NamedTuple):
    """The coefficients of one step of SGD."""

    sign: float
    l2: float
    momentum: float
    one_minus_dampening: float
    nesterov: float
    first_step: float  # If set, the momentum buffer becomes the gradient, whatever it held.
    lr: float
    key: float = 0.0

    @classmethod
    def of(cls, group: Group, step: float) -> SgdRow:
        return cls(
            sign=-1.0 if group["maximize"] else 1.0,
            l2=float(group["weight_decay"]),
            momentum=float(group["momentum"]),
            one_minus_dampening=1 - float(group["dampening"]),
            nesterov=float(group["nesterov"]),
            first_step=float(step == 1),
            lr=float(group["lr"]),
        )


SGD = Rule(
    name="sgd",
    id=1,
    row_type=SgdRow,
    optimizers=(torch.optim.SGD,),
    counts_steps=False,
    state_count=1,
    unsigned=(),
    covers=lambda group: True,
    state_keys=lambda group: ("momentum_buffer",) if group["momentum"] else (),
    state_used=lambda row: 1 if row.momentum else 0,
    coefficients=SgdRow.of,
)

RULES = (ADAM, SGD)


def rule_for(optimizer_class: type) -> Rule | None:
    """The rule that serves exactly this class, or None. A subclass may step differently, so it has none."""
    return next((rule for rule in RULES if optimizer_class in rule.optimizers), None)
