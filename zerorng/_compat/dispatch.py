"""The dispatcher: whether a tracer, a transform or a mode stands between an operator and its kernel."""

from __future__ import annotations

import torch
from torch import Tensor

_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_keyset = torch._C._dispatch_keys

with torch.inference_mode(False), torch._C._DisableTorchDispatch():
    _PLAIN_CPU = _keyset(torch.empty(0, device="cpu")).raw_repr()


def is_transformed() -> bool:
    """Whether this runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether operations are being recorded or faked, so that a value made in Python would become a constant."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return _has_modes() and any(torch._C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES)


def dispatches_plainly(*tensors: Tensor) -> bool:
    """Whether an operator on these would go straight from autograd to its CPU kernel."""
    if _has_modes() or is_transformed() or torch.jit.is_tracing() or torch.overrides.has_torch_function(tensors):
        return False
    return all(_keyset(tensor).raw_repr() == _PLAIN_CPU for tensor in tensors)


def _has_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0
