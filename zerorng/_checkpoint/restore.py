"""Putting saved state into live objects. Building a restore reads and checks all that it needs, and changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from zerorng._checkpoint.capture import class_of, kind_of, parameters_of, state_of
from zerorng._checkpoint.choice import Choice
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import MODULE, OPTIMIZER, VALUE
from zerorng._checkpoint.reader import SavedTensor
from zerorng._checkpoint.tensors import address_of, box_of, saved_shape
from zerorng._checkpoint.values import Keys
from zerorng._checkpoint.wrappers import WRAPPERS, set_wrappers_state
from zerorng._compat.modules import METADATA, is_extra_state, plain_key
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng.optim import _access
from zerorng.optim._access import KEPT, MASTER, StateShard

_OTHER_MODEL = "Is it another model's checkpoint?"


class Restore:
    """The loading of one object, once all that it needs has been read and checked.

    `attempt` runs the user's code, which may refuse, and `undo` takes that back. `complete` can't be refused.
    """

    def attempt(self) -> None:
        pass

    def undo(self) -> None:
        pass

    def complete(self) -> None:
        pass


def prepare(choice: Choice, target: Any, objects: dict[str, Any]) -> Restore:
    kind, saved = kind_of(target), choice.entry
    if saved.kind not in (kind, VALUE):
        raise CheckpointError(
            f"{choice.name} was saved from a {saved.class_name or saved.kind}, and can't be loaded into a "
            f"{type(target).__name__}."
        )
    if saved.kind != VALUE and isinstance(target, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
        if saved.class_name not in ("", class_of(target)):
            raise CheckpointError(
                f"{choice.name} was saved from {saved.class_name}, and is now {class_of(target)}. Use the same "
                f"class, or leave {choice.name} out."
            )
        if kind == OPTIMIZER:
            _check_parameters(choice, target, objects)
    if kind == VALUE:
        return _Tensor(choice, target) if isinstance(target, torch.Tensor) else Restore()
    if kind == MODULE:
        return _Module(choice, target)
    return (_Sharded if _access.is_sharded(target) else _Stateful)(choice, target)


def _check_parameters(choice: Choice, optimizer: Any, objects: dict[str, Any]) -> None:
    then, now = choice.variant.parameters, parameters_of(optimizer, objects)
    if len(then) != len(now):
        raise CheckpointError(
            f"{choice.name} was saved with {len(then)} parameters, and has {len(now)}. Build it with the same groups, "
            f"and repeat any add_param_group() before loading. {_OTHER_MODEL}"
        )
    for index, (old, new) in enumerate(zip(then, now, strict=True)):
        if old.shape != new.shape or (old.name and new.name and old.name != new.name):
            raise CheckpointError(
                f"Parameter {index} of {choice.name} was {old.name or 'one'} of shape {old.shape}, and is now "
                f"{new.name or 'one'} of shape {new.shape}. List the parameters in the same order. {_OTHER_MODEL}"
            )


def _require_shape(saved: SavedTensor, live: torch.Tensor) -> None:
    if saved.shape != saved_shape(live):
        raise CheckpointError(
            f"{saved.name} was saved with shape {saved.shape}, not {saved_shape(live)}. {_OTHER_MODEL}"
        )


class _InPlace:
    """Tensors that are read straight into live memory, after a first pass has checked them: no copy is ever held."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice
        self._pairs: dict[tuple[Any, ...], tuple[SavedTensor, torch.Tensor]] = {}
        self._has_noted_dtype = False

    def add(self, saved: SavedTensor, live: torch.Tensor) -> None:
        _require_shape(saved, live)
        if live.is_meta:
            raise CheckpointError(f"{saved.name} is on the meta device. Call to_empty(device=...) before loading.")
        if saved.dtype != live.dtype:
            what = f"{saved.name} was saved as {saved.dtype}, and is now {live.dtype}"
            if not (saved.dtype.is_floating_point and live.is_floating_point()):
                raise CheckpointError(f"{what}. {_OTHER_MODEL}")
            if not self._has_noted_dtype:
                self._choice.notices.append(f"{what}. It and its like were converted.")
                self._has_noted_dtype = True
        if not local_tensor(live).numel():
            return
        tied, _ = self._pairs.setdefault(address_of(local_tensor(live)), (saved, live))
        if tied.ids != saved.ids:
            raise CheckpointError(f"{tied.name} and {saved.name} are tied now, but were not when saved. {_OTHER_MODEL}")

    def verify(self) -> None:
        for saved, live in self._pairs.values():
            saved.verify(box_of(live))

    def fill(self) -> None:
        for saved, live in self._pairs.values():
            out = local_tensor(live).detach()
            if any(stride == 0 and size > 1 for stride, size in zip(out.stride(), out.shape, strict=True)):
                first = tuple(slice(None if stride else 1) for stride in out.stride())  # as in expanded position ids
                out[first] = saved.read(box_of(live))[first]
            else:
                saved.fill(box_of(live), out)
            torch.autograd.graph.increment_version(live)


