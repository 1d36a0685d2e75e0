"""The whole state in torch's own format: putting it together from the ranks' shards, and cutting it up again."""

import copy
from typing import Any

import torch

from zerorng._compat.callers import distributed_checkpoint_options
from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._grads.lifecycle import Status
from zerorng._grads.params import ParamTable, ShardedParam
from zerorng._ops import compact
from zerorng._protocol.requests import Barrier
from zerorng.comm._control.differences import all_or_none
from zerorng.optim import _class_state
from zerorng.optim._param_groups import Group, check_group, numbered
from zerorng.optim._runtime import Runtime
from zerorng.optim._state import copy_of
from zerorng.optim._state_fetch import PeerShards
from zerorng.optim._state_format import MASTER, StateFormat
from zerorng.optim._state_keys import KEPT, is_kept
from zerorng.optim._state_shard import StateShard
from zerorng.rng import _hooks as rng_hooks

SEED, CLOCK, DATA = "rng_seed", "rng_clock", "rng_data"  # in the first group
_LOAD = "optimizer.load_state_dict()"
_CURE = "Load it into an optimizer of the same class, on the same model, with the same groups."


def gather(runtime: Runtime) -> dict[str, Any]:
    """A copy of the whole state, on the CPU. Peers answer from a thread, so they need not make this call."""
    data, own = runtime.parts(Status.DETACHED).comms.data, runtime.state
    states: dict[int, dict[str, Any]] = {}
    kept: dict[int, dict[str, Any]] = {}
    own_shards, extras = _class_state.export(runtime)
    for peer, shards in PeerShards(runtime, own_shards).in_order():
        for param, shard in zip(own.params, shards, strict=True):
            if shard.whole or shard.sharded:
                _fill(states.setdefault(param.index, {}), param, shard, peer)
            if shard.kept:  # The first holder's values win over this rank's.
                found, is_leaders = kept.get(param.index, {}), peer != data.group_rank or param.leads
                kept[param.index] = found | shard.kept if is_leaders else shard.kept | found
    _widen_remainders(own.params, states)
    if distributed_checkpoint_options() is not None:
        _add_blanks(runtime, states)

    groups = groups_to_save(runtime)
    if (seed_and_clock := rng_hooks.seed_and_clock()) is not None:
        groups[0][SEED], groups[0][CLOCK] = seed_and_clock
    if (courses := rng_hooks.data_courses()) and distributed_checkpoint_options() is None:
        groups[0][DATA] = courses
    state = {}
    for index in sorted(states | kept):
        param, values = own.params[index], states.get(index, {})
        state[index] = {
            key: param.as_param(value).cpu() if own.format.is_sharded(key, value) else value
            for key, value in values.items()
        } | {key: _cpu_copy(value) for key, value in kept.get(index, {}).items()}
    own.copies.watch({own.params[index].name: values for index, values in state.items()})
    return _class_state.to_state_dict({"state": state, "param_groups": groups}, own.format.packages, extras)


def groups_to_save(runtime: Runtime) -> list[Group]:
    """A copy of the groups, with numbers for parameters, and a list of the program's own keys if it has any."""
    groups = numbered(runtime.param_groups)
    if (kept := runtime.state.kept_keys()) is not None:
        groups[0][KEPT] = kept
    return groups


def _cpu_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def _fill(values: dict[str, Any], param: ShardedParam, shard: StateShard, group_rank: int) -> None:
    for key, value in shard.whole.items():
        if key not in values:
            values[key] = _cpu_copy(value)
    start, stop = param.element_range(group_rank)
    for key, tensor in shard.sharded.items():
        if key not in values:
            values[key] = torch.zeros(param.shape, dtype=tensor.dtype, device="cpu")
        values[key].view(-1)[start:stop] = tensor


