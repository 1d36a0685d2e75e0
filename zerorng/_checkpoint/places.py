"""Where every rank sat when a checkpoint was saved, and where every rank sits now."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zerorng import _layout
from zerorng._layout import DIMENSIONS
from zerorng.optim import _access

DP, SP, PP, TP = range(4)
# How the places are known: from zerorng.init, from an optimizer's ranks, or not at all.
INIT, OPTIMIZER, GUESS = SOURCES = ("init", "optimizer", "guess")


@dataclass(frozen=True)
class Places:
    """Every rank's coordinates on the mesh, and how they are known."""

    source: str
    coordinates: list[tuple[int, ...]]  # by rank, in the order of DIMENSIONS

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(max(along) + 1 for along in zip(*self.coordinates, strict=True))

    def __str__(self) -> str:
        split = ", ".join(f"{name}={size}" for name, size in zip(DIMENSIONS, self.sizes, strict=True) if size > 1)
        return f"{len(self.coordinates)} ranks ({split})" if split else "1 rank"

    def along(self, rank: int, *dimensions: int) -> list[int]:
        """The ranks that differ from `rank` in `dimensions` alone, `rank` first."""
        fixed = [dimension for dimension in range(len(DIMENSIONS)) if dimension not in dimensions]
        here = self.coordinates[rank]
        others = (r for r, place in enumerate(self.coordinates) if all(place[d] == here[d] for d in fixed))
        return [rank, *(other for other in others if other != rank)]

    def counterpart(self, now: Places, rank: int) -> int | None:
        """The saved rank whose place `rank` has taken, or None if the layout has changed."""
        if self.sizes == now.sizes:
            return self.coordinates.index(now.coordinates[rank])
        unknown = now.source == GUESS or (self.source == GUESS and now.source == OPTIMIZER)
        return rank if unknown and len(self.coordinates) == len(now.coordinates) else None

    def nearest(self, now: Places, rank: int) -> int:
        """The rank of the first saved replica that held `rank`'s part of the model, or else the first part."""
        place = now.coordinates[rank]
        return self.coordinates.index((0, 0, *(place[d] if self.sizes[d] == now.sizes[d] else 0 for d in (PP, TP))))

    def to_json(self) -> dict[str, Any]:
        return {"source": self.source, "coordinates": self.coordinates}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Places:
        places = Places(fields["source"], [tuple(place) for place in fields["coordinates"]])
        if places.source not in SOURCES or not places.is_grid():
            raise ValueError("its layout is malformed")
        return places

    def is_grid(self) -> bool:
        places = self.coordinates
        if not places or any(len(p) != len(DIMENSIONS) or any(type(i) is not int or i < 0 for i in p) for p in places):
            return False
        return len(set(places)) == len(places) == math.prod(self.sizes)


def own_report(objects: dict[str, Any]) -> dict[str, Any]:
    """What this rank knows of its place."""
    if (layout := _layout.installed()) is not None:
        return {"source": INIT, "place": [getattr(layout, f"{name}_rank") for name in DIMENSIONS]}
    topologies = [_access.config(value).topology for value in objects.values() if _access.is_sharded(value)]
    if not topologies:
        return {"source": GUESS}
    found = max(topologies, key=lambda topology: (len(topology.tensor), len(topology.data)))
    place = [found.layout.dp_rank, 0, 0, found.layout.tp_rank]
    return {"source": OPTIMIZER, "place": place, "first_replica": min(found.data), "first_part": min(found.tensor)}


def from_reports(reports: list[dict[str, Any]]) -> Places:
    """Without `init`, sets of ranks that share no optimizer count as pipeline stages, so they are never mixed up."""
    sources = {report["source"] for report in reports}
    if sources == {INIT}:
        return Places(INIT, [tuple(report["place"]) for report in reports])
    if sources == {OPTIMIZER}:
        corners = [reports[report["first_replica"]]["first_part"] for report in reports]
        stages = {corner: stage for stage, corner in enumerate(sorted(set(corners)))}
        pairs = zip((report["place"] for report in reports), corners, strict=True)
        places = Places(OPTIMIZER, [(place[DP], 0, stages[corner], place[TP]) for place, corner in pairs])
        if places.is_grid():
            return places
    return Places(GUESS, [(rank, 0, 0, 0) for rank in range(len(reports))])
