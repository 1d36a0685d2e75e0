"""Checking parameters before an optimizer takes them, and describing them so that ranks can compare."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._sharding.members import REPLICATED, ROLES, SPLIT, TRAINABLE_DTYPES, Member, real_numel
from zerorng._sharding.plan import Dealer, sum_dtype
from zerorng.comm._limits import lane_numel


def admit(
    groups: list[dict[str, Any]], first_group: int, held: list[Member], dealer: Dealer, position: int
) -> list[Member]:
    """Members for the parameters of `groups`, which follow those that are `held` already."""
    entries = []
    for number, group in enumerate(groups, first_group):
        for place, param in enumerate(group["params"]):
            names = group.get("param_names")
            name = f"parameter {names[place]!r}" if names else f"parameter {place} of group {number}"
            _check_tensor(param, name)
            entries.append((param, name, number, _role(param, name, group.get("tensor_parallel"))))
    _check_together([(member.param, member.name) for member in held] + [entry[:2] for entry in entries])
    pools = [(param.requires_grad, role == SPLIT) for param, _, _, role in entries]
    members = []
    for entry, split in zip(entries, dealer.deal([real_numel(entry[0]) for entry in entries], pools), strict=True):
        local, (start, stop) = local_tensor(entry[0]), split.bounds(position)
        holds_state = stop > start or (not split.numel and position == split.first)
        members.append(Member(*entry, local.shape, local.dtype, local.device, split, start, stop, holds_state))
    return members


def check_fit(members: list[Member], chunk_bytes: int, ranks: int, whole_tensors: bool) -> None:
    """Check that the options suit these members."""
    for dtype in {member.real_dtype for member in members if member.dtype in TRAINABLE_DTYPES}:
        lane_numel(chunk_bytes, ranks, sum_dtype(dtype))
    for member in members:
        if whole_tensors and is_dtensor(member.param) and member.shape != member.param.shape:
            raise ValueError(
                f"{member.name} is split over a tensor group, but this optimizer needs whole tensors. "
                "Give split parameters to an elementwise optimizer such as AdamW."
            )


def describe(members: list[Member]) -> dict[str, str]:
    """What must be equal on all replicas."""
    facts = {}
    for member in members:
        frozen = "" if member.param.requires_grad else " frozen"
        role = "" if member.role == REPLICATED else f" {member.role}"
        facts[member.name] = f"{member.dtype} {tuple(member.shape)}{frozen}{role} on {member.device.type}"
    return {"the number of parameters": str(len(members))} | facts


def _check_tensor(param: torch.Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(param) or param.is_meta:
        raise ValueError(f"{name} has no values yet. Initialise the model, on its device, before the optimizer.")
    if not param.is_leaf or local_tensor(param).layout != torch.strided:
        raise ValueError(f"{name} is not a dense leaf tensor. Give the optimizer the model's own nn.Parameters.")
    if param.requires_grad and param.dtype not in TRAINABLE_DTYPES:
        raise ValueError(f"{name} is {param.dtype}, which can't be trained. Use float32, bfloat16 or float16.")


def _role(param: torch.Tensor, name: str, marked: Any) -> str:
    if marked is not None and marked not in ROLES:
        raise ValueError(f'"tensor_parallel": {marked!r} is unknown. Use one of {", ".join(map(repr, ROLES))}.')
    if not is_dtensor(param):
        return str(marked or REPLICATED)
    placements = param.placements  # type: ignore[attr-defined]
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} is a DTensor with placements {placements}. Redistribute it to Shard or Replicate.")
    return REPLICATED if all(placement.is_replicate() for placement in placements) else SPLIT


def _check_together(params: list[tuple[torch.Tensor, str]]) -> None:
    extents = []
    for param, name in params:
        local = local_tensor(param)
        if local.device != local_tensor(params[0][0]).device:
            raise ValueError(
                f"{name} is on {local.device}, but {params[0][1]} is on {params[0][0].device}. "
                "Move the model to one device, or build an optimizer for each."
            )
        if local.numel():
            last = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True))
            # Views with gaps, such as a matrix's columns, may interleave without overlapping.
            extent = local.nbytes if last + 1 == local.numel() else 1
            extents.append((local.data_ptr(), local.data_ptr() + extent, name))
    for (_, end, name), (start, _, other) in itertools.pairwise(sorted(extents)):
        if start < end:
            raise ValueError(
                f"{name} and {other} share memory, so they would overwrite each other's updates. Tie weights by "
                "using one nn.Parameter in both places, and list it once."
            )
