"""Starting a job: the process group, the mesh, the device and the seed."""

from __future__ import annotations

import itertools
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist

from zerorng import _layout, rng
from zerorng._compat.tensors import local_tensor
from zerorng._engine.registry import catch_up
from zerorng._layout import Layout
from zerorng._messages import inform, warn
from zerorng.comm._bounded import Collectives
from zerorng.comm._control.channel import Channel
from zerorng.comm._control.differences import all_or_none
from zerorng.comm._control.registry import open_channel, regroup_after_errors, set_default_timeout, world_channel
from zerorng.comm._devices import device_index, warn_if_shared
from zerorng.comm._launch import join_launch
from zerorng.comm._limits import default_chunk_bytes, parse_chunk_bytes, parse_timeout
from zerorng.optim import _topology
from zerorng.rng import _hooks as rng_hooks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def init(
    seed: int | None = None,
    *,
    tensor_parallel: int = 1,
    mesh: DeviceMesh | None = None,
    device: torch.device | str | None = None,
    deterministic: bool = False,
    timeout: float | timedelta | None = None,
    draws: Literal["same", "different"] | None = None,
    keep_seed: bool = False,
) -> Layout:
    """Join the job, and seed Python, NumPy and torch. Every rank calls it, before building the model.

    It uses the process group that exists, else starts one among the launcher's processes, else runs alone.

    Args:
        seed: From 0 to 2**64 - 1, equal on all ranks. With None, the first rank's `torch.manual_seed` counts if it
            has called that. Otherwise one is drawn. Either is logged.
        tensor_parallel: How many neighbouring ranks form a tensor group. The mesh is then ("dp", "tp").
        mesh: Instead of that, a DeviceMesh with dimensions named from "dp", "sp", "pp" and "tp".
        device: By default this rank's accelerator, if there is one, or else the CPU.
        deterministic: Call `rng.set_deterministic()`, which also pins the threads of each rank.
        timeout: The longest wait for a peer, in seconds or as a timedelta: the default for all of zerorng's waits, and
            the timeout of a process group that is started here.
        draws: What the script expects of torch's CPU generator, Python's and NumPy's. "same", for a script that gave
            all ranks one seed: they are equal on all replicas, except inside a module's forward pass, a micro-batch, a
            fork or a loader's worker. "different", for one that used `seed + rank`: they differ from here on. With
            None they are equal until the first optimizer is built, and then differ.
        keep_seed: Loading a checkpoint or an optimizer's state of another seed leaves the random state alone, for a
            new run from old weights. One of this seed resumes as usual.
    """
    if deterministic:
        rng.set_deterministic()  # First, because some of it works only before CUDA starts.
    chosen = _choose_device(device, mesh)
    timeout_s = parse_timeout(timeout)
    join_launch(chosen, timeout_s, is_asked=True)
    set_default_timeout(timeout_s)
    regroup_after_errors()
    seed, is_given = _agree(seed, tensor_parallel, mesh, deterministic, draws, keep_seed)
    is_named = device is not None and torch.device(device).index is not None
    warn_if_shared(world_channel(), None if is_named else chosen, "zerorng.init()")

    rank, size = _layout.world()
    if mesh is None and dist.is_initialized():
        from torch.distributed.device_mesh import init_device_mesh

        shape = {"dp": size // tensor_parallel} | ({"tp": tensor_parallel} if tensor_parallel > 1 else {})
        mesh = init_device_mesh(chosen.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        # A rank that went on to its end would fail a peer that is still connecting to it in one of the mesh's groups.
        world_channel().reduce(None, any, "zerorng.init()")
    layout = Layout(rank, size, chosen) if mesh is None else _layout.from_mesh(mesh, chosen)
    _layout.install(layout)
    rng_hooks.start(seed, layout, draws=draws, is_given=is_given, keep_seed=keep_seed)
    return layout


def broadcast_module(
    module: torch.nn.Module,
    *,
    buffers_only: bool = False,
    process_group: dist.ProcessGroup | None = None,
    max_chunk_bytes: int | str | None = None,
) -> None:
    """Copy the first replica's parameters and buffers to the other replicas. Every rank must call it.

    An optimizer does this for its own parameters when it is built. This is for the rest: frozen layers that it does
    not hold, and buffers such as BatchNorm's, which differ between replicas once they train.
    """
    params = {} if buffers_only else dict(module.named_parameters())
    tensors = dict(itertools.chain(params.items(), module.named_buffers()))
    channel = open_channel(_topology.resolve(list(module.parameters()), False, process_group, None).data)
    device = next((local_tensor(tensor).device for tensor in tensors.values()), torch.device("cpu"))
    limit = default_chunk_bytes(device) if max_chunk_bytes is None else parse_chunk_bytes(max_chunk_bytes)
    facts = {name: f"{tensor.dtype} {tuple(local_tensor(tensor).shape)}" for name, tensor in tensors.items()}
    what = "zerorng.broadcast_module()"
    catch_up(what, channel.ranks)
    channel.require_equal(
        {"max_chunk_bytes": limit, "order": list(facts)} | facts, what, "Build the same model on all."
    )
    Collectives(channel, limit).broadcast(tensors.values(), 0)


def _choose_device(device: torch.device | str | None, mesh: DeviceMesh | None) -> torch.device:
    if device is None:
        found = torch.accelerator.current_accelerator(check_available=True)
        only_gloo = dist.is_initialized() and dist.get_backend() == "gloo"
        usable = found is not None and found.type != "mps" and not only_gloo
        device = mesh.device_type if mesh is not None else found.type if found and usable else "cpu"
    chosen = torch.device(device)
    if chosen.type == "cpu":
        return chosen
    if chosen.index is None:
        chosen = torch.device(chosen.type, device_index(chosen.type))
    torch.accelerator.set_device_index(chosen)
    return chosen


def _agree(
    seed: int | None, tensor_parallel: Any, mesh: Any, deterministic: bool, draws: Any, keep_seed: bool
) -> tuple[int, bool]:
    """Check the arguments on all ranks, and return the job's seed and whether the program chose it."""
    channel, what = world_channel(), "zerorng.init()"

    def compare(facts: dict[str, Any]) -> None:
        catch_up(what)
        channel.require_equal(facts, what, "Pass the same on every rank: zerorng gives each its own streams.")

    with all_or_none(compare) as facts:
        given = None if seed is None else rng_hooks.check_seed(seed)
        rng_hooks.check_draws(draws)
        if keep_seed and seed is None:
            raise ValueError("keep_seed=True has no seed to keep. Pass seed= too, or leave it out.")
        _check_shape(tensor_parallel, mesh, channel.size)
        facts |= {"seed": given, "tensor_parallel": tensor_parallel, "deterministic": bool(deterministic)}
        facts |= {"draws": draws, "keep_seed": bool(keep_seed)}
        facts["mesh"] = None if mesh is None else f"{mesh.mesh_dim_names} {mesh.mesh.tolist()}"
    return (given, True) if given is not None else _choose_seed(channel, what, draws)


def _choose_seed(channel: Channel, what: str, draws: Any) -> tuple[int, bool]:
    """The seed that the program set before `init` on the first rank, or else a new one."""
    reports = channel.reduce([rng_hooks.earlier_seed(), rng.random_seed()], _first_and_first_other, what)
    (earlier, drawn), (other, _) = reports
    if earlier is None:
        inform(f"No seed was given, so this run uses seed={drawn}.")
        return drawn, False
    inform(f"No seed was given, so this run uses seed={earlier}, which the program had set.")
    if other not in (None, earlier) and draws is None:
        warn(
            f"The ranks had different seeds, such as {earlier} and {other}, and {what} gives them all seed={earlier}, "
            'so they draw alike until an optimizer is built. If the script uses seed + rank, pass draws="different".'
        )
    return earlier, True


def _first_and_first_other(reports: list[list[Any]]) -> list[list[Any]]:
    return [reports[0], next((report for report in reports if report[0] != reports[0][0]), reports[0])]


def _check_shape(tensor_parallel: Any, mesh: Any, world_size: int) -> None:
    if isinstance(tensor_parallel, bool) or not isinstance(tensor_parallel, int) or tensor_parallel < 1:
        raise ValueError(f"tensor_parallel={tensor_parallel!r} must be a whole number of ranks, at least 1.")
    if world_size % tensor_parallel:
        raise ValueError(
            f"tensor_parallel={tensor_parallel} does not divide the world size of {world_size}. "
            f"Start a multiple of {tensor_parallel} ranks, as with torchrun --nproc-per-node {tensor_parallel}."
        )
    if mesh is None:
        return
    if not hasattr(mesh, "mesh_dim_names"):
        raise TypeError(f"mesh={mesh!r} is not a DeviceMesh. Make one with init_device_mesh().")
    if tensor_parallel != 1:
        raise ValueError(f'Both mesh and tensor_parallel={tensor_parallel} were given. Give the mesh a "tp" dimension.')
    _layout.from_mesh(mesh, torch.device("cpu"))