class _Tensor(Restore):
    """A bare tensor, which is filled in place."""

    def __init__(self, choice: Choice, target: torch.Tensor) -> None:
        saved = choice.decode(lambda _, saved: saved)
        if not isinstance(saved, SavedTensor):
            raise CheckpointError(f"{choice.name} was not saved as a tensor. Leave it out, and it is returned.")
        self._tensors = _InPlace(choice)
        self._tensors.add(saved, target)
        self._tensors.verify()

    def complete(self) -> None:
        self._tensors.fill()


class _Module(Restore):
    """A module: its tensors are filled in place, and the rest goes through `load_state_dict`."""

    def __init__(self, choice: Choice, module: torch.nn.Module) -> None:
        self._module, self._tensors = module, _InPlace(choice)
        self._live: Any = module.state_dict()
        live_keys = {plain_key(key): key for key in self._live}

        def on_tensor(keys: Keys, saved: SavedTensor) -> Any:
            if not keys or plain_key(keys[0]) not in live_keys:
                return None
            live = self._live[live_keys[plain_key(keys[0])]]
            if len(keys) > 1 or not _is_fillable(keys[0], live):
                return saved.read()
            self._tensors.add(saved, live)
            return live

        state = choice.decode(on_tensor)
        saved_keys = {plain_key(key): key for key in state} if isinstance(state, Mapping) else {}
        lacking, extra = (
            [key for key in a if key not in b] for a, b in [(live_keys, saved_keys), (saved_keys, live_keys)]
        )
        if lacking or extra:
            found = [f"{what} {keys[:5]}" for what, keys in [("lacks", lacking), ("also has", extra)] if keys]
            raise CheckpointError(f"The saved {choice.name} {' and '.join(found)}. {_OTHER_MODEL}")
        self._state: Any = copy.copy(self._live)
        self._state.update({key: state[saved_keys[plain]] for plain, key in live_keys.items()})
        if list(state) == list(self._live) and hasattr(state, METADATA):
            vars(self._state).update(vars(state))  # the versions of the modules that saved it
        for key, live in self._live.items():
            if _is_fillable(key, live) and self._state[key] is not live:
                raise CheckpointError(f"{choice.name}[{key!r}] was not saved as a tensor. {_OTHER_MODEL}")
        self._extra = [key for key, live in self._live.items() if _is_extra(key, live)]
        self._before: Any = None
        self._tensors.verify()

    def attempt(self) -> None:
        """Offer the module its extra state, with the weights that it has."""
        if self._extra:
            self._before = copy.copy(self._live)
            self._before.update({key: copy.deepcopy(self._live[key]) for key in self._extra})
            self._module.load_state_dict(self._state)

    def undo(self) -> None:
        if self._before is not None:
            self._module.load_state_dict(self._before)

    def complete(self) -> None:
        self._tensors.fill()
        # Copying a tensor onto itself is free. This runs the module's hooks, and takes in what state_dict() derived.
        self._module.load_state_dict(self._state)


def _is_extra(key: Any, live: Any) -> bool:
    return not isinstance(live, torch.Tensor) or is_extra_state(key)


def _is_fillable(key: Any, live: Any) -> bool:
    return not _is_extra(key, live) and not torch.nn.parameter.is_lazy(live)


