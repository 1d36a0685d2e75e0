"""Which ranks share an optimizer's state, and which hold the other parts of its model."""

from typing import Any

import torch
import torch.distributed as dist

from zerorng import _layout
from zerorng._compat.tensors import is_dtensor, local_tensor, managed_by_fsdp
from zerorng._engine.registry import gather_from_world
from zerorng._grads.comms import Topology
from zerorng._layout import Layout
from zerorng.comm._launch import join_launch


def resolve(
    params: list[torch.Tensor], marked: bool, process_group: dist.ProcessGroup | None, timeout_s: float | None
) -> Topology:
    """The topology for `params`, of which some are `marked` as split or partial.

    A script that never called `init` joins its job here. If it uses tensor parallelism, all ranks compare their groups.
    """
    if managed_by_fsdp(params):
        raise ValueError("These parameters are sharded by FSDP. zerorng takes its place: remove FSDP from the model.")
    join_launch(local_tensor(params[0]).device if params else torch.device("cpu"), timeout_s, is_asked=False)
    layout = _layout.current()
    given = None if process_group is None else _ranks_of(process_group)
    spread = _tensor_group(params)
    if _layout.installed() is not None:
        return _within_layout(Topology.of(layout), given, spread, marked)
    if spread is None and marked and given is None and layout.world_size > 1:
        raise ValueError(
            'A group is marked "tensor_parallel", but zerorng does not know which ranks form a tensor group. '
            "Call zerorng.init(tensor_parallel=...) first, or pass the replicas as process_group=."
        )

    data = given or tuple(range(layout.world_size))
    tensor: tuple[int, ...] = (layout.rank,)
    if spread is not None:
        tensor, data = spread, given or _at_same_place(spread, timeout_s)
    elif marked and given is not None:
        tensor = _at_same_place(given, timeout_s)
    _require_crossing(data, tensor)
    places: dict[str, Any] = {"dp_rank": data.index(layout.rank), "dp_size": len(data)}
    places |= {"tp_rank": tensor.index(layout.rank), "tp_size": len(tensor)}
    return Topology(Layout(layout.rank, layout.world_size, layout.device, **places), data, tensor, tensor)


def _within_layout(
    whole: Topology, given: tuple[int, ...] | None, spread: tuple[int, ...] | None, marked: bool
) -> Topology:
    if spread is not None and set(spread) != set(whole.tensor):
        raise ValueError(
            f"DTensor parameters are spread over ranks {list(spread)}, but this rank's tensor group is "
            f"{list(whole.tensor)}. Call zerorng.init(tensor_parallel={len(spread)}), and parallelize over "
            'layout.mesh["tp"].'
        )
    if given is None or set(given) == set(whole.data):
        return whole
    _require_crossing(given, whole.tensor)
    if spread is None and not marked:
        return Topology(whole.layout, given, (whole.layout.rank,), (whole.layout.rank,))
    if len(whole.tensor) == 1:
        raise ValueError(
            f'A group is marked "tensor_parallel" and process_group has ranks {list(given)}, but zerorng.init() made '
            "no tensor groups. Call zerorng.init(tensor_parallel=...), and leave process_group out."
        )
    return Topology(whole.layout, given, whole.tensor, whole.tensor)


def _ranks_of(group: object) -> tuple[int, ...]:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"process_group={group!r} is not a process group that this rank belongs to. "
            "Pass this rank's own group, from dist.new_group() or mesh.get_group()."
        )
    return tuple(dist.get_process_group_ranks(group))


def _tensor_group(params: list[torch.Tensor]) -> tuple[int, ...] | None:
    """The ranks over which DTensor parameters are split, if any is."""
    groups = set()
    for mesh, placements in {(p.device_mesh, p.placements) for p in params if is_dtensor(p)}:  # type: ignore[attr-defined]
        for dim, placement in enumerate(placements):
            named_tp = (mesh.mesh_dim_names or [None] * mesh.ndim)[dim] == "tp"
            if mesh.size(dim) > 1 and (named_tp or not placement.is_replicate()):
                groups.add(tuple(dist.get_process_group_ranks(mesh.get_group(dim))))
    if len(groups) > 1:
        raise ValueError(
            f"DTensor parameters are split over several sets of ranks: {sorted(groups)}. Split them over the tensor "
            "group alone; zerorng does the sharding over replicas."
        )
    return groups.pop() if groups else None


def _at_same_place(group: tuple[int, ...], timeout_s: float | None) -> tuple[int, ...]:
    """The ranks that have, each in its own such group, the place that this rank has in `group`."""
    place = group.index(_layout.world()[0])
    places = gather_from_world(place, "finding the tensor groups", timeout_s)
    return tuple(rank for rank, other in enumerate(places) if other == place)


def _require_crossing(data: tuple[int, ...], tensor: tuple[int, ...]) -> None:
    if len(both := sorted(set(data) & set(tensor))) > 1:
        raise ValueError(
            f"process_group holds ranks {both}, which have different slices of tensor-parallel weights. "
            "Pass only ranks that hold the same slices, or leave process_group out."
        )
