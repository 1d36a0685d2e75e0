"""Building an optimizer, and adding a group to it. Neither changes a weight until all ranks have accepted it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from zerorng import _ops
from zerorng._compat.tensors import local_tensor
from zerorng._engine.hooks import GradHooks
from zerorng._engine.registry import engine_for
from zerorng._errors import RankMismatchError
from zerorng._grads.comms import Channels, Comms, Traffic
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.params import PARTIAL, SPLIT, ParamTable
from zerorng._messages import inform, warn
from zerorng._protocol.requests import Barrier
from zerorng.comm._bounded import Collectives
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.differences import all_or_none
from zerorng.comm._control.registry import default_timeout_s, open_channel
from zerorng.comm._limits import default_chunk_bytes, parse_timeout
from zerorng.comm._state_server import state_server
from zerorng.comm._streams import side_stream
from zerorng.comm._transports.choice import choose_transport
from zerorng.optim import _drift, _param_groups, _topology, _validation
from zerorng.optim._classes import state_format_of
from zerorng.optim._gather import ParamGather
from zerorng.optim._options import Options
from zerorng.optim._param_groups import Group, check_group
from zerorng.optim._runtime import Config, Parts, Runtime
from zerorng.optim._state import Entries, ShardedState
from zerorng.optim._takeover import BUILD, take_over
from zerorng.optim._updaters.fused import FusedUpdater
from zerorng.optim._updaters.torch_updater import TorchUpdater
from zerorng.rng import _hooks as rng_hooks

_ADD = "optimizer.add_param_group()"


def build(read_groups: Callable[[], list[Group]], kind: type, defaults: Group, given: dict[str, Any]) -> Runtime:
    """The runtime of the optimizer class `kind`, with zerorng's `given` options. Collective."""
    groups: list[Group] = []
    new: ParamTable = ()
    refusal = timeout_s = options = None
    try:
        groups = read_groups()
        timeout_s = parse_timeout(given["timeout"])
    except (TypeError, ValueError) as error:
        refusal = error  # The other ranks must hear of it first.
    channels = _connect(groups, given["process_group"], timeout_s)
    data, engine = channels.data, engine_for(channels.data)

    with all_or_none(lambda facts: _vote(BUILD, facts, channels, options, new)) as facts:
        if refusal is not None:
            raise refusal
        options = Options.parse(given)
        torch_updater = TorchUpdater(kind, defaults, state_format_of(kind, options.partition, defaults))
        device = next((local_tensor(param).device for group in groups for param in group["params"]), None)
        if device is None:
            raise ValueError("The optimizer got no parameters. Pass model.parameters(), or groups that hold some.")
        chunk_bytes = options.max_chunk_bytes or default_chunk_bytes(device)
        check_group({"lr": defaults.get("lr")}, "the optimizer's arguments", {})
        facts |= {"the class": kind.__name__} | dataclasses.asdict(options)
        new, first_entries = _validate(groups, 0, (), torch_updater, data, chunk_bytes, facts)

    transport, reason = choose_transport(options.transport, data, device, chunk_bytes)
    inform(f"Transport: {transport.name}, because {reason}.")
    movers = transport, side_stream(device), Traffic(data.group_rank)
    comms = Comms(channels.topology, data, channels.tensor, channels.model, device, chunk_bytes, *movers)
    lifecycle, rule = Lifecycle(), _ops.rule_for(kind)
    hooks = GradHooks(engine, comms, lifecycle)
    updater = torch_updater if rule is None else FusedUpdater(rule, torch_updater, device)
    parts = Parts(engine, comms, hooks, hooks.grads, ParamGather(comms), torch_updater, updater, state_server(data))
    config = Config(kind.__name__, options, channels.topology, chunk_bytes, reason)
    runtime = Runtime(config, groups, ShardedState(updater.format, device, lifecycle), lifecycle, parts)

    _register(runtime, new, first_entries)
    engine.register(parts.grads)
    parts.server.serve(parts.grads.optimizer_id, {"state": runtime.state.snapshot}, data.timeout_s)
    _start_randomness(options.seed, channels)
    engine.barrier(Barrier(BUILD), data)  # Averages any gradients that the parameters came with.
    return runtime


