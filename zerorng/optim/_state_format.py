"""The form that an optimizer's state takes on one rank."""

from dataclasses import dataclass
from typing import Any

import torch

from zerorng import _ops
from zerorng._compat.tensors import local_tensor
from zerorng._grads.params import FUSED_DTYPES, ShardedParam
from zerorng._ops import compact
from zerorng.optim._options import ELEMENTS, NONE, STATE_BITS, TENSORS
from zerorng.optim._state_codes import CodedMoment
from zerorng.optim._state_slice import plain

MASTER = "master"  # The key of a 16-bit parameter's master, or of its remainder, wherever state is saved.
# All that the classes of torch.optim keep for a parameter.
TORCH_KEYS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum", "square_avg", "grad_avg"}
    | {"acc_delta", "prev", "step_size", "ax", "row_var", "col_var", "variance", "step", "mu_product", "eta", "mu"}
)
_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False, "momentum_buffer": True}  # of the moments that may be compact
_MASTER_DTYPES = {32: torch.float32, 16: torch.int16, 8: torch.int8}
_CPU = torch.device("cpu")

Entries = dict[torch.Tensor, dict[str, Any]]


@dataclass(frozen=True)
class StateFormat:
    """The form of a parameter's state: which entries are sharded, and each one's shape, dtype and device.

    Moments have one FP32 value, or wider, for each element, unless their parameter's `state_bits` are fewer. Updaters,
    `state_dict()` and checkpoints all ask here.
    """

    whole_tensors: bool  # Each parameter has one owner, which keeps the state in the parameter's own shape.
    scalars: frozenset[str]  # The entries that are one value for a whole parameter.
    steps_are_tensors: bool = False  # Old versions of torch saved them as numbers.
    keys: frozenset[str] = frozenset()  # The entries that the class is known to make.
    everywhere: bool = False  # With `whole_tensors`: every replica is the owner.
    packages: frozenset[str] = frozenset()  # Those of a class that is not torch's, whose state may hold their objects.
    rule: _ops.Rule | None = None  # The class's fused kernel, which the next two need.
    bits: int = 32  # The `state_bits` of a group that has none of its own.
    offloads: bool = False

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

    def device_for(self, device: torch.device) -> torch.device:
        """Where the state of parameters on `device` is kept."""
        return _CPU if self.offloads else device

    def new_moments(self, wanted: list[tuple[ShardedParam, str]]) -> list[torch.Tensor]:
        """Zeros for each of these parameters' keys, for the fused kernels, in one allocation for each dtype."""
        made: dict[int, torch.Tensor] = {}
        for bits, dtype in ((32, torch.float32), (16, torch.bfloat16), (8, torch.uint8)):
            chosen = [(place, param, key) for place, (param, key) in enumerate(wanted) if param.state_bits == bits]
            numels = [param.stop - param.start for _, param, _ in chosen]
            sizes = list(map(compact.coded_bytes, numels)) if bits == 8 else numels
            tensors = _ops.persistent_zeros(sizes, dtype, self.device_for(chosen[0][1].device)) if chosen else []
            for (place, param, key), zeros in zip(chosen, tensors, strict=True):
                shape = self.shape(param)
                made[place] = CodedMoment.of(zeros, shape, _IS_SIGNED[key]) if bits == 8 else _shaped(zeros, shape)
        return [made[place] for place in range(len(wanted))]

    def master_dtype(self, param: ShardedParam) -> torch.dtype:
        """That of a 16-bit parameter's master, which for compact state is a remainder."""
        return _MASTER_DTYPES[param.state_bits]

    def as_master(self, param: ShardedParam, saved: torch.Tensor) -> torch.Tensor:
        """A saved master in this form. A remainder that has to grow stays one until a step, which has the weight."""
        saved, dtype = saved.to(self.device_for(param.device)), self.master_dtype(param)
        if not saved.is_floating_point():
            return saved if dtype in (saved.dtype, torch.float32) else compact.resized(saved, param.dtype, dtype)
        return saved.float() if dtype.is_floating_point else compact.remainder_of(saved.float(), param.dtype, dtype)

    def group_problem(self, group: dict[str, Any], where: str, defaults: dict[str, Any]) -> str | None:
        """Why a group's state can't be kept in this way, if it can't."""
        bits = self.bits if "state_bits" in defaults else group.get("state_bits", self.bits)
        if isinstance(bits, bool) or bits not in STATE_BITS:
            return f"state_bits={bits!r} in {where} is unknown. Use 32, 16 or 8."
        if (asked := "offload=True" if self.offloads else f"state_bits={bits}" if bits != 32 else None) is None:
            return None
        if self.rule is None or not self.rule.covers(group):
            return f"{asked} is for Adam and AdamW without amsgrad, and for SGD, which {where} is not. Leave it out."
        wide = [param for param in group["params"] if param.requires_grad and param.dtype not in FUSED_DTYPES]
        if self.offloads and wide:
            return f"offload=True can't update {where}'s {wide[0].dtype} parameter. Give it to another optimizer."
        return None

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
        device, bits = self.device_for(param.device), param.state_bits
        if isinstance(tensor, CodedMoment):
            if (bits, tensor.device, tensor.has_sign) == (8, device, _IS_SIGNED[key]):
                return tensor
            tensor = tensor.decoded()
        if bits != 8:
            return tensor.to(device, torch.float32 if bits == 32 else torch.bfloat16).contiguous()
        codes = torch.zeros(compact.coded_bytes(tensor.numel()), dtype=torch.uint8, device=device)
        compact.encode_into(codes, tensor.detach(), _IS_SIGNED[key])
        return CodedMoment.of(codes, self.shape(param), _IS_SIGNED[key])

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
        if param.state_bits != 32 and param.holds_state and key in _IS_SIGNED and value.shape == self.shape(param):
            return self.as_moment(param, key, value)
        dtype = param.dtype if value.is_complex() else param.sum_dtype if is_real else None
        return value.to(self.device_for(param.device), dtype)


def _shaped(flat: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return flat if flat.shape == shape else flat.view(shape)  # A needless view takes half a kilobyte.
