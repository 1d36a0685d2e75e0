"""Tables of tensors, kept in a form that native code and GPUs read directly."""

from __future__ import annotations

import dataclasses
import struct
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

Int64s = npt.NDArray[np.int64]

# A dtype's code is its place here. kernels/spans.h has the same order.
DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int16, torch.int8, torch.uint8)
EMPTY, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT16, INT8, UINT8 = range(len(DTYPES))
_ALL_CODES = {dtype: code for code, dtype in enumerate(DTYPES) if dtype is not None}
_CODES = {dtype: code for dtype, code in _ALL_CODES.items() if dtype.is_floating_point}
_SLOT = struct.Struct("=4q")  # address, dtype code, origin, numel
_write_slot, _SLOT_BYTES = _SLOT.pack_into, _SLOT.size


def exact_device(device: torch.device | str) -> torch.device:
    """`device` as a tensor on it reports it: "cuda" gains the current index."""
    return torch.empty(0, device=device).device


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """An array on `device`, with no wait for it. On the CPU it is the array's own memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    # torch reuses neither the pinned block nor its copy before the stream is past them.
    return tensor.pin_memory().to(device, non_blocking=True)


def raw_view(
    tensor: torch.Tensor, device: torch.device, codes: dict[torch.dtype, int] = _CODES
) -> tuple[int, int, int]:
    """The address, dtype code and numel of a tensor whose values are really its memory, in order."""
    code = codes.get(tensor.dtype)
    if code is None:
        raise ValueError(f"The kernels take float16, bfloat16, float32 and float64 tensors, not {tensor.dtype}.")
    if tensor.device != device:
        raise ValueError(f"The tensor is on {tensor.device}, but the table is on {device}.")
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"The kernels take dense, contiguous tensors; this one of shape {tuple(tensor.shape)} is not.")
    address, numel = tensor.data_ptr(), tensor.numel()
    if numel and not address:
        raise ValueError(f"This {type(tensor).__name__} has no memory of its own: pass the plain tensor inside it.")
    return address, code, numel


class TensorTable:
    """A list of tensors that kernels can address, with one slot a parameter.

    A slot is empty, or its tensor stands for the parameter's flat elements [origin, origin + numel).
    A slot keeps its memory alive, and does not follow a later `parameter.data = ...`: put the parameter again.
    """

    __slots__ = ("__weakref__", "device", "slots", "tensors")
    _codes = _CODES

    def __init__(self, size: int, device: torch.device) -> None:
        self.device = exact_device(device)
        self.tensors: list[torch.Tensor | None] = [None] * size
        self.slots = bytearray(size * _SLOT_BYTES)

    def __getitem__(self, index: int) -> torch.Tensor:
        """The tensor in a slot that must not be empty."""
        if (tensor := self.tensors[index]) is None:
            raise LookupError(f"Slot {index} is empty.")
        return tensor

    def put(self, index: int, tensor: torch.Tensor, origin: int = 0) -> None:
        """Fill a slot. A parameter is kept as a detached alias, so that its memory outlives a change of `.data`."""
        address, code, numel = raw_view(tensor, self.device, self._codes)
        if origin < 0:
            raise ValueError(f"origin={origin} is negative.")
        _write_slot(self.slots, index * _SLOT_BYTES, address, code, origin, numel)  # First: `tensors` says it is done.
        self.tensors[index] = tensor.detach() if type(tensor) is not torch.Tensor or tensor.requires_grad else tensor

    def drop(self, index: int) -> None:
        """Empty a slot, releasing its tensor."""
        self.tensors[index] = None
        _write_slot(self.slots, index * _SLOT_BYTES, 0, EMPTY, 0, 0)

    def drop_all(self, indices: list[int]) -> None:
        """As `drop` for each."""
        for index in indices:
            self.tensors[index] = None
        self.columns()[indices] = (0, EMPTY, 0, 0)

    def grow(self, new_size: int) -> None:
        """Add empty slots until there are `new_size`."""
        more = new_size - len(self.tensors)
        if more < 0:
            raise ValueError(f"A table of {len(self.tensors)} slots cannot grow to {new_size}.")
        self.tensors.extend([None] * more)
        if more:  # A cached launch reads the array that it was planned with, for as long as the stamp is the same.
            self.slots = self.slots + bytes(more * _SLOT_BYTES)

    def columns(self) -> Int64s:
        """The slots as [size, 4]: address, dtype code, origin, numel."""
        return np.frombuffer(self.slots, dtype=np.int64).reshape(-1, 4)

    def stamp(self) -> tuple[int, bytes]:
        """What tells a cached launch that it was planned for this table as it is now."""
        return id(self.tensors), bytes(self.slots)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy has other addresses, so it must be filled afresh.
        return _refill, (self.device, self.tensors, self.columns()[:, 2].tolist())


class StateTable(TensorTable):
    """A table of masters or moments, which may also hold the integers of `compact.py`."""

    __slots__ = ()
    _codes = _ALL_CODES


def _refill(device: torch.device, tensors: list[torch.Tensor | None], origins: list[int]) -> TensorTable:
    table = TensorTable(len(tensors), device)
    for index, tensor in enumerate(tensors):
        if tensor is not None:
            table.put(index, tensor, origins[index])
    return table


@dataclasses.dataclass
class UpdateTables:
    """The tables that an update reads and writes. All but `params` are float32, or float64 where the parameter is.

    In place of float32, a master and all of a parameter's state may be in a form of `compact.py`.
    """

    params: TensorTable
    grads: TensorTable
    masters: TensorTable  # Read for 16-bit parameters only.
    state: tuple[TensorTable, ...]  # The rule's `state_count` tables, in the order of its `state_keys`.


class Scale(NamedTuple):
    """How an update scales each gradient that it reads: `(grad / divisor) * clip`."""

    divisor: float
    clip: float
