"""How an optimizer class of torch's may be sharded. For any other, `_foreign/` finds out."""

from typing import Any

import torch

from zerorng._compat.optimizers import Muon
from zerorng.optim._options import ELEMENTS, NONE, TENSORS
from zerorng.optim._state_format import TORCH_KEYS, StateFormat

_optim = torch.optim
_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop", "Rprop", "ASGD")
_KNOWN: dict[type, str] = {getattr(_optim, name): ELEMENTS for name in _ELEMENTWISE}
_KNOWN |= {_optim.Adafactor: TENSORS, Muon: TENSORS}
_KNOWN_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
REFUSED = {
    _optim.LBFGS: "LBFGS can't be sharded: it searches along one direction over all parameters, and keeps one history "
    'for them all. Give torch.optim.LBFGS to zerorng.shard() with partition="none".',
    _optim.SparseAdam: "SparseAdam can't be sharded: it updates only the rows in a sparse gradient, and zerorng's "
    "gradients are dense. Use zerorng.optim.Adam, which also takes sparse embedding gradients.",
}


def is_foreign(optimizer_class: Any, partition: Any) -> bool:
    """Whether a class is not one of torch's. It raises for anything that can't be sharded at all."""
    if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, _optim.Optimizer):
        raise TypeError(
            f"optimizer_class={optimizer_class!r} must be a class such as torch.optim.AdamW, not an instance."
        )
    for refused, reason in REFUSED.items():
        if issubclass(optimizer_class, refused) and (refused, partition) != (_optim.LBFGS, NONE):
            raise ValueError(reason)
    if optimizer_class.__module__.startswith("zerorng."):
        name = optimizer_class.__name__
        raise TypeError(f"optimizer_class={name} is sharded already. Use it directly, or pass torch.optim's class.")
    if hasattr(optimizer_class, "fused_backward"):
        raise ValueError(
            f"{optimizer_class.__name__} updates the weights inside backward, before the ranks' gradients can be "
            "averaged, so replicas would drift apart. Use an optimizer that updates them in step()."
        )
    return optimizer_class not in _KNOWN


def state_format_of(optimizer_class: type, partition: str | None) -> StateFormat:
    """The format of the state of one of torch's classes. It raises if the class can't run with this partition."""
    known, name = _KNOWN[optimizer_class], optimizer_class.__name__
    if known == TENSORS and partition == ELEMENTS:
        raise ValueError(f'{name} is not elementwise, so partition="elements" would give wrong updates. Leave it out.')
    is_whole = (partition or known) != ELEMENTS
    return StateFormat(is_whole, _KNOWN_SCALARS, steps_are_tensors=True, keys=TORCH_KEYS, everywhere=partition == NONE)
