"""Answers about the gradient that need every rank's slices: norms by parameter, and one parameter's values."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.tensors import is_dtensor
from zerorng._ops.squares import Total
from zerorng._sharding.gradients import Gradients, merge_powers
from zerorng._sharding.members import SPLIT, Member
from zerorng._sharding.peers import Peers
from zerorng._sharding.plan import plan_chunks
from zerorng.comm._groups import await_device

_WHAT = "the gradient's norms"

# Why a rank reads: one gradient's norm to log it, or to clip or unscale by it, or all that the optimizer has.
TO_LOG, TO_EDIT, WHOLE = "to log", "to edit", "whole"


class Reads:
    """Stock tools ask for one norm after another, so the first question fetches all of them.

    They are kept for that one walk only: a peer may have made another backward pass by the time of the next.
    """

    def __init__(self, members: list[Member], gradients: Gradients, peers: Peers) -> None:
        self._members, self._gradients, self._peers = members, gradients, peers
        self._powers: list[Total] = []
        self._whole_powers: dict[int, Total] = {}  # of split parameters, over the tensor group
        self._walk: tuple[float, str] | None = None
        self._spent = 0

    def forget(self) -> None:
        self._walk = None

    def start_walk(self, order: float, purpose: str) -> None:
        self._walk, self._spent = (order, purpose), 0

    def spend(self, mask: int) -> None:
        """Note that the kept norms of these parameters have been given out, or edited."""
        self._spent |= mask

    def knows(self, order: float, purpose: str, index: int) -> bool:
        return self._walk == (order, purpose) and not self._spent >> index & 1

    def serve(self, kind: str, argument: Any) -> Any:
        """Take part in a read of "values", given an index, or of "norms", given their order."""
        if kind == "values":
            return self._values(argument)
        peers = self._peers
        await_device(peers.device, peers.data, _WHAT, peers.timeout_s)
        merge = partial(merge_powers, order=argument)
        self._powers = peers.data.reduce(self._gradients.powers(argument), merge, _WHAT, peers.timeout_s)
        self._whole_powers, self._walk = {}, None
        return None

    def norm(self, index: int, order: float) -> float:
        """A norm of the order last read. For a split DTensor, the tensor group must ask together."""
        power = self._powers[index]
        member = self._members[index]
        if self._peers.tensor is not None and member.role == SPLIT and is_dtensor(member.param):
            if not self._whole_powers:
                split = [index for index, member in enumerate(self._members) if member.role == SPLIT]
                shares, merge = [self._powers[index] for index in split], partial(merge_powers, order=order)
                merged = self._peers.tensor.reduce(shares, merge, _WHAT, self._peers.timeout_s)
                self._whole_powers = dict(zip(split, merged, strict=True))
            power = self._whole_powers[index]
        return self._gradients.norm(index, power, order)

    def first_nonfinite(self) -> str | None:
        """After a read of 2-norms: the first parameter with inf or NaN in its gradient, anywhere in the model."""
        names = (member.name for member, power in zip(self._members, self._powers, strict=True) if _is_bad(power))
        name = next(names, None)
        if self._peers.model is not None:
            name = self._peers.model.first(name, "the check for inf and NaN", self._peers.timeout_s)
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
            peers.transport.all_gather([chunk for chunk in chunks if chunk.numel], target, None)
        return member.typed(flat.div_(self._gradients.divisor[index])).view(member.shape)


def _is_bad(power: Total) -> bool:
    return isinstance(power, float)
