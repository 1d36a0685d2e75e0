"""Which rank this process is, and where it sits on the mesh."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

DIMENSIONS = ("dp", "sp", "pp", "tp")


@dataclass(frozen=True)
class Layout:
    """This rank's place in the job. A dimension that the mesh lacks has size 1 and rank 0."""

    rank: int
    world_size: int
    device: torch.device
    mesh: DeviceMesh | None = field(default=None, compare=False)
    dp_rank: int = 0
    dp_size: int = 1
    sp_rank: int = 0
    sp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is global rank 0."""
        return self.rank == 0


_installed: Layout | None = None


def world() -> tuple[int, int]:
    """The global rank and the world size; (0, 1) with no process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def install(layout: Layout | None) -> None:
    """Make `layout` the one that the rest of the library follows."""
    global _installed
    _installed = layout


def installed() -> Layout | None:
    """The layout of `zerorng.init`, unless its process group has been destroyed or replaced by one of another shape."""
    if (
        _installed is not None
        and (_installed.mesh is not None or dist.is_initialized())
        and (_installed.rank, _installed.world_size) != world()
    ):
        return None
    return _installed


def current() -> Layout:
    """The installed layout, or else one in which every rank is a replica."""
    rank, size = world()
    return installed() or Layout(rank, size, torch.device("cpu"), dp_rank=rank, dp_size=size)


def from_mesh(mesh: DeviceMesh, device: torch.device) -> Layout:
    """Read this rank's coordinates off a mesh that covers the world."""
    rank, size = world()
    names = mesh.mesh_dim_names or ()
    if not names or not set(names) <= set(DIMENSIONS):
        raise ValueError(
            f"The mesh's dimensions are named {mesh.mesh_dim_names}. Name each one from {DIMENSIONS}, "
            'as in init_device_mesh(..., mesh_dim_names=("dp", "tp")).'
        )
    if math.prod(mesh.shape) != size:
        raise ValueError(f"The mesh of shape {tuple(mesh.shape)} does not cover all {size} ranks. Pass the whole mesh.")
    places = {}
    for name, index, length in zip(names, mesh.get_coordinate() or (), mesh.shape, strict=True):
        places[f"{name}_rank"], places[f"{name}_size"] = index, length
    return Layout(rank, size, device, mesh, **places)


def ranks_along(layout: Layout, *dimensions: str) -> tuple[int, ...]:
    """The global ranks that differ from this one in `dimensions` alone; the last one named varies fastest."""
    if layout.mesh is None:
        return tuple(range(layout.world_size)) if "dp" in dimensions else (layout.rank,)
    names = layout.mesh.mesh_dim_names or ()
    grid = layout.mesh.mesh.numpy()
    here = {name: getattr(layout, f"{name}_rank") for name in names}
    places = itertools.product(*(range(getattr(layout, f"{name}_size")) for name in dimensions))
    moved = (here | dict(zip(dimensions, place, strict=True)) for place in places)
    return tuple(int(grid[tuple(place[name] for name in names)]) for place in moved)
