"""Turning an optimizer that a script has built into a sharded one.

The object itself changes, because schedulers, callbacks and the script's variables refer to it. With a second
object, a scheduler that we never saw would go on driving the first, with no effect and no error.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch.optim import Optimizer

from zerorng._compat.optimizers import is_hook_table
from zerorng.optim import _access
from zerorng.optim._options import Options
from zerorng.optim._sharded import ShardedOptimizer


def shard_in_place(optimizer: Optimizer, options: Mapping[str, Any]) -> ShardedOptimizer:
    """Keep the optimizer's groups, state and hooks. If it is refused, it stays as it was. Every rank must call it."""
    options = {name: value for name, value in options.items() if name != "seed"}  # The integration has used that.
    if isinstance(optimizer, ShardedOptimizer):
        _require_options(optimizer, options)
        return optimizer
    kind, before = type(optimizer), dict(vars(optimizer))
    arguments = _constructor_arguments(optimizer)
    if kind.__module__ == "transformers.optimization" and kind.__name__ == "Adafactor":
        options = {"partition": "tensors", **options}
    state = optimizer.state_dict() if optimizer.state else None

    vars(optimizer).clear()
    optimizer.__class__ = ShardedOptimizer
    sharded = cast(ShardedOptimizer, optimizer)
    try:
        ShardedOptimizer.__init__(sharded, before["param_groups"], kind, **options, **arguments)
    except BaseException:
        optimizer.__class__ = kind
        vars(optimizer).clear()
        vars(optimizer).update(before)
        raise
    sharded.defaults.update(before["defaults"])
    if state is not None:
        sharded.load_state_dict(state)
    vars(sharded).update({name: hooks for name, hooks in before.items() if is_hook_table(name)})
    if "step" in before:
        _let_schedulers_watch(sharded)
    return sharded


def _require_options(optimizer: ShardedOptimizer, options: dict[str, Any]) -> None:
    own = dataclasses.asdict(_access.config(optimizer).options) | {"seed": None}
    wanted = dataclasses.asdict(Options.parse(own | options))
    if differing := [name for name in own if own[name] != wanted[name]]:
        raise ValueError(
            f"zerorng_options has {differing[0]}={options[differing[0]]!r}, but the optimizer is sharded already, with "
            f"{own[differing[0]]!r}. Give the option to the optimizer itself."
        )


def _constructor_arguments(optimizer: Optimizer) -> dict[str, Any]:
    """The arguments that build this optimizer again. It raises if they would not give the same one."""
    kind = type(optimizer)
    names = inspect.signature(kind).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in names}
    if getattr(torch.optim, kind.__name__, None) is kind:
        return arguments
    if callable(getattr(optimizer, "eval", None)):
        raise ValueError(
            f"{kind.__name__} swaps the weights in train() and eval(), which a sharded optimizer can't do. "
            "Use an optimizer without those methods, such as AdamW."
        )
    try:
        rebuilt = kind([torch.zeros(2, 2, requires_grad=True)], **arguments)
    except (TypeError, ValueError) as error:
        problem = f"building it from its defaults raises {error!r}"
    else:
        mine, its = _settings(optimizer), _settings(rebuilt)
        if not (lost := [name for name in its if mine.get(name) != its[name]]):
            return arguments
        problem = f"{', '.join(lost)} can't be read from its defaults"
    raise ValueError(
        f"zerorng can't shard this {kind.__name__}: {problem}. Build it as "
        f"zerorng.ShardedOptimizer(params, {kind.__name__}, partition=..., **arguments), and hand that over."
    )


def _settings(optimizer: Optimizer) -> dict[str, str]:
    """What a class keeps in attributes of its own."""
    tables = ("defaults", "state", "param_groups")
    return {name: repr(value) for name, value in vars(optimizer).items() if name not in tables and "_hooks" not in name}


def _let_schedulers_watch(optimizer: ShardedOptimizer) -> None:
    """A scheduler wraps `step` when it is built, and warns if that is gone. One for no groups only wraps it."""
    groups, optimizer.param_groups = optimizer.param_groups, []
    try:
        torch.optim.lr_scheduler.LambdaLR(optimizer, [])
    finally:
        optimizer.param_groups = groups