class _Stateful(Restore):
    """Any object with `load_state_dict`, a plain torch optimizer included, or a generator."""

    def __init__(self, choice: Choice, target: Any) -> None:
        self._name, self._target = choice.name, target
        live = state_of(target)
        is_optimizer = isinstance(target, torch.optim.Optimizer)
        params = [param for group in target.param_groups for param in group["params"]] if is_optimizer else []

        def on_tensor(keys: Keys, saved: SavedTensor) -> Any:
            like = _look_up(live, keys)
            if len(keys) == 3 and keys[0] == "state" and keys[1] in range(len(params)) and keys[2] != "step":
                like = params[keys[1]]
            return _read_beside(like, saved) if isinstance(like, torch.Tensor) else saved.read()

        self._state = choice.decode(on_tensor)
        if is_optimizer and choice.variant.is_sharded:
            for state in self._state["state"].values():
                state.pop(MASTER, None)
            self._state["param_groups"][0].pop(KEPT, None)
            self._state = _access.for_plain(target, self._state)
        # torch's optimizers replace their tensors on loading, so the old ones need no copy.
        self._before = live if is_optimizer else copy.deepcopy(live)
        self._is_touched = False

    def attempt(self) -> None:
        self._is_touched = True
        try:
            self._load(self._state)
        except Exception as error:
            raise CheckpointError(f"{self._name} refused its saved state with {error!r}.") from error

    def undo(self) -> None:
        if self._is_touched:
            self._load(self._before)

    def _load(self, state: Any) -> None:
        target = self._target
        (target.set_state if isinstance(target, torch.Generator) else target.load_state_dict)(state)


def _look_up(value: Any, keys: Keys) -> Any:
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key)
        else:
            value = value[key] if isinstance(value, list | tuple) and key in range(len(value)) else None
    return value


def _read_beside(like: torch.Tensor, saved: SavedTensor) -> torch.Tensor:
    """A tensor on the device of `like`, and spread as that is if it has its shape."""
    if is_dtensor(like) and saved.shape == saved_shape(like):
        return _spread_like(like, saved.read(box_of(like)))
    return saved.read().to(like.device)


def _spread_like(like: Any, local: torch.Tensor) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(local.to(like.device), like.device_mesh, like.placements, shape=like.shape, stride=stride)


class _Sharded(Restore):
    """A zerorng optimizer: each rank reads its own shards, which then become the live state."""

    def __init__(self, choice: Choice, optimizer: Any) -> None:
        _access.follow_resizes(optimizer)
        format, params = _access.state_format(optimizer), _access.params(optimizer)
        self._optimizer, some_tensor = optimizer, torch.empty(0)
        listed = _kept_keys(choice)

        def on_tensor(keys: Keys, saved: SavedTensor) -> Any:
            if len(keys) > 2 and keys[0] == WRAPPERS:
                return _read_beside(params[keys[2]].tensor, saved)
            if len(keys) < 3 or keys[0] != "state" or keys[1] not in range(len(params)):
                return saved.read()
            param = params[keys[1]]
            if _access.is_kept(format, keys[2], listed):
                return _read_beside(param.tensor, saved)
            if len(keys) > 3 or not format.is_sharded(keys[2], some_tensor):
                is_needed = param.holds_state or keys[2] == "step"
                return saved.read() if is_needed else torch.empty(saved.shape, dtype=saved.dtype, device="meta")
            _require_shape(saved, param.tensor)
            return saved.read_flat(box_of(param.tensor), *param.element_range())

        state = choice.decode(on_tensor)
        self._wrappers = state.pop(WRAPPERS, []) if choice.variant.is_sharded else []
        state = _access.from_state_dict(optimizer, state)
        if not isinstance(state, dict) or not {"state", "param_groups"} <= state.keys():
            raise CheckpointError(f"The saved {choice.name} is not an optimizer's state.")
        self._groups = _access.groups_to_load(optimizer, state["param_groups"])
        self._shards = [StateShard() for _ in params]
        for index, entries in state["state"].items():
            part = self._shards[index]
            for key, value in entries.items():
                if _access.is_kept(format, key, listed):
                    part.kept[key] = value
                else:
                    (part.sharded if format.is_sharded(key, value) else part.whole)[key] = value
        self._groups, self._shards = _access.unpacked(optimizer, self._groups, self._shards)

    def complete(self) -> None:
        _access.install_state(self._optimizer, self._groups, self._shards)
        set_wrappers_state(self._optimizer, self._wrappers)


def _kept_keys(choice: Choice) -> list[Any] | None:
    """The keys of the state that every rank had whole; None if a plain optimizer saved it."""
    outline = choice.decode(lambda *_: None)
    groups = outline.get("param_groups") if isinstance(outline, dict) else None
    listed = groups[0].get(KEPT) if isinstance(groups, list) and groups and isinstance(groups[0], dict) else None
    return listed if isinstance(listed, list) else [] if choice.variant.is_sharded else None
