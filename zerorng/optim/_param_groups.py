"""Parameter groups: checking their values, and turning them into plain data to compare, pass on and save."""

import copy
import itertools
import math
import numbers
from collections.abc import Iterable
from typing import Any

import torch

Group = dict[str, Any]


def check_group(group: Group, where: str, defaults: Group) -> None:
    """Refuse hyperparameters that no optimizer can work with, and options that a group can't have."""
    lr = group.get("lr")
    # Schedules that end at zero may undershoot it by a rounding error.
    if (isinstance(lr, numbers.Real) or hasattr(lr, "item")) and not -1e-12 <= float(lr) < math.inf:  # type: ignore[arg-type]
        raise ValueError(f"lr={lr} in {where} is not a learning rate. Give a finite number, 0 or above.")
    for name in ("differentiable", "capturable"):
        if group.get(name):
            raise ValueError(
                f"{name}=True in {where} can't work: a sharded step exchanges data with other processes, which "
                "neither autograd nor a CUDA graph can record. Leave it out."
            )
    for name in ("max_grad_norm", "max_chunk_bytes", "offload"):
        if name in group and name not in defaults:
            raise ValueError(
                f"{name}={group[name]!r} in {where} would have no effect. Give it to the optimizer itself."
            )


def numbered(groups: list[Group]) -> list[Group]:
    """A copy of the groups, with numbers in place of parameters."""
    number = itertools.count()
    return [
        {key: [next(number) for _ in value] if key == "params" else copy.deepcopy(value) for key, value in each.items()}
        for each in groups
    ]


def hyperparameters(groups: list[Group], keys: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The values under `keys`, by group."""
    return {
        f"group {number}": {key: _plain(group[key]) for key in keys if key in group}
        for number, group in enumerate(groups)
    }


def adopt(groups: list[Group], described: dict[str, dict[str, Any]]) -> None:
    """Take on another rank's values, where they differ from this rank's."""
    for group, values in zip(groups, described.values(), strict=True):
        for key, value in values.items():
            if _plain(group.get(key)) != value:
                if isinstance(group.get(key), torch.Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return type(value).__name__
