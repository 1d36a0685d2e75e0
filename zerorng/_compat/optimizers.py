"""The hook tables of `torch.optim.Optimizer`, and the classes that not every torch has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


class _MissingMuon(torch.optim.Optimizer):
    """What stands for `torch.optim.Muon` in torch 2.8, which has none."""

    def __init__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"torch {torch.__version__} has no torch.optim.Muon. Upgrade to torch 2.9, or give another package's "
            "class to ShardedOptimizer."
        )


Muon: type[torch.optim.Optimizer] = getattr(torch.optim, "Muon", _MissingMuon)


def step_without_hooks(optimizer: torch.optim.Optimizer, *closure: Callable[[], Any]) -> None:
    """Step an inner optimizer without firing the global step hooks, which its wrapper has fired already."""
    before, after = (list(getattr(optimizer, f"_optimizer_step_{each}_hooks", {}).values()) for each in ("pre", "post"))
    for hook in before:  # Its class may have registered some of its own.
        hook(optimizer, (optimizer,), {})
    bare_step(optimizer)(*closure)
    for hook in after:
        hook(optimizer, (optimizer,), {})


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., object]:
    """The call of an optimizer's step that fires no hook."""
    step: Any = type(optimizer).step
    return functools.partial(step.__wrapped__ if getattr(step, "hooked", False) else step, optimizer)


def make_first_state(optimizer: torch.optim.Optimizer, group: dict[str, Any], param: torch.Tensor) -> None:
    """Give a parameter with no state what its class needs for a step. torch 2.8's Adagrad makes it only when built."""
    if isinstance(optimizer, torch.optim.Adagrad) and "sum" not in optimizer.state[param]:
        start = optimizer.defaults["initial_accumulator_value"]
        made = torch.optim.Adagrad([param], initial_accumulator_value=start, fused=group["fused"])
        optimizer.state[param].update(made.state[param])


def state_dict_hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Callable[..., Any]]:
    """An optimizer's hooks for `event`: `state_dict` or `load_state_dict`, then `_pre` or `_post`."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def is_hook_table(name: str) -> bool:
    """Whether an optimizer's attribute of this name holds its hooks."""
    return name.endswith("_hooks")
