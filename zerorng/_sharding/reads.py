"""Answers about the gradient that need every rank's slices: norms by parameter, and one parameter's values."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from zerorng import _ops
from zerorng._ops.squares import Total
from zerorng._sharding.gradients import Gradients, merge_powers
from zerorng._sharding.members import SPLIT, Member
from zerorng._sharding.peers import Peers
from zerorng._sharding.plan import plan_chunks
from zerorng.comm._groups import await_device

_WHAT = "the gradient's norms"


class Reads:
    """Stock clipping asks for one norm after another, so the first question fetches all and they are kept."""

    def __init__(self, members: list[Member], gradients: Gradients, peers: Peers) -> None:
        self._members, self._gradients, self._peers = members, gradients, peers
        self._powers: dict[float, list[Total]] = {}
        self._whole_powers: dict[float, dict[int, Total]] = {}  # of split parameters, over the tensor group
        self._outdated = 0

    def forget(self) -> None:
        if self._powers:
            self._powers, self._whole_powers = {}, {}

    def outdate(self, mask: int) -> None:
        """Note that this rank has edits of these parameters to come."""
        self._outdated |= mask

    def knows(self, order: float, index: int) -> bool:
        return order in self._powers and not self._outdated >> index & 1

    def serve(self, kind: str, argument: Any, pending: int = 0) -> Any:
        """Take part in a read. `pending` is the mask of this rank's edits that come after it."""
        if kind == "values":
            return self._values(argument)
        peers = self._peers
        await_device(peers.device, peers.data, _WHAT, peers.timeout_s)
        merge = partial(merge_powers, order=argument)
        self._powers[argument] = peers.data.reduce(self._gradients.powers(argument), merge, _WHAT, peers.timeout_s)
        self._outdated = pending
        return None

    def norm(self, index: int, order: float, across_tensor_group: bool) -> float:
        """A norm that is known. For the whole of a split parameter, the tensor group must ask together."""
        power = self._powers[order][index]
        if across_tensor_group and self._peers.tensor is not None and self._members[index].role == SPLIT:
            if order not in self._whole_powers:
                split = [index for index, member in enumerate(self._members) if member.role == SPLIT]
                shares, merge = [self._powers[order][index] for index in split], partial(merge_powers, order=order)
                merged = self._peers.tensor.reduce(shares, merge, _WHAT, self._peers.timeout_s)
                self._whole_powers[order] = dict(zip(split, merged, strict=True))
            power = self._whole_powers[order][index]
        return self._gradients.norm(index, power, order)

    def first_nonfinite(self) -> str | None:
        """Once 2-norms are known: the first parameter with inf or NaN in its gradient, anywhere in the model."""
        names = (member.name for member, power in zip(self._members, self._powers[2.0], strict=True) if _is_bad(power))
        name = next(names, None)
        if self._peers.model is not None:
            name = self._peers.model.reduce(
                name, lambda found: next(filter(None, found), None), "the check for inf and NaN", self._peers.timeout_s
            )
        return name

    def _values(self, index: int) -> torch.Tensor | None:
        if not self._gradients.present[index]:
            return None
        member, peers = self._members[index], self._peers
        flat = torch.empty(member.split.numel, dtype=member.sum_dtype, device=peers.device)
        flat[member.start : member.stop] = self._gradients.slice(index)
        target = _ops.TensorTable(len(self._members), peers.device)
        target.put(index, flat)
        chunks = plan_chunks([(index, member.split, member.sum_dtype)], peers.transport.chunk_bytes)
        with peers.data.all_or_fail("a read of the gradient"):
            peers.all_gather(chunks, target, target, before=lambda chunk: None)
        return member.typed(flat.div_(self._gradients.divisor[index])).view(member.shape)


def _is_bad(power: Total) -> bool:
    return isinstance(power, float)
