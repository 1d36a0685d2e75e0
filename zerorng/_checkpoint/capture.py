"""One rank's objects, as JSON and the tensors that it refers to. Nothing is copied, drawn or changed."""

from __future__ import annotations

import json
from typing import Any

import torch
import xxhash

from zerorng._checkpoint import values
from zerorng._checkpoint.content import ContentIds
from zerorng._checkpoint.datafile import Fragment
from zerorng._checkpoint.errors import CheckpointError
from zerorng._checkpoint.manifest import MODULE, OPTIMIZER, STATEFUL, VALUE, Parameter
from zerorng._checkpoint.tensors import address_of, box_of, dtype_name, shard_of, storable
from zerorng._checkpoint.values import Node
from zerorng._checkpoint.wrappers import WRAPPERS, wrappers_state
from zerorng._compat.modules import plain_key
from zerorng._compat.tensors import is_dtensor
from zerorng._grads.params import SPLIT
from zerorng.optim import _access
from zerorng.rng import _hooks as rng_hooks


def kind_of(value: Any) -> str:
    if isinstance(value, torch.nn.Module):
        return MODULE
    if isinstance(value, torch.optim.Optimizer):
        return OPTIMIZER
    is_stateful = callable(getattr(value, "state_dict", None)) or isinstance(value, torch.Generator)
    return STATEFUL if is_stateful else VALUE


def class_of(value: Any) -> str:
    if _access.is_sharded(value):
        return _access.config(value).class_name
    while isinstance(value, torch.optim.Optimizer) and hasattr(value, "optimizer"):
        value = value.optimizer
    return type(value).__name__


def state_of(value: Any) -> Any:
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def parameters_of(optimizer: Any, objects: dict[str, Any]) -> list[Parameter]:
    """An optimizer's parameters, named as in the modules that are saved or loaded with it."""
    modules = [value for value in objects.values() if isinstance(value, torch.nn.Module)]
    names = {id(param): plain_key(key) for module in modules for key, param in module.named_parameters()}
    return [
        Parameter(names.get(id(param)), tuple(param.shape), _is_split_by_hand(param, group))
        for group in optimizer.param_groups
        for param in group["params"]
    ]


def _is_split_by_hand(param: torch.Tensor, group: dict[str, Any]) -> bool:
    return shard_of(param) is None if is_dtensor(param) else group.get("tensor_parallel") == SPLIT