def _widen_remainders(params: ParamTable, states: dict[int, dict[str, Any]]) -> None:
    """A state dict has FP32 masters, since other loaders would convert an integer, unless the weights are put away."""
    for index, values in states.items():
        if MASTER in values and not (remainder := values[MASTER]).is_floating_point():
            weight = local_tensor(params[index].tensor).detach()
            if weight.shape == remainder.shape and not weight.is_meta and weight.untyped_storage().nbytes():
                weight = weight.to("cpu", params[index].dtype).contiguous()
                values[MASTER] = compact.with_remainder(weight, remainder) if weight.any() else remainder


def _add_blanks(runtime: Runtime, states: dict[int, dict[str, Any]]) -> None:
    """torch.distributed.checkpoint loads into the tensors of a fresh state dict, so all of them must be there."""
    updater = runtime.parts(Status.DETACHED).torch_updater
    for index, param in enumerate(runtime.state.params):
        if param.tensor.requires_grad:
            values = states.get(index) or updater.blank_state(param, runtime.param_groups[param.group_index])
            if param.state_bits != 32:
                values.setdefault("step", torch.zeros((), dtype=torch.float32, device="cpu"))
            if param.needs_master and MASTER not in values:
                values[MASTER] = local_tensor(param.tensor).detach().to("cpu", torch.float32).contiguous()
            states[index] = values


def load(runtime: Runtime, state_dict: dict[str, Any]) -> None:
    """Take this rank's shards of a whole state. All ranks check theirs before any changes."""
    parts, params = runtime.parts(Status.DETACHED), runtime.state.params
    with all_or_none(lambda facts: parts.engine.barrier(Barrier(_LOAD, facts), parts.comms.data)) as facts:
        state_dict = _class_state.from_state_dict(runtime, state_dict)
        if not isinstance(state_dict, dict) or not {"state", "param_groups"} <= state_dict.keys():
            found = list(state_dict)[:5] if isinstance(state_dict, dict) else type(state_dict).__name__
            raise ValueError(f'This is no optimizer\'s state dict: it has {found}, not "state" and "param_groups".')
        saved_groups = state_dict["param_groups"]
        groups = groups_to_load(runtime, saved_groups)
        ids = [saved_id for group in saved_groups for saved_id in group["params"]]
        if unknown := state_dict["state"].keys() - set(ids):
            raise ValueError(
                f"The state dict has state for {list(unknown)[:5]}, which none of its groups lists. {_CURE}"
            )
        states = [state_dict["state"].get(saved_id, {}) for saved_id in ids]
        may_be_blank = distributed_checkpoint_options() is not None
        pairs = list(zip(params, states, strict=True))
        listed = saved_groups[0].get(KEPT)
        shards = [_cut(runtime.state.format, param, values, listed, may_be_blank) for param, values in pairs]
        groups, shards = _class_state.unpacked(runtime, groups, shards)
        seed, clock = saved_groups[0].get(SEED), saved_groups[0].get(CLOCK)
        if seed is not None:
            rng_hooks.check_seed(seed)
            if not isinstance(clock, int) or clock < 0:
                raise ValueError(f"The state dict has {CLOCK}={clock!r}. Remove {SEED} and {CLOCK} to load it without.")
        facts["the seed and clock"] = [seed, clock]
        facts |= {param.name: _summary(values) for param, values in pairs}
    install(runtime, groups, shards)
    if seed is not None:
        is_blank = not any(values and values.get("step", 1) for values in states)
        is_resume = rng_hooks.load_seed_and_clock(seed, clock, runtime.config.topology.layout, is_blank=is_blank)
        if is_resume and DATA in saved_groups[0]:
            rng_hooks.load_data_courses(saved_groups[0][DATA])


