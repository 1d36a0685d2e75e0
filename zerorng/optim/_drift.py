"""Comparing weights that ranks should hold alike."""

import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._errors import RankMismatchError
from zerorng._grads.comms import Channels
from zerorng._grads.params import SPLIT, ShardedParam
from zerorng._messages import name_ranks
from zerorng.comm._bytes import as_bytes
from zerorng.comm._control.channel import Channel

_WHAT = "a comparison of weights"
_SAMPLED_NUMEL = 4096
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


def require_no_drift(params: Sequence[ShardedParam], channels: Channels) -> None:
    """Raise on all ranks if some replica's weights differ, or a tensor group's replicated ones."""
    found = _find_drift(params, channels.data)
    if channels.tensor is not None:
        found = _find_drift([param for param in params if param.placement != SPLIT], channels.tensor) or found
    if found := channels.first_in_model(channels.data.first(found, _WHAT), _WHAT):
        raise RankMismatchError(
            f"Replicas have drifted apart: {found}. Something wrote to it on some ranks only. Make the same change "
            "on every rank, or copy rank 0's weights to all with zerorng.broadcast_module(model)."
        )


def tensor_group_problem(params: Sequence[ShardedParam], channel: Channel) -> str | None:
    """What is wrong, if a parameter that is not marked as split differs within the tensor group."""
    found = _find_drift([param for param in params if param.placement != SPLIT], channel)
    return found and (
        f"Within a tensor group, {found}. If each rank holds its own slice of it, mark its parameter group "
        '"tensor_parallel": "split". If not, build the model after zerorng.init(seed=...), so that it starts equal.'
    )


def _find_drift(params: Sequence[ShardedParam], channel: Channel) -> str | None:
    def first_drift(by_rank: list[list[Any]]) -> str | None:
        if len({len(sums) for sums in by_rank}) > 1:
            return f"ranks {list(channel.ranks)} have {[len(sums) for sums in by_rank]} replicated parameters"
        for param, sums in zip(params, zip(*by_rank, strict=True), strict=True):
            ((usual, count),) = Counter(sums).most_common(1)
            if count < len(sums):
                odd = [rank for rank, checksum in zip(channel.ranks, sums, strict=True) if checksum != usual]
                return f"{param.name} on {name_ranks(odd)} differs from rank {channel.ranks[sums.index(usual)]}'s"
        return None

    sums = [_checksum(param.tensor) for param in params]
    found: str | None = channel.reduce(sums, first_drift, _WHAT)
    return found


def quick_checksum(tensor: torch.Tensor) -> str | None:
    """A checksum for which only a sample of the elements leaves the device; None if they can't be read."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    local = local_tensor(tensor).detach()
    if type(local) is not torch.Tensor or local.layout is not torch.strided or local.is_meta or local.is_quantized:
        return None
    stride = local.numel() // _SAMPLED_NUMEL | 1  # Odd, so that it meets every column of the usual widths.
    if not local.untyped_storage().nbytes():
        return None
    bits = _INTEGERS.get(local.element_size())  # Their sum wraps around, and so is exact in any order.
    total = 0 if bits is None else int(local.resolve_conj().resolve_neg().view(bits).sum(dtype=bits))
    return f"{_checksum(local.reshape(-1)[::stride])} {total}"


def _checksum(param: torch.Tensor) -> str:
    local = local_tensor(param).detach().to("cpu", copy=True)  # `numpy()` would mark its memory as lent for good.
    return f"{tuple(local.shape)}{zlib.crc32(as_bytes(local).numpy().data)}"
