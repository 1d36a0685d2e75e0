"""Between a class's own state dict and the form in which zerorng gathers, saves and loads any state.

That form has an entry of plain values for each parameter, and the groups. Whatever else a class saves is its *extras*,
which travel in the first group.
"""

import copy
import dataclasses
from typing import Any

import torch

from zerorng._grads.lifecycle import Status
from zerorng.optim import _packing
from zerorng.optim._options import ELEMENTS, NONE
from zerorng.optim._param_groups import Group, numbered
from zerorng.optim._runtime import Runtime
from zerorng.optim._state_shard import StateShard
from zerorng.optim._updaters.foreign import ForeignUpdater

EXTRAS = "zerorng_extras"
_CPU = torch.device("cpu")


def export(runtime: Runtime) -> tuple[list[StateShard], dict[str, Any]]:
    """This rank's live shard of each parameter's state, and the extras."""
    shards, updater = runtime.state.export(), _foreign(runtime)
    if updater is None or updater.partition != NONE:
        return shards, {}
    extras = updater.state_dict(runtime.param_groups, runtime.state)
    extras.pop("param_groups", None)
    entries = _take_entries(extras, set(range(len(shards))))
    for index, shard in enumerate(shards):
        shard.whole.clear()
        own = {key: value for key, value in entries.get(index, {}).items() if key not in shard.kept}
        shard.whole.update(_packing.pack(own, updater.format.packages))
    return shards, extras


def to_checkpoint(runtime: Runtime, groups: list[Group], extras: dict[str, Any]) -> list[Group]:
    """The groups with the extras, in plain values. Options that are functions are left to the program."""
    if (updater := _foreign(runtime)) is None:
        return groups
    kept = [{key: value for key, value in group.items() if not _packing.is_code(value)} for group in groups]
    kept[0] |= {EXTRAS: extras} if extras else {}
    return list(_packing.pack(kept, updater.format.packages, notes_devices=True))


def to_state_dict(saved: dict[str, Any], packages: frozenset[str], extras: dict[str, Any]) -> dict[str, Any]:
    """What the class itself can load."""
    if not packages:
        return saved
    state = _packing.unpack(_packing.map_tensors(saved["state"], torch.Tensor.cpu), packages, _CPU)
    extras = copy.deepcopy(extras)
    return saved | extras | {"state": state | extras.get("state", {})}


def for_plain(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """As `to_state_dict`, of what a checkpoint holds."""
    device = optimizer.param_groups[0]["params"][0].device
    saved = _with_extras(_packing.unpack(saved, _packing.packages_of(type(optimizer)), device))
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        group.update({key: value for key, value in own.items() if _packing.is_code(value)})
    return saved


def for_file(saved: dict[str, Any]) -> dict[str, Any]:
    """As `for_plain`, without the class. Its objects stay packed, so only zerorng can load a state that has any."""
    return _with_extras(_packing.unpack(saved, None, _CPU))


def _with_extras(saved: dict[str, Any]) -> dict[str, Any]:
    extras: dict[str, Any] = saved["param_groups"][0].pop(EXTRAS, {})
    return saved | extras | {"state": saved["state"] | extras.get("state", {})}


def from_state_dict(runtime: Runtime, saved: Any) -> Any:
    """The reverse, also for what the class itself has saved."""
    if (updater := _foreign(runtime)) is None or not isinstance(saved, dict):
        return saved
    extras = dict(saved)
    if updater.partition == NONE and "param_groups" not in extras:
        own = updater.state_dict(runtime.param_groups, runtime.state)
        if extras.keys() == own.keys():  # A wrapper's, which has the groups further in.
            extras["param_groups"] = numbered(runtime.param_groups)
    if not (groups := list(extras.pop("param_groups", ()))):
        return saved
    entries = _take_entries(extras, {number for group in groups for number in group["params"]})
    if updater.partition == ELEMENTS:
        return saved
    if updater.partition != NONE:
        return saved | {"state": _packing.pack(saved["state"], updater.format.packages)} if "state" in saved else saved
    if extras:
        groups[0] = groups[0] | {EXTRAS: copy.deepcopy(extras)}
    return {"state": _packing.pack(entries, updater.format.packages), "param_groups": groups}


def unpacked(runtime: Runtime, groups: list[Group], shards: list[StateShard]) -> tuple[list[Group], list[StateShard]]:
    """What has been read, with its objects built again. It raises if it holds any that are not this class's."""
    packages, device = runtime.state.format.packages, runtime.state.params[0].device
    if not packages:
        return groups, shards
    made = [
        dataclasses.replace(shard, whole=_packing.unpack(shard.whole, packages, device)) if param.holds_state else shard
        for param, shard in zip(runtime.state.params, shards, strict=True)
    ]
    return [group | _packing.unpack(_values(group), packages, device) for group in groups], made


def without_counters(runtime: Runtime, group: Group) -> Group:
    """A group without what the class's steps have added to it, which a state from before them would not replace."""
    added = () if (updater := _foreign(runtime)) is None else updater.added_keys
    return {key: value for key, value in group.items() if key not in added}


def finish_loading(runtime: Runtime, loaded: list[Group]) -> None:
    """Let the class take in the groups and entries that have just been installed."""
    if (updater := _foreign(runtime)) is not None:
        for group, values in zip(runtime.param_groups, loaded, strict=True):
            for key in group.keys() - values.keys():
                del group[key]
        updater.finish_loading(runtime.param_groups, runtime.state, runtime.param_groups[0].pop(EXTRAS, {}))


def _values(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}


def _take_entries(saved: dict[str, Any], numbers: set[Any]) -> dict[Any, Any]:
    """Remove the parameters' entries from a shallow copy of a state dict."""
    state = dict(saved.pop("state", {}))
    entries = {key: state.pop(key) for key in list(state) if key in numbers and isinstance(state[key], dict)}
    if state:
        saved["state"] = state
    return entries


def _foreign(runtime: Runtime) -> ForeignUpdater | None:
    updater = runtime.parts(Status.DETACHED).torch_updater
    return updater if isinstance(updater, ForeignUpdater) else None
