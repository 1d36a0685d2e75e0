"""Comparing weights that ranks should hold alike."""

from __future__ import annotations

import zlib
from collections import Counter
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._errors import RankMismatchError
from zerorng._messages import name_ranks
from zerorng._sharding.members import SPLIT, Member
from zerorng._sharding.peers import Peers
from zerorng.comm._bytes import as_bytes
from zerorng.comm._channel import Channel


def require_no_drift(members: list[Member], peers: Peers) -> None:
    """Raise on all ranks if some replica's weights differ, or a tensor group's replicated ones."""
    found = _find_drift(members, peers.data, peers.timeout_s)
    if peers.tensor is not None:
        found = _find_drift([m for m in members if m.role != SPLIT], peers.tensor, peers.timeout_s) or found
    if found := peers.first_anywhere(found, "a comparison of weights"):
        raise RankMismatchError(
            f"Replicas have drifted apart: {found}. Something wrote to it on some ranks only. Make the same change "
            "on every rank, or copy rank 0's weights to all with zerorng.broadcast_module(model)."
        )


def tensor_group_problem(members: list[Member], channel: Channel, timeout_s: float) -> str | None:
    """What is wrong, if a parameter that is not marked as split differs within the tensor group."""
    found = _find_drift([member for member in members if member.role != SPLIT], channel, timeout_s)
    return found and (
        f"Within a tensor group, {found}. If each rank holds its own slice of it, mark its parameter group "
        '"tensor_parallel": "split". If not, build the model after zerorng.init(seed=...), so that it starts equal.'
    )


def _find_drift(members: list[Member], channel: Channel, timeout_s: float) -> str | None:
    def first_drift(by_rank: list[list[Any]]) -> str | None:
        if len({len(sums) for sums in by_rank}) > 1:
            return f"ranks {list(channel.ranks)} have {[len(sums) for sums in by_rank]} replicated parameters"
        for member, sums in zip(members, zip(*by_rank, strict=True), strict=True):
            ((usual, count),) = Counter(sums).most_common(1)
            if count < len(sums):
                odd = [rank for rank, checksum in zip(channel.ranks, sums, strict=True) if checksum != usual]
                return f"{member.name} on {name_ranks(odd)} differs from rank {channel.ranks[sums.index(usual)]}'s"
        return None

    sums = [_checksum(member.param) for member in members]
    found: str | None = channel.reduce(sums, first_drift, "a comparison of weights", timeout_s)
    return found


def _checksum(param: torch.Tensor) -> str:
    local = local_tensor(param).detach().cpu()
    return f"{tuple(local.shape)}{zlib.crc32(as_bytes(local).numpy().data)}"
