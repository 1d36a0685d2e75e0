"""The flat form in which a loose gradient, dense or sparse, is added over the replicas."""

import math
from typing import Any, NamedTuple

import torch

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._grads.params import as_real, real_numel
from zerorng._plan.chunks import sum_dtype

Rows = list[int] | None  # The rows that a sparse gradient has; None for a dense one.


class Sum(NamedTuple):
    """One gradient, added over the replicas: flat, real, and in FP32 or wider. A sparse one has only its rows."""

    values: torch.Tensor
    rows: Rows


def flatten(param: torch.Tensor, gradient: Any, rows: Rows) -> torch.Tensor:
    """A gradient in the form of a `Sum`'s values. Where there is none it has -0.0, which changes no sum."""
    dtype = sum_dtype(param.dtype.to_real())
    if rows is not None:
        block = torch.full((len(rows), math.prod(as_real(param).shape[1:])), -0.0, dtype=dtype, device=param.device)
        if gradient is not None:
            own = gradient.detach().coalesce()
            places = torch.searchsorted(torch.tensor(rows, dtype=torch.int64, device=param.device), own.indices()[0])
            block[places] = as_real(own.values()).reshape(len(places), block.shape[1]).to(dtype)
        return block.view(-1)
    if gradient is None:
        return torch.full((real_numel(param),), -0.0, dtype=dtype, device=param.device)
    if is_dtensor(gradient):
        gradient = gradient.redistribute(placements=param.placements).to_local()  # type: ignore[attr-defined]
        gradient = gradient.wait() if hasattr(gradient, "wait") else gradient
    return as_real(gradient.detach().to_dense().resolve_conj()).reshape(-1).to(dtype)


def unflatten(param: torch.Tensor, total: Sum) -> torch.Tensor:
    """A sum in the shape of the parameter's local tensor."""
    values = torch.view_as_complex(total.values.view(-1, 2)) if param.is_complex() else total.values
    if total.rows is None:
        return values.view(local_tensor(param).shape)
    rows = torch.tensor([total.rows], dtype=torch.int64, device=param.device)
    values = values.view(len(total.rows), *param.shape[1:])
    return torch.sparse_coo_tensor(rows, values, param.shape, is_coalesced=True, check_invariants=False)


def rows_of(gradient: torch.Tensor) -> Rows:
    return gradient.coalesce().indices()[0].tolist() if gradient.is_sparse and gradient.sparse_dim() == 1 else None


def union(rows: list[Rows]) -> Rows:
    return None if None in rows else sorted({row for each in rows for row in each or ()})
