"""Checking parameters before an optimizer takes them, and describing them so that ranks can compare."""

import itertools
from typing import Any

import torch

from zerorng._compat.conversions import follow_conversion
from zerorng._compat.tensors import grad_dtype_of, is_dtensor, local_tensor
from zerorng._grads.params import PLACEMENTS, REPLICATED, SPLIT, TRAINABLE_DTYPES, ParamTable, ShardedParam, real_numel
from zerorng._ops import BLOCK_NUMEL
from zerorng._plan.chunks import segment_numel, sum_dtype
from zerorng._plan.partition import Partition, assign
from zerorng.comm._control.channel import Channel
from zerorng.optim._state_format import StateFormat
from zerorng.optim._tensor_parallel import digest


def shard_params(
    groups: list[dict[str, Any]],
    first: int,
    earlier: ParamTable,
    data: Channel,
    format: StateFormat,
    known: dict[int, str],
) -> ParamTable:
    """Records for the parameters of `groups`, which are numbered from `first` and follow the `earlier` ones.

    One that its group does not name takes the name that is `known` for its `id`, if there is one.
    """
    rows = []
    for number, group in enumerate(groups, first):
        for place, tensor in enumerate(group["params"]):
            given = group["param_names"][place] if group.get("param_names") else known.get(id(tensor))
            name = f"parameter {place} of group {number}" if given is None else f"parameter {given!r}"
            follow_conversion(tensor)
            _check_tensor(tensor, name)
            placement = _placement(tensor, name, group.get("tensor_parallel"))
            rows.append((tensor, name, number, placement, (tensor.requires_grad, placement == SPLIT)))
    _check_together([(param.tensor, param.name) for param in earlier] + [row[:2] for row in rows])
    sizes, loads = [(real_numel(row[0]), row[-1]) for row in rows], [(p.partition, p.category) for p in earlier]
    new: list[ShardedParam] = []
    partitions = assign(
        sizes, data.size, whole_tensors=format.whole_tensors, everywhere=format.everywhere, earlier=loads
    )
    for row, partition in zip(rows, partitions, strict=True):
        index, local, shard = len(earlier) + len(new), local_tensor(row[0]), own_part(partition, data.group_rank)
        form, bits = (local.shape, local.dtype, local.device), group_bits(groups[row[2] - first], format)
        new.append(ShardedParam(index, *row, *form, partition, *shard, _has_fp32_grad(row[0]), bits))
    return tuple(new)


def group_bits(group: dict[str, Any], format: StateFormat) -> int:
    """A class with no kernel may have its own meaning for the key."""
    return 32 if format.rule is None else group.get("state_bits", format.bits)


def own_part(partition: Partition, group_rank: int) -> tuple[int, int, bool]:
    """Where a rank's shard starts and stops, and whether the rank holds state."""
    start, stop = partition.bounds(group_rank)
    return start, stop, partition.everywhere or stop > start or (not partition.numel and group_rank == partition.first)


def check_fit(params: ParamTable, chunk_bytes: int, ranks: int, whole_tensors: bool) -> None:
    """Check that the options suit these parameters."""
    for dtype in {param.real_dtype for param in params if param.dtype in TRAINABLE_DTYPES}:
        segment_numel(chunk_bytes, ranks, sum_dtype(dtype))
    least_bytes = ranks * BLOCK_NUMEL * torch.float32.itemsize
    if chunk_bytes < least_bytes and any(param.state_bits == 8 for param in params):
        raise ValueError(
            f"max_chunk_bytes={chunk_bytes} is too small for state_bits=8, whose blocks of {BLOCK_NUMEL} elements "
            f"can't be cut. Give at least {least_bytes}."
        )
    for param in params:
        if whole_tensors and is_dtensor(param.tensor) and param.shape != param.tensor.shape:
            raise ValueError(
                f"{param.name} is split over a tensor group, but this optimizer needs whole tensors. "
                "Give split parameters to an elementwise optimizer such as AdamW."
            )


def describe(params: ParamTable) -> dict[str, str]:
    """What must be equal on all replicas."""
    facts = {}
    for param in params:
        frozen = "" if param.tensor.requires_grad else " frozen"
        placement = "" if param.placement == REPLICATED else f" {param.placement}"
        bits = "" if param.group_bits == 32 else f" with state_bits={param.group_bits}"
        dtype = f"{param.dtype} (grad_dtype=torch.float32)" if param.has_fp32_grad else param.dtype
        facts[param.name] = f"{dtype} {tuple(param.shape)}{frozen}{placement} on {param.device.type}{bits}"
    return {"the number of parameters": str(len(params))} | facts | {"the order": digest(list(facts))}


def _check_tensor(param: torch.Tensor, name: str) -> None:
    if torch.nn.parameter.is_lazy(param) or param.is_meta:
        raise ValueError(f"{name} has no values yet. Initialise the model, on its device, before the optimizer.")
    if not param.is_leaf or local_tensor(param).layout != torch.strided:
        raise ValueError(f"{name} is not a dense leaf tensor. Give the optimizer the model's own nn.Parameters.")
    if param.requires_grad and param.dtype not in TRAINABLE_DTYPES:
        raise ValueError(f"{name} is {param.dtype}, which can't be trained. Use float32, bfloat16 or float16.")
    # Any gradient of a float16 parameter is shown in FP32.
    is_usual = grad_dtype_of(param) == param.dtype or param.dtype == torch.float16 or _has_fp32_grad(param)
    if param.requires_grad and not is_usual:
        raise ValueError(
            f"{name} is {param.dtype} with grad_dtype={grad_dtype_of(param)}. Set grad_dtype to the parameter's own "
            "dtype, or to torch.float32 if that has 16 bits."
        )


def _has_fp32_grad(param: torch.Tensor) -> bool:
    return param.dtype in (torch.float16, torch.bfloat16) and grad_dtype_of(param) == torch.float32


def _placement(param: torch.Tensor, name: str, marked: Any) -> str:
    if marked is not None and marked not in PLACEMENTS:
        raise ValueError(f'"tensor_parallel": {marked!r} is unknown. Use one of {", ".join(map(repr, PLACEMENTS))}.')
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