def groups_to_load(runtime: Runtime, saved: list[Group]) -> list[Group]:
    """The groups that loading `saved` would give. It raises if they don't fit, and changes nothing."""
    groups, class_name = runtime.param_groups, runtime.config.class_name
    defaults = runtime.parts(Status.DETACHED).torch_updater.defaults
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"The saved optimizer has groups of {saved_sizes} parameters, but this one has {sizes}. "
            "Build it with the same groups, and repeat any add_param_group() before loading."
        )
    # These describe how this process runs, or are no hyperparameters.
    ours = ("params", "tensor_parallel", "fused", "foreach", "capturable", "state_bits", SEED, CLOCK, DATA, KEPT)
    merged = []
    for number, (group, loaded) in enumerate(zip(groups, saved, strict=True)):
        if missing := [key for key in ("lr", "betas", "momentum", "eps") if key in group and key not in loaded]:
            raise ValueError(f"Saved group {number} lacks {missing}, so it is not {class_name}'s. Use its class.")
        merged.append(
            _class_state.without_counters(runtime, group)
            | {key: copy.deepcopy(value) for key, value in loaded.items() if key not in ours}
        )
        if class_name == "AdamW" and "decoupled_weight_decay" in group:
            merged[-1]["decoupled_weight_decay"] = True
        check_group(merged[-1], f"saved group {number}", defaults)
        if problem := runtime.state.format.group_problem(merged[-1], f"saved group {number}", defaults):
            raise ValueError(problem)
    return merged


def install(runtime: Runtime, groups: list[Group], shards: list[StateShard]) -> None:
    """Replace the groups' values and this rank's state. All ranks must have agreed to."""
    parts = runtime.parts(Status.DETACHED)

    def write() -> None:
        for group, values in zip(runtime.param_groups, groups, strict=True):
            group.update(values)
        parts.updater.reset()
        runtime.state.replace(shards)
        _class_state.finish_loading(runtime, groups)
        runtime.state.keep(shards)  # Afterwards, or the class would convert them on their owners alone.

    runtime.state.changes.make(parts.comms.data, "loading the optimizer's state", lambda: write, parts.updater.reset)
    runtime.state.hand_over()
    runtime.history.forget_skips()


def _summary(values: dict[str, Any]) -> str:
    return f"{sorted(values)} at step {float(values.get('step', 0)):g}"


def _cut(
    format: StateFormat, param: ShardedParam, values: dict[str, Any], listed: list[Any] | None, may_be_blank: bool
) -> StateShard:
    shard, (start, stop) = StateShard(), param.element_range()
    is_blank = (("step" in values and not format.packages) or may_be_blank) and _is_blank(values)
    for key, value in values.items():
        if is_kept(format, key, listed):
            is_spread = is_dtensor(param.tensor) and getattr(value, "shape", None) == param.tensor.shape
            shard.kept[key] = copy_of(param.as_param(_local_part(param, key, value)) if is_spread else value)
        elif is_blank:
            if format.is_sharded(key, value):
                _local_part(param, key, value)
        elif format.is_sharded(key, value):
            shard.sharded[key] = _local_part(param, key, value).detach().reshape(-1)[start:stop].clone()
        else:
            shard.whole[key] = copy_of(value) if param.holds_state else value
    return shard


def _is_blank(values: dict[str, Any]) -> bool:
    """Whether this is what `_add_blanks` makes for a parameter that has not been stepped."""
    others = [local_tensor(values[key]) for key in sorted(values, key="step".__ne__) if key != MASTER]
    return not any(v.any() if isinstance(v, torch.Tensor) else v for v in others)


def _local_part(param: ShardedParam, key: str, value: torch.Tensor) -> torch.Tensor:
    """The part of a saved tensor that goes with this rank's part of a tensor-parallel parameter."""
    tensor: Any = param.tensor
    if is_dtensor(value):
        saved: Any = value
        if is_dtensor(tensor) and saved.device_mesh.get_coordinate() == tensor.device_mesh.get_coordinate():
            value = saved.to_local()
        else:
            raise ValueError(f"{key!r} of {param.name} is another rank's part of a DTensor. Load each rank's own.")
    elif is_dtensor(tensor) and value.shape == tensor.shape:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None).to_local()
    if value.shape != param.shape:
        raise ValueError(
            f"The state dict's {key!r} for {param.name} has shape {tuple(value.shape)}, but the parameter has "
            f"shape {tuple(param.shape)}. {_CURE}"
        )
    return value.to_dense()
