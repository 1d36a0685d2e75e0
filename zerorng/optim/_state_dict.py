"""The whole state in torch's own format: putting it together from the ranks' slices, and cutting it up again."""

from __future__ import annotations

import copy
from typing import Any

import torch

from zerorng._compat.callers import distributed_checkpoint_options
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._sharding.members import Member
from zerorng.optim._core import Core
from zerorng.optim._slices import MASTER, StateSlice, element_range
from zerorng.rng import _hooks as rng_hooks

SEED, CLOCK = "rng_seed", "rng_clock"  # in the first group
_CURE = "Load it into an optimizer of the same class, on the same model, with the same groups."


def gather(core: Core) -> dict[str, Any]:
    """A copy of the whole state, on the CPU. Peers answer from a thread, so they need not make this call."""
    core.require_open()
    peers, members = core.store.peers, core.members
    states: dict[int, dict[str, Any]] = {}
    for position in range(peers.data.size):
        if position == peers.data.position:
            parts = core.slices.export()
        else:
            parts = peers.data.fetch(position, core.key, core.slices.stamp, peers.chunk_bytes, peers.timeout_s)
        for index, (member, part) in enumerate(zip(members, parts, strict=True)):
            if part.whole or part.sliced:
                _fill(states.setdefault(index, {}), member, part, position)
    if distributed_checkpoint_options() is not None:
        _add_blanks(core, states)

    groups = core.describe_groups()
    if (seed_and_clock := rng_hooks.seed_and_clock()) is not None:
        groups[0][SEED], groups[0][CLOCK] = seed_and_clock
    state = {}
    for index, values in sorted(states.items()):
        member = members[index]
        state[index] = {
            key: member.as_param(value).cpu() if core.slices.is_sliced(key, value) else value
            for key, value in values.items()
        }
    return {"state": state, "param_groups": groups}


def _fill(values: dict[str, Any], member: Member, part: StateSlice, position: int) -> None:
    for key, value in part.whole.items():
        if key not in values:
            values[key] = (
                value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
            )
    start, stop = element_range(member, position)
    for key, tensor in part.sliced.items():
        if key not in values:
            values[key] = torch.zeros(member.shape, dtype=tensor.dtype, device="cpu")
        values[key].view(-1)[start:stop] = tensor


def _add_blanks(core: Core, states: dict[int, dict[str, Any]]) -> None:
    """torch.distributed.checkpoint loads into the tensors of a fresh state dict, so all of them must be there."""
    for index, member in enumerate(core.members):
        if member.param.requires_grad:
            values = states.get(index) or core.inner.blank_state(member, core.groups[member.group])
            if member.needs_master and MASTER not in values:
                values[MASTER] = local_tensor(member.param).detach().to("cpu", torch.float32).contiguous()
            states[index] = values


def load(core: Core, state_dict: dict[str, Any]) -> None:
    """Take this rank's slices of a whole state. All ranks check theirs before any changes."""
    core.require_open()
    with core.agreeing("optimizer.load_state_dict()") as facts:
        if not isinstance(state_dict, dict) or not {"state", "param_groups"} <= state_dict.keys():
            found = list(state_dict)[:5] if isinstance(state_dict, dict) else type(state_dict).__name__
            raise ValueError(f'This is no optimizer\'s state dict: it has {found}, not "state" and "param_groups".')
        saved_groups = state_dict["param_groups"]
        groups = core.check_groups(
            [{k: v for k, v in group.items() if k not in (SEED, CLOCK)} for group in saved_groups]
        )
        ids = [saved_id for group in saved_groups for saved_id in group["params"]]
        if unknown := state_dict["state"].keys() - set(ids):
            raise ValueError(
                f"The state dict has state for {list(unknown)[:5]}, which none of its groups lists. {_CURE}"
            )
        states = [state_dict["state"].get(saved_id, {}) for saved_id in ids]
        may_be_blank = distributed_checkpoint_options() is not None
        parts = [_cut(core, member, values, may_be_blank) for member, values in zip(core.members, states, strict=True)]
        seed, clock = saved_groups[0].get(SEED), saved_groups[0].get(CLOCK)
        if seed is not None:
            rng_hooks.check_seed(seed)
            if not isinstance(clock, int) or clock < 0:
                raise ValueError(f"The state dict has {CLOCK}={clock!r}. Remove {SEED} and {CLOCK} to load it without.")
        facts["the seed and clock"] = [seed, clock]
        facts |= {m.name: _summary(values) for m, values in zip(core.members, states, strict=True)}
    core.install(groups, parts)
    if seed is not None:
        rng_hooks.load_seed_and_clock(seed, clock, core.topology.layout)


def _summary(values: dict[str, Any]) -> str:
    return f"{sorted(values)} at step {float(values.get('step', 0)):g}"


def _cut(core: Core, member: Member, values: dict[str, Any], may_be_blank: bool) -> StateSlice:
    part, (start, stop) = StateSlice(), element_range(member)
    is_blank = ("step" in values or may_be_blank) and _is_blank(values)
    for key, value in values.items():
        if core.slices.is_sliced(key, value):
            local = _local_part(member, key, value)
            if member.holds_state and not is_blank:
                part.sliced[key] = local.detach().reshape(-1)[start:stop].clone()
        elif member.holds_state and not is_blank:
            part.whole[key] = value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
    return part


def _is_blank(values: dict[str, Any]) -> bool:
    """Whether this is what `_add_blanks` makes for a parameter that has not been stepped."""
    others = [local_tensor(values[key]) for key in sorted(values, key="step".__ne__) if key != MASTER]
    return not any(v.any() if isinstance(v, torch.Tensor) else v for v in others)


def _local_part(member: Member, key: str, value: torch.Tensor) -> torch.Tensor:
    """The part of a saved tensor that goes with this rank's part of a tensor-parallel parameter."""
    param: Any = member.param
    if is_dtensor(value):
        saved: Any = value
        if is_dtensor(param) and saved.device_mesh.get_coordinate() == param.device_mesh.get_coordinate():
            value = saved.to_local()
        else:
            raise ValueError(f"{key!r} of {member.name} is another rank's part of a DTensor. Load each rank's own.")
    elif is_dtensor(param) and value.shape == param.shape:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None).to_local()
    if value.shape != member.shape:
        raise ValueError(
            f"The state dict's {key!r} for {member.name} has shape {tuple(value.shape)}, but the parameter has "
            f"shape {tuple(member.shape)}. {_CURE}"
        )
    return value.to_dense()
