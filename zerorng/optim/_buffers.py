"""Copying one replica's buffers to the others."""

from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._grads.comms import Comms
from zerorng._messages import warn
from zerorng.comm._bounded import Collectives
from zerorng.optim._drift import quick_checksum
from zerorng.optim._model import Named
from zerorng.optim._tensor_parallel import digest

_WHAT = "the copy of the model's buffers"
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def share_buffers(buffers: Named, comms: Comms, *, may_be_source: bool = True) -> None:
    """Copy the buffers of the first rank that `may_be_source`. Collective.

    One that some rank lacks, or has in another shape, is a cache of that rank's, and is left alone.
    """
    tensors = {name: local for name in sorted(buffers) if _is_writable(local := local_tensor(buffers[name]))}
    forms = {name: f"{tensor.dtype} {tuple(tensor.shape)} {tensor.device.type}" for name, tensor in tensors.items()}
    source, are_alike = comms.data.reduce([may_be_source, digest(forms)], _source_and_likeness, _WHAT)
    names = forms if are_alike else comms.data.reduce(forms, _common, _WHAT)
    copy_tensors([tensors[name] for name in names], comms, source)


def is_statistic(name: str) -> bool:
    """Whether it is one of a norm's running statistics, which training writes and does not read."""
    return f".{name}".endswith(_STATISTICS)


def tell_of_lagging_buffers(buffers: Named, comms: Comms) -> None:
    """Warn if replicas have come to differ in a buffer during a step of several backward passes. Collective.

    A copy between passes could overwrite a buffer that a graph has saved, and so give a wrong gradient.
    """
    sums = {name: quick_checksum(buffer) for name, buffer in buffers.items() if not is_statistic(name)}
    if (name := comms.data.reduce(sums, _first_unequal, _WHAT)) is not None:
        warn(
            f"The buffer {name!r} changes in forward, and this step had several backward passes. zerorng copies the "
            "first replica's buffers after each step, so the later passes used each replica's own, as DDP does under "
            "no_sync(). If that is fine, put the earlier passes under optimizer.no_sync(). If not, average the buffer "
            "where it is updated, with dist.all_reduce.",
            speaker=comms.topology.is_first,
        )


def copy_tensors(tensors: list[torch.Tensor], comms: Comms, source: int) -> None:
    """Broadcast through `.data`, so that a graph which has saved one of them can still run backward."""
    with comms.data.abort_on_error("a copy of another replica's tensors"):
        Collectives(comms.data, comms.chunk_bytes).broadcast([_unexpanded(tensor) for tensor in tensors], source)


def _is_writable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not torch.nn.parameter.is_lazy(tensor)
    return is_dense and not tensor.is_meta and not tensor.is_inference()


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    data = local_tensor(tensor).data
    if data.is_contiguous():
        return data
    return data[tuple(slice(None) if stride else 0 for stride in data.stride())]


def _source_and_likeness(rows: list[Any]) -> list[Any]:
    return [[may for may, _ in rows].index(True), len({forms for _, forms in rows}) == 1]


def _first_unequal(by_rank: list[dict[str, str | None]]) -> str | None:
    """One that some rank lacks is a cache of that rank's."""
    found = {name: {sums.get(name) for sums in by_rank} for name in by_rank[0]}
    return next((name for name, sums in found.items() if len(sums) > 1 and None not in sums), None)


def _common(by_rank: list[dict[str, str]]) -> list[str]:
    return [name for name, form in by_rank[0].items() if all(forms.get(name) == form for forms in by_rank)]
