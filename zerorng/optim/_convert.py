"""Turning an optimizer that a program has built into a sharded one.

The object itself changes, because schedulers, callbacks and the script's variables refer to it. With a second
object, a scheduler that we never saw would go on driving the first, with no effect and no error.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from zerorng._compat.optimizers import is_hook_table
from zerorng._messages import warn
from zerorng.optim import _access
from zerorng.optim._classes import is_foreign
from zerorng.optim._foreign.choice import Origin
from zerorng.optim._foreign.instance import settings_of
from zerorng.optim._options import Options
from zerorng.optim._param_groups import numbered
from zerorng.optim._sharded import ShardedOptimizer
from zerorng.rng import _generators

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
    kind, before, groups, state = type(optimizer), dict(vars(optimizer)), optimizer.param_groups, dict(optimizer.state)
    origin = _origin_of(optimizer, options.get("partition"))

    optimizer.__class__ = _sharded_class(cast(Any, kind))
    vars(optimizer).clear()
    sharded = cast(ShardedOptimizer, optimizer)
    try:
        ShardedOptimizer.__init__(sharded, groups, cast(type, origin), **options)
    except BaseException:
        optimizer.__class__ = kind
        vars(optimizer).clear()
        vars(optimizer).update(before)
        optimizer.state.update(state)
        raise
    sharded.defaults.update(before.get("defaults", {}))
    if state and origin.optimizer is None:
        # By parameter, since building may have put the groups in another order.
        params = [param for group in sharded.param_groups for param in group["params"]]
        by_index = {index: state[param] for index, param in enumerate(params) if param in state}
        sharded.load_state_dict({"state": by_index, "param_groups": numbered(sharded.param_groups)})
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


@functools.cache
def _sharded_class(kind: type) -> type[ShardedOptimizer]:
    """Python changes an object's class only to one that is laid out alike, which a first base such as ABC upsets."""
    while kind.__dictoffset__ and kind.__base__ is not None:
        kind = kind.__base__
    if kind is object:
        return ShardedOptimizer
    return type(ShardedOptimizer.__name__, (kind, ShardedOptimizer), {"__module__": ShardedOptimizer.__module__})


def _origin_of(optimizer: Optimizer, partition: Any) -> Origin:
    """One of torch's classes is built again. Any other optimizer lives on inside, with all that it has."""
    kind = type(optimizer)
    names = inspect.signature(kind).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in names}
    if not is_foreign(kind, partition):
        return Origin(kind, arguments)
    inner = object.__new__(kind)
    vars(inner).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    vars(inner).update({name: type(table)() for name, table in vars(optimizer).items() if is_hook_table(name)})
    return Origin(kind, arguments if _builds_its_like(optimizer, arguments) else None, inner)


def _builds_its_like(optimizer: Optimizer, arguments: dict[str, Any]) -> bool:
    try:
        with _generators.preserved():
            rebuilt = type(optimizer)([torch.nn.Parameter(torch.zeros(2, 2))], **arguments)
    except Exception:
        return False
    own = settings_of(optimizer)
    return all(repr(own.get(name)) == repr(value) for name, value in settings_of(rebuilt).items())


def _let_schedulers_watch(optimizer: ShardedOptimizer) -> None:
    """A scheduler wraps `step` when it is built, and warns if that is gone. One for no groups only wraps it."""
    groups = list(optimizer.param_groups)
    optimizer.param_groups.clear()
    try:
        torch.optim.lr_scheduler.LambdaLR(optimizer, [])
    finally:
        optimizer.param_groups.extend(groups)
