"""This rank's part of an optimizer's state: handing it out, and replacing it."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from zerorng._compat.callers import distributed_checkpoint_options
from zerorng._sharding.members import Member
from zerorng._sharding.weights import Weights
from zerorng.comm._streams import SideStream
from zerorng.optim._classes import Sharding
from zerorng.optim._options import TENSORS

MASTER = "master"


class StateDict(defaultdict[torch.Tensor, Any]):
    """`optimizer.state`: this rank's slices, by parameter."""

    def __bool__(self) -> bool:
        # torch.distributed.checkpoint takes a hidden step on an optimizer whose state is empty.
        options = distributed_checkpoint_options()
        if options is not None and options.flatten_optimizer_state_dict:
            raise ValueError(
                "flatten_optimizer_state_dict=True would load only the state that this rank holds already. "
                "Leave it off, or use zerorng.save() and zerorng.load()."
            )
        return options is not None or len(self) > 0


@dataclass
class StateSlice:
    """One parameter's state on one rank.

    `sliced` holds flat tensors of the elements in `element_range(member)`; a 16-bit parameter's FP32 master is among
    them. `whole` holds the rest: step counts, and under partition="tensors" all of the owner's state but the master.
    """

    sliced: dict[str, torch.Tensor] = field(default_factory=dict)
    whole: dict[str, Any] = field(default_factory=dict)


def element_range(member: Member, position: int | None = None) -> tuple[int, int]:
    """A rank's slice, by default this one's, in elements of the parameter's own dtype."""
    start, stop = (member.start, member.stop) if position is None else member.split.bounds(position)
    width = 2 if member.dtype.is_complex else 1
    return start // width, stop // width


class Slices:
    """Outlives its optimizer until every rank has let go, since a peer may still ask for it."""

    def __init__(
        self, state: dict[torch.Tensor, Any], members: list[Member], weights: Weights, sharding: Sharding
    ) -> None:
        self.state, self.members, self.sharding = state, members, sharding
        self.weights = weights
        self.stamp = 0  # How many times the state has changed.
        self.broken: str | None = None  # Why it is half updated.
        self._changed = threading.Condition()
        self._stream = SideStream(weights.params.device)

    def is_sliced(self, key: str, value: Any) -> bool:
        """Whether this entry of a parameter's state has one value for each element, and is split with them."""
        if key == MASTER:
            return True
        return (
            self.sharding.partition != TENSORS and isinstance(value, torch.Tensor) and key not in self.sharding.scalars
        )

    def export(self) -> list[StateSlice]:
        """Every parameter's slice, empty where this rank holds none. The tensors are the live ones."""
        if self.broken is not None:
            raise RuntimeError(self.broken)
        parts = [StateSlice() for _ in self.members]
        for member, master, part in zip(self.members, self.weights.masters.tensors, parts, strict=False):
            if member.holds_state:
                for key, value in self.state.get(member.param, {}).items():
                    (part.sliced if self.is_sliced(key, value) else part.whole)[key] = value
                if master is not None:
                    part.sliced[MASTER] = master
        return parts

    def replace(self, parts: list[StateSlice]) -> None:
        """Take over the tensors in `parts`, which has this rank's slice of every parameter."""
        self.state.clear()
        for index, (member, part) in enumerate(zip(self.members, parts, strict=True)):
            values = part.whole | part.sliced if member.holds_state else {}
            master = values.pop(MASTER, None)
            keeps_master = master is not None and member.needs_master
            self.weights.set_master(index, master.to(member.device, torch.float32) if keeps_master else None)
            if values:
                self.state[member.param] = {key: self._placed(member, key, value) for key, value in values.items()}

    def mark_changed(self, broken: str | None = None) -> None:
        with self._changed:
            self._stream.follow()
            self.stamp, self.broken = self.stamp + 1, broken
            self._changed.notify_all()

    def snapshot(self, stamp: int, timeout_s: float) -> tuple[list[StateSlice], SideStream]:
        """For the responder's thread."""
        with self._changed:
            self._changed.wait_for(lambda: self.stamp >= stamp, timeout_s)
            if self.stamp != stamp:
                raise RuntimeError(f"its state has changed {self.stamp} times, and the asking rank's {stamp} times")
            return self.export(), self._stream

    def _placed(self, member: Member, key: str, value: Any) -> Any:
        """A loaded value on the device, and in the precision, that the update needs."""
        if key == "step" and not isinstance(value, torch.Tensor) and self.sharding.steps_are_tensors:
            return torch.tensor(float(value), dtype=torch.float32, device="cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if key == "step" or key in self.sharding.scalars:
            return value.to(
                "cpu", torch.promote_types(value.dtype, torch.float32) if value.is_floating_point() else None
            )
        if value.is_complex():
            return value.to(member.device, member.dtype)
        return value.to(member.device, member.sum_dtype if value.is_floating_point() else None)
