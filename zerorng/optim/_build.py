"""Building an optimizer, and adding a group or a model to it. No weight changes until all ranks have accepted it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from zerorng import _ops
from zerorng._compat import ctrl_c
from zerorng._compat.tensors import local_tensor
from zerorng._engine.hooks import GradHooks
from zerorng._engine.registry import engine_for
from zerorng._grads.comms import Channels, Comms, Traffic
from zerorng._grads.lifecycle import Lifecycle
from zerorng._grads.params import PARTIAL, SPLIT, ParamTable
from zerorng._messages import inform, warn, warn_once
from zerorng._ops import fast_paths
from zerorng.comm._bounded import Collectives
from zerorng.comm._control.registry import default_timeout_s, open_channel, regroup_after_errors
from zerorng.comm._limits import default_chunk_bytes, parse_timeout
from zerorng.comm._state_server import state_server
from zerorng.comm._streams import side_stream
from zerorng.comm._transports.base import Alone
from zerorng.comm._transports.choice import choose_transport
from zerorng.comm._transports.process_group import ProcessGroupTransport
from zerorng.optim import _replica, _resizing, _topology
from zerorng.optim._admission import Admission
from zerorng.optim._classes import is_foreign, state_format_of
from zerorng.optim._device_scale import Scales
from zerorng.optim._foreign.choice import Choice, Origin
from zerorng.optim._gather import ParamGather
from zerorng.optim._model import Model
from zerorng.optim._options import TENSORS, Options
from zerorng.optim._param_groups import Group, check_group
from zerorng.optim._plain_steps import follow_plain_steps
from zerorng.optim._replica import Replica, unheld
from zerorng.optim._runtime import Config, Parts, Runtime
from zerorng.optim._state import Entries, ShardedState
from zerorng.optim._state_format import StateFormat
from zerorng.optim._takeover import BUILD, average_first_gradients, take_over
from zerorng.optim._updaters.base import Updater
from zerorng.optim._updaters.foreign import ClassUpdater, ForeignUpdater
from zerorng.optim._updaters.fused import FusedUpdater
from zerorng.optim._updaters.offload import Offload, require_accelerator
from zerorng.optim._updaters.torch_updater import TorchUpdater
from zerorng.optim._watch import Watch, find_models
from zerorng.rng import _hooks as rng_hooks

_ADD, _SHARD = "optimizer.add_param_group()", "zerorng.shard()"


def build(read_groups: Callable[[], list[Group]], origin: Origin, given: dict[str, Any]) -> Runtime:
    """The runtime of an optimizer of `origin`'s class, with zerorng's `given` options. Collective."""
    groups: list[Group] = []
    kind, refusal, timeout_s, model = origin.kind, None, None, None
    try:
        groups = read_groups()
        if is_foreign(kind, given["partition"]) and _tensors_of(groups):
            origin = origin.built_on(groups)
            groups = list(cast(torch.optim.Optimizer, origin.optimizer).param_groups)
        timeout_s = parse_timeout(given["timeout"])
        model = Model.parse(given["model"], given["broadcast_buffers"])
    except Exception as error:
        refusal = error  # The other ranks must hear of it first.
    known, tensors = model or Model(), _tensors_of(groups)
    channels = _connect(groups, known, given["process_group"], timeout_s)
    data, engine = channels.data, engine_for(channels.data)

    admission = Admission(BUILD, engine, channels)
    with admission.vote() as facts:
        if refusal is not None:
            raise refusal
        options = Options.parse(given)
        if options.overlap_gather and model is None:
            raise ValueError("overlap_gather=True needs the model whose forward pass it overlaps. Pass model= too.")
        if not tensors:
            raise ValueError("The optimizer got no parameters. Pass model.parameters(), or groups that hold some.")
        torch_updater = _class_updater(origin, groups, options, channels)
        device = local_tensor(tensors[0]).device
        if options.offload:
            require_accelerator(device)
        chunk_bytes = options.max_chunk_bytes or default_chunk_bytes(device)
        check_group({"lr": (origin.arguments or {}).get("lr")}, "the optimizer's arguments", {})
        facts |= {"the class": kind.__name__, "model=": "absent" if model is None else "given"}
        facts["partition"] = torch_updater.format.partition
        facts[fast_paths.VARIABLE] = sorted(set(fast_paths.NAMES) - fast_paths.enabled())
    found = _find_unnamed(tensors, known, channels)
    admission.match(groups, [known, *found])
    new, first_entries = admission.admit(groups, 0, (), torch_updater, chunk_bytes, known)
    admission.require_same(options)
    if model is not None:
        _admit_model(admission, model, tensors)

    transport, reason = choose_transport(options.transport, data, device, chunk_bytes, stages_chunks=options.offload)
    if device.type != "cpu" and channels.topology.layout.world_size > 1:
        ctrl_c.listen()
    inform(f"Transport: {transport.name}, because {reason}.")
    movers = transport, side_stream(device), Traffic(data.group_rank)
    fast = _fast_paths(device, transport.name, torch_updater.format)
    sets = channels.topology, data, channels.tensor, channels.model
    comms = Comms(*sets, device, chunk_bytes, *movers, fast, options.offload)
    lifecycle, rule = Lifecycle(), _ops.rule_for(kind)
    hooks = GradHooks(engine, comms, lifecycle)
    offload = Offload(comms) if options.offload else None
    updater: Updater = torch_updater if rule is None else FusedUpdater(rule, torch_updater, device, offload)
    gather = ParamGather(comms, everywhere=updater.format.everywhere, overlaps=options.overlap_gather)
    replica, watch = Replica(engine, hooks.grads), Watch(found, model, tensors, channels)
    scales = Scales(comms, options.max_grad_norm, waits=rule is None or options.offload or options.nonfinite == "raise")
    steppers = gather, torch_updater, updater, scales
    parts = Parts(engine, comms, hooks, hooks.grads, *steppers, state_server(data), replica, watch)
    config = Config(kind.__name__, options, channels.topology, chunk_bytes, reason)
    runtime = Runtime(config, groups, ShardedState(updater.format, device, lifecycle, scales.hear), lifecycle, parts)

    try:
        _register(runtime, new, first_entries)
        engine.register(parts.grads)
        parts.server.serve(parts.grads.optimizer_id, runtime.state.answerers(), data.timeout_s)
        replica.add(known)
        if data.size > 1:
            follow_plain_steps()
        _resizing.follow_at_first_gradient(runtime)
        _start_randomness(options.seed, channels)
        average_first_gradients(new, parts.grads, engine, BUILD)
    except BaseException:
        runtime.finalize()
        raise
    return runtime


def add_group(runtime: Runtime, append: Callable[[], None]) -> None:
    """Take on the group that `append` adds to `param_groups`, or remove it again if any rank refuses."""
    parts, groups, config = _resizing.follow(runtime).parts(), runtime.param_groups, runtime.config
    first, admission = len(groups), Admission(_ADD, parts.engine, parts.comms)
    earlier, model = parts.grads.params, parts.replica.model
    try:
        with admission.vote():
            append()
        added = groups[first:]
        admission.match(added, [model, *_find_unnamed(_tensors_of(added), model, parts.comms)])
        new, first_entries = admission.admit(added, first, earlier, parts.torch_updater, config.chunk_bytes, model)
    except BaseException:
        del groups[first:]
        parts.torch_updater.truncate(first, len(parts.grads.params))
        raise
    _register(runtime, new, first_entries)
    average_first_gradients(new, parts.grads, parts.engine, _ADD)


def add_model(runtime: Runtime, given: Any, broadcast_buffers: Any) -> None:
    """Take on the modules that the optimizer does not know yet. Collective, unless there are none."""
    if (model := Model.parse(given, broadcast_buffers)) is None:
        return
    parts = runtime.parts()
    if not model.members:
        parts.watch.stop()
        return
    model = model.beyond(parts.replica.model)
    if model.members or parts.replica.has_new_parameters():
        admission = Admission(_SHARD, parts.engine, parts.comms)
        with admission.vote():
            _require_same_split(model, parts.comms)
        _admit_model(admission, Model(parts.replica.model.members + model.members), _tensors_of(runtime.param_groups))
        parts.replica.add(model)


def _class_updater(origin: Origin, groups: list[Group], options: Options, channels: Channels) -> ClassUpdater:
    partition, rule = options.partition, _ops.rule_for(origin.kind)
    if rule is None and (options.offload or options.state_bits != 32):
        asked = "offload=True" if options.offload else f"state_bits={options.state_bits}"
        raise ValueError(f"{asked} is for torch's Adam, AdamW and SGD, and not {origin.kind.__name__}. Leave it out.")
    if origin.optimizer is None:
        kept = {"rule": rule, "bits": options.state_bits, "offloads": options.offload}
        format = dataclasses.replace(state_format_of(origin.kind, partition), **kept)  # type: ignore[arg-type]
        return TorchUpdater(origin.kind, origin.arguments or {}, format)
    choice = Choice(origin, groups, partition, has_tensor_group=channels.tensor is not None)
    name, found = origin.kind.__name__, choice.finding
    if partition is None:
        inform(
            f'{name} runs with partition="{found.partition}"' + (f", because {found.reason}." if found.reason else ".")
        )
    # A copy of an optimizer that came with state has none, which may be all that the trial has shown.
    if partition is None and found.failure is not None and not origin.optimizer.state:
        warn(
            f"{name} could not be tried, because {found.reason}. Every rank keeps its whole state, and its step may "
            'fail too: it gets averaged gradients with no graph. If it works, pass partition="none".'
        )
    if found.save_problem:
        warn(f"A run with this {name} may not be resumable: {found.save_problem}. Try a save and a load early.")
    return ForeignUpdater(origin.optimizer, choice, channels.data)


def _fast_paths(device: torch.device, transport: str, format: StateFormat) -> frozenset[str]:
    """Those that are turned on, and that this optimizer has a use for."""
    is_accelerator, has_group = device.type != "cpu", transport == ProcessGroupTransport.name
    uses = {fast_paths.DEVICE_NORM: is_accelerator, fast_paths.RELAY: has_group and format.partition == TENSORS}
    uses[fast_paths.RUN_AHEAD] = has_group and is_accelerator
    # On the CPU it would save nothing: glibc's heap grows by more than it frees.
    uses[fast_paths.TRANSIENT] = is_accelerator and transport == Alone.name and not format.offloads
    return frozenset(name for name in fast_paths.enabled() if uses.get(name))


def _tensors_of(groups: list[Group]) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]


def _find_unnamed(tensors: list[torch.Tensor], model: Model, channels: Channels) -> list[Model]:
    """The modules around the parameters that `model` lacks, if there is any rank to compare them with."""
    names = model.names()
    has_peers = channels.data.size > 1 or channels.tensor is not None
    return find_models(tensor for tensor in tensors if has_peers and id(tensor) not in names)


def _admit_model(admission: Admission, model: Model, own: list[torch.Tensor]) -> None:
    """An earlier vote has settled which other optimizers the ranks still have."""
    if admission.channels.data.size == 1:
        return
    with admission.vote() as facts:
        facts |= _replica.describe(model, own)
    taken = set(map(id, own))
    ignored = [name for name, param in model.parameters(ignored=True).items() if id(param) in taken]
    if ignored:
        warn(
            f"DDP is told to ignore {ignored[0]!r}, but this optimizer holds it, so it is copied from the first "
            "replica and its gradient is averaged. To keep one on each rank, give it to a plain torch optimizer."
        )


def _require_same_split(model: Model, channels: Channels) -> None:
    split = [name for name, param in unheld(model.parameters()).items() if local_tensor(param).shape != param.shape]
    if split and channels.tensor is None:
        raise ValueError(
            f"The model's {split[0]!r} is split over ranks that the optimizer was built to take for replicas. "
            "Give model= when the optimizer is built."
        )


def _connect(groups: list[Group], known: Model, process_group: Any, timeout_s: float | None) -> Channels:
    tensors = _tensors_of(groups) + list(unheld(known.parameters()).values())
    marked = any(group.get("tensor_parallel") in (SPLIT, PARTIAL) for group in groups)
    is_group = isinstance(process_group, dist.ProcessGroup)
    regroup_after_errors(dist.get_process_group_ranks(process_group) if is_group else None, timeout_s)
    topology = _topology.resolve(tensors, marked, process_group, timeout_s)
    timeout_s = timeout_s or default_timeout_s(process_group)
    data = open_channel(topology.data, timeout_s=timeout_s)
    sets = topology.model, topology.tensor
    model, tensor = (open_channel(ranks, "model", timeout_s) if len(ranks) > 1 else None for ranks in sets)
    return Channels(topology, data, tensor, model)


def _register(runtime: Runtime, new: ParamTable, first_entries: Entries) -> None:
    parts, tensors = runtime.parts(), [param.tensor for param in new]
    take_over(tensors, parts.grads, parts.engine)
    with runtime.state.changes.making(parts.comms.data, "the copy of the first replica's weights"):
        broadcast = partial(Collectives(parts.comms.data, parts.comms.chunk_bytes).broadcast, source=0)
        broadcast(tensors)
        if isinstance(parts.updater, ForeignUpdater):
            first_entries = parts.updater.take_state(new, runtime.state, broadcast)
        parts.hooks.attach(new)
        parts.gather.extend(new)
        runtime.state.extend(new, first_entries)
    runtime.state.hand_over()


def _start_randomness(seed: int | None, channels: Channels) -> None:
    rng_hooks.optimizer_built(seed, channels.topology.layout)
    states = channels.data.distinct(None if rng_hooks.is_seeded() else rng_hooks.fingerprint(), BUILD)
    if any(state and count > 1 for state, _, count in states):
        warn_once(
            "Replicas hold equal random states, so their dropout masks will be equal. Call "
            "zerorng.init(seed=...) before building the model, or pass seed= to the optimizer."
        )
