"""One optimizer's parameters, and this rank's shard of each."""

from dataclasses import dataclass, replace

import torch

from zerorng._compat.tensors import grad_dtype_of, is_dtensor, local_tensor
from zerorng._plan.chunks import sum_dtype
from zerorng._plan.partition import Partition, assign

REPLICATED, SPLIT, PARTIAL = PLACEMENTS = ("replicated", "split", "partial")
TRAINABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LEAST_COMPACT_NUMEL = 4096  # Smaller tensors, such as biases and norms' gains, would save little.


@dataclass(frozen=True, eq=False, slots=True)
class ShardedParam:
    """A parameter as it was when the optimizer took it, and this rank's shard of it: elements [start, stop).

    Elements are counted in row-major order of the local tensor, whatever its strides; a complex one counts as two.
    """

    index: int  # in the optimizer's table, and in every table of tensors
    tensor: torch.Tensor
    name: str
    group_index: int
    placement: str  # under tensor parallelism
    category: tuple[bool, bool]  # for the balance of shards: whether it was trainable, and whether it is split
    shape: torch.Size  # of the local tensor
    dtype: torch.dtype
    device: torch.device
    partition: Partition
    start: int
    stop: int
    holds_state: bool  # This rank has a shard, or is the one that counts an empty parameter's steps.
    has_fp32_grad: bool = False  # It has 16 bits, and the program has set its `grad_dtype` to FP32.
    group_bits: int = 32  # The `state_bits` of its group.

    @property
    def real_dtype(self) -> torch.dtype:
        return self.dtype.to_real()

    @property
    def sum_dtype(self) -> torch.dtype:
        return sum_dtype(self.real_dtype)

    @property
    def shown_dtype(self) -> torch.dtype:
        """That of `p.grad`. GradScaler refuses to unscale a float16 gradient."""
        return torch.float32 if self.dtype == torch.float16 or self.has_fp32_grad else self.dtype

    @property
    def needs_master(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def state_bits(self) -> int:
        """Those of each moment's element, with 32 for any that is not compact. The whole tensor decides, not a part."""
        if self.group_bits == 32:
            return 32
        return compact_bits(self.tensor.shape if is_dtensor(self.tensor) else self.shape, self.dtype, self.group_bits)

    @property
    def leads(self) -> bool:
        """Whether this rank has the first shard, and so speaks for the state that is not cut."""
        return self.holds_state and self.start == 0

    def own_elements(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a real, contiguous tensor of the parameter's size, as a flat view."""
        return whole.view(-1)[self.start : self.stop]

    def element_range(self, group_rank: int | None = None) -> tuple[int, int]:
        """A rank's shard, by default this one's, in elements of the parameter's own dtype."""
        start, stop = (self.start, self.stop) if group_rank is None else self.partition.bounds(group_rank)
        return (start // 2, stop // 2) if self.dtype.is_complex else (start, stop)

    def typed(self, real: torch.Tensor) -> torch.Tensor:
        """A flat real tensor, seen as complex again if the parameter is."""
        return torch.view_as_complex(real.view(-1, 2)) if self.dtype.is_complex else real

    def as_param(self, local: torch.Tensor) -> torch.Tensor:
        """A tensor of the local shape, spread over the tensor group as the parameter is."""
        if not is_dtensor(self.tensor):
            return local
        from torch.distributed.tensor import DTensor

        spread: DTensor = self.tensor  # type: ignore[assignment]
        stride = torch.empty(spread.shape, device="meta").stride()
        return DTensor.from_local(local, spread.device_mesh, spread.placements, shape=spread.shape, stride=stride)

    def change(self) -> str | None:
        """What to tell the user if the parameter is no longer the kind of tensor that it was."""
        now = local_tensor(self.tensor)
        if now.dtype == self.dtype and now.shape == self.shape and now.device == self.device:
            return None
        return (
            f"{self.name} was {self.dtype} {tuple(self.shape)} on {self.device} when the optimizer was built, and is "
            f"now {now.dtype} {tuple(now.shape)} on {now.device}. Convert, move or resize the model first, then "
            "build the optimizer."
        )

    def require_grad_dtype(self) -> None:
        """Raise if the parameter does not take the gradient that `p.grad` shows."""
        if (now := grad_dtype_of(self.tensor)) != self.shown_dtype and not self.change():
            raise RuntimeError(
                f"{self.name} has grad_dtype={now}, but the optimizer was built for {self.shown_dtype}. Set it back. "
                "To give a 16-bit parameter FP32 gradients, set its grad_dtype before you build the optimizer."
            )

    def require_unchanged(self, gradient: torch.Tensor) -> None:
        """The part of `change` that is cheap enough for every gradient."""
        if self.tensor.dtype is not self.dtype or gradient.device != self.device:
            raise RuntimeError(self.change())


# An optimizer's parameters, by index. Adding a group makes a new table, which is taken up once all ranks accept it.
ParamTable = tuple[ShardedParam, ...]


def evenly_sliced(new: ParamTable, earlier: ParamTable, group_rank: int, ranks: int) -> ParamTable:
    """These parameters as they would be cut under partition="elements", after the `earlier` ones were."""
    sizes, loads = [(p.partition.numel, p.category) for p in new], [(p.partition, p.category) for p in earlier]
    cuts = [(each, *each.bounds(group_rank)) for each in assign(sizes, ranks, whole_tensors=False, earlier=loads)]
    return tuple(
        replace(param, partition=cut[0], start=cut[1], stop=cut[2]) for param, cut in zip(new, cuts, strict=True)
    )


def compact_bits(shape: torch.Size, dtype: torch.dtype, wanted: int) -> int:
    return wanted if dtype in FUSED_DTYPES and shape.numel() >= LEAST_COMPACT_NUMEL else 32


def real_numel(param: torch.Tensor) -> int:
    return local_tensor(param).numel() * (2 if param.is_complex() else 1)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
