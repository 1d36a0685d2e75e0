"""Turning an optimizer that a program has built into a sharded one.

The object itself changes, because schedulers, callbacks and the script's variables refer to it. With a second
object, a scheduler that we never saw would go on driving the first, with no effect and no error.
"""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from zerorng._compat.optimizers import is_hook_table
from zerorng._messages import warn
from zerorng.optim import _access
from zerorng.optim._options import Options
from zerorng.optim._param_groups import numbered
from zerorng.optim._sharded import ShardedOptimizer

_OPTIONS = [name for name, p in inspect.signature(ShardedOptimizer).parameters.items() if p.kind is p.KEYWORD_ONLY]


def shard(optimizer: Optimizer, **options: Any) -> ShardedOptimizer:
    """Make a stock optimizer a `ShardedOptimizer`, in place, and return it. Every rank must call it.

    It keeps its groups, state, hooks and schedulers; if it is refused, it stays as it was. `options` are the keywords
    of `ShardedOptimizer`, such as `model=`. An optimizer that is sharded already can still be given a model.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"shard() takes an optimizer, not a {type(optimizer).__name__}. Pass the model as model=.")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(
            f"shard() has no option {unknown[0]!r}. It takes {', '.join(_OPTIONS)}. "
            "Give hyperparameters to the optimizer, as without zerorng."
        )
    if _access.is_sharded(optimizer):
        model, broadcast_buffers = options.pop("model", None), options.pop("broadcast_buffers", True)
        _require_options(optimizer, options)
        _access.add_model(optimizer, model, broadcast_buffers)
        return cast(ShardedOptimizer, optimizer)
    kind, before = type(optimizer), dict(vars(optimizer))
    arguments = _constructor_arguments(optimizer)
    if kind.__module__ == "transformers.optimization" and kind.__name__ == "Adafactor":
        options = {"partition": "tensors", **options}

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
    if before["state"]:
        # By parameter, since building may have put the groups in another order.
        params = [param for group in sharded.param_groups for param in group["params"]]
        state = {index: before["state"][param] for index, param in enumerate(params) if param in before["state"]}
        sharded.load_state_dict({"state": state, "param_groups": numbered(sharded.param_groups)})
    vars(sharded).update({name: hooks for name, hooks in before.items() if is_hook_table(name)})
    vars(sharded).update(
        {name: value for name, value in before.items() if name[0] != "_" and not hasattr(sharded, name)}
    )
    if "step" in before:
        if getattr(before["step"], "__wrapped__", None) is not kind.step:
            warn(
                "This optimizer's step had been replaced by a function other than a scheduler's, which is not called "
                "any more. Wrap step after the optimizer is sharded, or use optimizer.register_step_pre_hook()."
            )
        _let_schedulers_watch(sharded)
    return sharded


def _require_options(optimizer: Optimizer, options: dict[str, Any]) -> None:
    config = _access.config(optimizer)
    own = dataclasses.asdict(config.options)
    wanted = dataclasses.asdict(Options.parse(own | {"seed": None} | options))
    if (group := options.get("process_group")) is not None:
        own["process_group"], wanted["process_group"] = list(config.topology.data), dist.get_process_group_ranks(group)
    if differing := [name for name in own if name in options and own[name] != wanted[name]]:
        raise ValueError(
            f"{differing[0]}={options[differing[0]]!r} was asked for, but the optimizer is sharded already, with "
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
    return {
        name: repr(value) for name, value in vars(optimizer).items() if name not in tables and not is_hook_table(name)
    }


def _let_schedulers_watch(optimizer: ShardedOptimizer) -> None:
    """A scheduler wraps `step` when it is built, and warns if that is gone. One for no groups only wraps it."""
    groups = list(optimizer.param_groups)
    optimizer.param_groups.clear()
    try:
        torch.optim.lr_scheduler.LambdaLR(optimizer, [])
    finally:
        optimizer.param_groups.extend(groups)