def add_group(runtime: Runtime, append: Callable[[], None]) -> None:
    """Take on the group that `append` adds to `param_groups`, or remove it again if any rank refuses."""
    parts, groups, config = runtime.parts(), runtime.param_groups, runtime.config
    first, data = len(groups), parts.comms.data
    new: ParamTable = ()
    try:
        with all_or_none(lambda facts: _vote(_ADD, facts, parts.comms, config.options, new)) as facts:
            append()
            earlier, updater = parts.grads.params, parts.torch_updater
            new, first_entries = _validate(groups[first:], first, earlier, updater, data, config.chunk_bytes, facts)
    except BaseException:
        del groups[first:]
        parts.torch_updater.truncate(first, len(parts.grads.params))
        raise
    _register(runtime, new, first_entries)
    parts.engine.barrier(Barrier(_ADD), data)


def _connect(groups: list[Group], process_group: Any, timeout_s: float | None) -> Channels:
    tensors = [param for group in groups for param in group["params"]]
    marked = any(group.get("tensor_parallel") in (SPLIT, PARTIAL) for group in groups)
    topology = _topology.resolve(tensors, marked, process_group, timeout_s)
    timeout_s = timeout_s or default_timeout_s(process_group)
    data = open_channel(topology.data, timeout_s=timeout_s)
    sets = topology.model, topology.tensor
    model, tensor = (open_channel(ranks, "model", timeout_s) if len(ranks) > 1 else None for ranks in sets)
    return Channels(topology, data, tensor, model)


def _validate(
    groups: list[Group], first: int, earlier: ParamTable, updater: TorchUpdater, data: Channel, limit: int, facts: Group
) -> tuple[ParamTable, Entries]:
    """Check groups from number `first` on, and add to `facts`. Returns their parameters, and those' first state."""
    new = _validation.shard_params(groups, first, earlier, data, updater.format.whole_tensors)
    _validation.check_fit(new, limit, data.size, updater.format.whole_tensors)
    first_entries = updater.add(groups, new)
    for number, group in enumerate(groups, first):
        check_group(group, f"group {number}", updater.defaults)
    facts |= _validation.describe(new) | _param_groups.hyperparameters(groups, updater.defaults)
    return new, first_entries


def _vote(call: str, facts: dict[str, Any], channels: Channels, options: Options | None, new: ParamTable) -> None:
    """Raise if any rank of any replica has refused, or if ranks differ in what they must share."""
    problem = channels.first_in_model(facts.get("error"), call)
    if problem is None and channels.model is not None:
        shared = {name: getattr(options, name) for name in ("max_grad_norm", "nonfinite", "check_every", "seed")}
        try:
            channels.model.require_equal(shared, call, "Give every part of the model the same.")
        except RankMismatchError as error:
            problem = str(error)
        else:
            # Only the first replica's weights count: they are about to replace the others'.
            if channels.tensor is not None and channels.data.group_rank == 0:
                problem = _drift.tensor_group_problem(new, channels.tensor)
            problem = channels.first_in_model(problem, call)
    engine_for(channels.data).barrier(Barrier(call, facts if problem is None else {"error": problem}), channels.data)


def _register(runtime: Runtime, new: ParamTable, first_entries: Entries) -> None:
    parts, tensors = runtime.parts(), [param.tensor for param in new]
    take_over(tensors, parts.grads, parts.engine)
    with runtime.state.changing(parts.comms.data, "the copy of the first replica's weights"):
        Collectives(parts.comms.data, parts.comms.chunk_bytes).broadcast(tensors, 0)
        parts.hooks.attach(new)
        parts.gather.extend(new)
        runtime.state.extend(new, first_entries)


def _start_randomness(seed: int | None, channels: Channels) -> None:
    rng_hooks.optimizer_built(seed, channels.topology.layout)
    states = channels.data.distinct(None if rng_hooks.is_seeded() else rng_hooks.fingerprint(), BUILD)
    if any(state and count > 1 for state, _, count in states):
        _warn_of_equal_masks()


@functools.cache  # once a process
def _warn_of_equal_masks() -> None:
    warn(
        "Replicas hold equal random states, so their dropout masks will be equal. Call "
        "zerorng.init(seed=...) before building the model, or pass seed= to the optimizer."
    )
