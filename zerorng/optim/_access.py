"""All that checkpoints, integrations and commands may know of a sharded optimizer, and do to it."""

from typing import Any

import torch

from zerorng._engine.registry import live_engines
from zerorng._grads.lifecycle import Status
from zerorng._grads.params import ParamTable
from zerorng.optim import _build, _class_state, _pause, _resizing, _state_dict
from zerorng.optim._class_state import for_file as for_file
from zerorng.optim._class_state import for_plain as for_plain
from zerorng.optim._param_groups import Group
from zerorng.optim._plain_steps import tell_if_trained_apart as tell_if_trained_apart
from zerorng.optim._runtime import Config, Runtime
from zerorng.optim._state_dict import CLOCK as CLOCK
from zerorng.optim._state_dict import SEED as SEED
from zerorng.optim._state_format import MASTER as MASTER
from zerorng.optim._state_format import StateFormat
from zerorng.optim._state_keys import KEPT as KEPT
from zerorng.optim._state_keys import is_kept as is_kept
from zerorng.optim._state_shard import StateShard as StateShard
from zerorng.optim._state_slice import plain as plain


def is_sharded(value: Any) -> bool:
    """Whether this is a sharded optimizer, or a framework's proxy for one. The other functions take either."""
    return _find(value) is not None


def is_training(optimizer: Any) -> bool:
    """Whether it still has its parameters' gradients."""
    return _runtime(optimizer).lifecycle.status is Status.ACTIVE


def config(optimizer: Any) -> Config:
    return _runtime(optimizer).config


def params(optimizer: Any) -> ParamTable:
    return _runtime(optimizer).state.params


def follow_resizes(optimizer: Any) -> None:
    """Before a load, follow weights that were resized since the optimizer was built. Every rank must call it."""
    _resizing.follow(_runtime(optimizer))


def state_format(optimizer: Any) -> StateFormat:
    """It raises if the optimizer is closed or broken, as do the functions that read and write its state."""
    return _runtime(optimizer).parts(Status.DETACHED).updater.format


def export_state(optimizer: Any) -> tuple[list[Group], list[StateShard]]:
    """A copy of the groups, with numbers for parameters, and this rank's live shard of each parameter's state."""
    runtime = _runtime(optimizer)
    shards, extras = _class_state.export(runtime)
    if runtime.state.format.everywhere and runtime.parts(Status.DETACHED).comms.data.group_rank:
        shards = [StateShard() for _ in shards]  # The first replica's copy is the one that is saved.
    return _class_state.to_checkpoint(runtime, _state_dict.groups_to_save(runtime), extras), shards


def from_state_dict(optimizer: Any, saved: Any) -> Any:
    """A state dict of the optimizer's class, in the form that `export_state` gives."""
    return _class_state.from_state_dict(_runtime(optimizer), saved)


def unpacked(optimizer: Any, groups: list[Group], shards: list[StateShard]) -> tuple[list[Group], list[StateShard]]:
    """What has been read, with the class's own objects built again. It may raise, and changes nothing."""
    return _class_state.unpacked(_runtime(optimizer), groups, shards)


def groups_to_load(optimizer: Any, saved: list[Group]) -> list[Group]:
    """The groups that loading `saved` would give. It raises if they don't fit, and changes nothing."""
    return _state_dict.groups_to_load(_runtime(optimizer), saved)


def install_state(optimizer: Any, groups: list[Group], shards: list[StateShard]) -> None:
    """Replace the groups' values and this rank's state. All ranks must have agreed to."""
    _state_dict.install(_runtime(optimizer), groups, shards)


def detach(optimizer: Any, reason: str) -> None:
    """Take the optimizer's hooks off its parameters, without waiting for other ranks. It can still be saved."""
    _runtime(optimizer).detach(reason)


def pause(optimizer: Any, *, frees_gradient: bool = False) -> None:
    """As `detach`, until `resume` or the optimizer's next use. No rank may read a gradient that it frees."""
    _pause.pause(_runtime(optimizer), frees_gradient=frees_gradient)


def resume(optimizer: Any, *, is_new_run: bool = False) -> None:
    """End a `pause`, if there is one, on every rank. A new run starts from the first replica's weights."""
    _pause.resume(_runtime(optimizer), is_new_run=is_new_run)


def leave_device(optimizer: Any, reason: str) -> None:
    """As `detach`, and free the accelerator's memory. No rank may read the gradient afterwards."""
    _runtime(optimizer).leave_device(reason)


def add_model(optimizer: Any, model: Any, broadcast_buffers: Any) -> None:
    """Give an optimizer the options `model` and `broadcast_buffers` after it was built. Every rank must call it."""
    _build.add_model(_pause.resume(_runtime(optimizer)), model, broadcast_buffers)


def shortest_timeout_s() -> float | None:
    """The shortest timeout of any sharded optimizer that trains."""
    return min((engine.channel.timeout_s for engine in live_engines()), default=None)


def _find(value: Any) -> Runtime | None:
    while isinstance(value, torch.optim.Optimizer):
        if isinstance(runtime := getattr(value, "_zerorng", None), Runtime):
            return runtime
        value = getattr(value, "optimizer", None)
    return None


def _runtime(optimizer: Any) -> Runtime:
    if (runtime := _find(optimizer)) is None:
        raise TypeError(f"{type(optimizer).__name__} is not a zerorng optimizer.")
    return runtime