class Capture:
    """One rank's objects at the moment of a save, as JSON and the tensors that it refers to.

    `held` has the tensors that other ranks may hold too, by content. `fragments` has this rank's optimizer shards.
    Ranks with equal `keys` hold one variant of an object. The replicas of a sharded optimizer share a variant, and
    each adds the entries of `states` for the parameters whose first shard it has. `ids` has the tensors that each
    object refers to.
    """

    def __init__(self, objects: dict[str, Any]) -> None:
        self.held: dict[str, torch.Tensor] = {}
        self.fragments: list[Fragment] = []
        self.described: dict[str, dict[str, Any]] = {}
        self.variants: dict[str, dict[str, Any]] = {}
        self.keys: dict[str, str] = {}
        self.states: dict[str, list[Node]] = {}
        self.ids: dict[str, set[str]] = {}
        self._ids: dict[tuple[Any, ...], tuple[str, torch.Tensor]] = {}
        self._content = ContentIds()
        for name, value in objects.items():
            self._referred = self.ids[name] = set()
            if _access.is_sharded(value):
                self.variants[name] = self._sharded(name, value) | {"parameters": parameters_of(value, objects)}
                self.keys[name] = f"replicas of rank {_access.config(value).topology.data[0]}"
            else:
                self.variants[name] = self._whole(name, value, objects)
                self.keys[name] = xxhash.xxh3_128_hexdigest(json.dumps(self.variants[name]).encode())
        self._referred = set()
        self.random = {"state": values.encode(rng_hooks.local_state(), "the random state", self._hold)}
        self._ids, self._content = {}, ContentIds()

    def _whole(self, name: str, value: Any, objects: dict[str, Any]) -> dict[str, Any]:
        kind = kind_of(value)
        if kind == STATEFUL and not isinstance(value, torch.Generator) and not hasattr(value, "load_state_dict"):
            raise CheckpointError(f"{name} has no load_state_dict(). Pass {name}.state_dict() as a plain value.")
        state = value if kind == VALUE else state_of(value)
        variant = {"state": values.encode(state, name, self._hold)}
        if kind == MODULE:
            parameters = {plain_key(key) for key, _ in value.named_parameters(remove_duplicate=False)}
            buffers = {plain_key(key) for key, _ in value.named_buffers(remove_duplicate=False)} - parameters
            variant["buffers"] = [key for key in state if plain_key(key) in buffers]
        elif kind == OPTIMIZER:
            variant["parameters"] = parameters_of(value, objects)
        return variant

    def _sharded(self, name: str, optimizer: Any) -> dict[str, Any]:
        saved_groups, shards = _access.export_state(optimizer)
        first_replica = _access.config(optimizer).topology.data[0]
        self.states[name] = []
        for index, (param, part) in enumerate(zip(_access.params(optimizer), shards, strict=True)):
            start, stop = param.element_range()
            entries = []
            for key, tensor in part.sharded.items():
                tensor_id = f"{name}/{first_replica}/{index}/{key}"
                if tensor.numel() != stop - start:
                    raise CheckpointError(f"{name}'s {key!r} for {param.name} is not the size of this rank's slice.")
                if stop > start:
                    self.fragments.append(Fragment(tensor_id, start, stop, tensor.detach()))
                if start == 0 or not param.shape.numel():
                    entries.append([key, self._describe(tensor_id, tensor.dtype, param.tensor)])
            if start == 0 and (part.whole or part.sharded or part.kept):
                whole = values.encode(part.whole | part.kept, name, self._hold, ("state", index))["dict"]
                self.states[name].append([index, {"dict": whole + entries}])
        groups = values.encode(saved_groups, name, self._hold, ("param_groups",))
        fields = [["state", {"dict": []}], ["param_groups", groups]]
        if wrappers := wrappers_state(optimizer):
            fields.append([WRAPPERS, values.encode(wrappers, name, self._hold, (WRAPPERS,))])
        return {"state": {"dict": fields}, "sharded": True}

    def _hold(self, tensor: torch.Tensor) -> Node:
        local, shape = storable(tensor), box_of(tensor).shape
        if (address := (address_of(local), shape)) not in self._ids:
            self._ids[address] = self._content.of(local, shape), local  # Alive, so none takes its address.
        tensor_id = self._ids[address][0]
        self.held[tensor_id] = local
        return self._describe(tensor_id, local.dtype, tensor)

    def _describe(self, tensor_id: str, dtype: torch.dtype, like: torch.Tensor) -> Node:
        box = box_of(like)
        self._referred.add(tensor_id)
        self.described[tensor_id] = {"dtype": dtype_name(dtype), "shape": box.shape}
        return {"shard": [tensor_id, box.offset, tuple(like.shape)]} if shard_of(like) else {"tensor": tensor_id}


def with_states(variant: dict[str, Any], states: list[Node]) -> dict[str, Any]:
    """A sharded optimizer's variant, with the entries that its replicas sent."""
    by_index: dict[int, dict[str, Node]] = {}
    for index, entry in sorted(states, key=lambda pair: pair[0]):  # Ranks before the first holder may send one too.
        by_index.setdefault(index, {}).update({json.dumps(pair[0]): pair for pair in entry["dict"]})
    merged = [[index, {"dict": list(pairs.values())}] for index, pairs in by_index.items()]
    _, *others = variant["state"]["dict"]
    return variant | {"state": {"dict": [["state", {"dict": merged}], *others]}}
