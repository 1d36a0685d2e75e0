"""The form that an optimizer's state takes on one rank."""

from dataclasses import dataclass
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.tensors import local_tensor
from zerorng._grads.params import ShardedParam
from zerorng.optim._options import ELEMENTS, NONE, TENSORS
from zerorng.optim._state_slice import plain

MASTER = "master"  # The key of a 16-bit parameter's FP32 master, wherever state is saved.
# All that the classes of torch.optim keep for a parameter.
TORCH_KEYS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg", "grad_avg"}
    | {"acc_delta", "prev", "step_size", "ax", "row_var", "col_var", "variance", "step", "mu_product", "eta", "mu"}
)

Entries = dict[torch.Tensor, dict[str, Any]]


@dataclass(frozen=True)
class StateFormat:
    """The form of a parameter's state: which entries are sharded, and each one's shape, dtype and device.

    Moments have one FP32 value, or wider, for each element. Updaters, `state_dict()` and checkpoints all ask here.
    """

    whole_tensors: bool  # Each parameter has one owner, which keeps the state in the parameter's own shape.
    scalars: frozenset[str]  # The entries that are one value for a whole parameter.
    steps_are_tensors: bool = False  # Old versions of torch saved them as numbers.
    keys: frozenset[str] = frozenset()  # The entries that the class is known to make.
    everywhere: bool = False  # With `whole_tensors`: every replica is the owner.
    packages: frozenset[str] = frozenset()  # Those of a class that is not torch's, whose state may hold their objects.

    @property
    def partition(self) -> str:
        return NONE if self.everywhere else TENSORS if self.whole_tensors else ELEMENTS

    @property
    def has_all_keys(self) -> bool:
        """Whether an entry that is not in `keys` must be the program's."""
        return self.keys == TORCH_KEYS

    def is_sharded(self, key: str, value: Any) -> bool:
        """Whether this entry has one value for each element, and is cut where the parameter is."""
        return key == MASTER or (not self.whole_tensors and isinstance(value, torch.Tensor) and key not in self.scalars)

    def shape(self, param: ShardedParam) -> tuple[int, ...]:
        """The shape of this rank's part of a parameter, and of its moments."""
        if self.whole_tensors:
            return tuple(param.shape) if param.holds_state else (0,) * max(len(param.shape), 1)
        start, stop = param.element_range()
        return (stop - start,)

    def new_moments(self, params: list[ShardedParam], device: torch.device) -> list[torch.Tensor]:
        """A moment of zeros for each of these parameters, for the fused kernels, in one allocation."""
        made = _ops.persistent_zeros([param.stop - param.start for param in params], torch.float32, device)
        return [zeros.view(self.shape(param)) for param, zeros in zip(params, made, strict=True)]

    def own_part(self, param: ShardedParam, value: Any) -> Any:
        """A value that was found under one of the class's keys, with a whole tensor cut down to this rank's part."""
        if not isinstance(value, torch.Tensor):
            return value
        local = plain(local_tensor(value))
        if local.shape != param.shape or local.shape == self.shape(param):
            return local
        start, stop = param.element_range()
        return local.detach().to_dense().reshape(-1)[start:stop].view(self.shape(param))

    def as_moment(self, param: ShardedParam, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that was found in the state, as the fused kernels need it."""
        if (tensor := plain(tensor)).shape != self.shape(param):
            raise ValueError(
                f"state[{key!r}] of {param.name} has shape {tuple(tensor.shape)}. It must have the parameter's "
                f"shape, {tuple(param.shape)}, or that of this rank's slice, {self.shape(param)}."
            )
        return tensor.to(param.device, torch.float32).contiguous()

    def as_loaded(self, param: ShardedParam, key: str, value: Any) -> Any:
        """A saved value on the device, and in the precision, that the update needs."""
        if self.packages and self.whole_tensors:
            return value  # The class's own load_state_dict() sees to it.
        if key == "step" and not isinstance(value, torch.Tensor) and self.steps_are_tensors:
            return torch.tensor(float(value), dtype=torch.float32, device="cpu")
        if not isinstance(value, torch.Tensor):
            return value
        is_real = value.is_floating_point()
        if key == "step" or key in self.scalars:
            return value.to("cpu", torch.promote_types(value.dtype, torch.float32) if is_real else None)
        return value.to(param.device, param.dtype if value.is_complex() else param.sum_dtype if is_real else None)
