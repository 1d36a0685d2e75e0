"""One optimizer's parameters, and this rank's slice of each."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from zerorng._compat.tensors import is_dtensor, local_tensor
from zerorng._sharding.plan import Split, sum_dtype

REPLICATED, SPLIT, PARTIAL = ROLES = ("replicated", "split", "partial")
TRAINABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(frozen=True, eq=False, slots=True)
class Member:
    """A parameter as it was when the optimizer took it.

    Elements are counted in row-major order of the local tensor, whatever its strides; a complex one counts as two.
    """

    param: torch.Tensor
    name: str
    group: int
    role: str  # under tensor parallelism
    shape: torch.Size  # of the local tensor
    dtype: torch.dtype
    device: torch.device
    split: Split
    start: int
    stop: int
    holds_state: bool  # This rank has a slice, or is the one that counts an empty parameter's steps.

    @property
    def real_dtype(self) -> torch.dtype:
        return self.dtype.to_real()

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.real_dtype)

    @property
    def needs_master(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    def typed(self, real: torch.Tensor) -> torch.Tensor:
        """A flat real tensor, seen as complex again if the parameter is."""
        return torch.view_as_complex(real.view(-1, 2)) if self.dtype.is_complex else real

    def as_param(self, local: torch.Tensor) -> torch.Tensor:
        """A tensor of the local shape, spread over the tensor group as the parameter is."""
        if not is_dtensor(self.param):
            return local
        from torch.distributed.tensor import DTensor

        spread: DTensor = self.param  # type: ignore[assignment]
        return DTensor.from_local(
            local, spread.device_mesh, spread.placements, shape=spread.shape, stride=_row_major(spread.shape)
        )

    def change(self) -> str | None:
        """What to tell the user if the parameter is no longer the kind of tensor that it was."""
        now = local_tensor(self.param)
        if now.dtype == self.dtype and now.shape == self.shape and now.device == self.device:
            return None
        return (
            f"{self.name} was {self.dtype} {tuple(self.shape)} on {self.device} when the optimizer was built, and is "
            f"now {now.dtype} {tuple(now.shape)} on {now.device}. Convert, move or resize the model first, then "
            "build the optimizer."
        )


def real_numel(param: torch.Tensor) -> int:
    return local_tensor(param).numel() * (2 if param.is_complex() else 1)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _row_major(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
