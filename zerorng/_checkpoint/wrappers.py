"""Optimizers that wrap a zerorng one and keep state of their own, as Lookahead does for its slow weights."""

from typing import Any

import torch

from zerorng.optim import _access

WRAPPERS = "wrappers"  # In a sharded optimizer's saved state: each wrapper's own, the outermost first.


def wrappers_state(optimizer: Any) -> list[dict[int, Any]]:
    """Each wrapper's entries, by the numbers of their parameters."""
    params = _access.params(optimizer)
    return [{each.index: own[each.tensor] for each in params if each.tensor in own} for own in _own_states(optimizer)]


def set_wrappers_state(optimizer: Any, saved: list[dict[int, Any]]) -> None:
    for own, entries in zip(_own_states(optimizer), saved, strict=False):
        for param in _access.params(optimizer):
            own.pop(param.tensor, None)
            if param.index in entries:
                own[param.tensor] = entries[param.index]


def _own_states(optimizer: Any) -> list[dict[torch.Tensor, Any]]:
    """Frameworks' proxies have none: theirs is the inner optimizer's."""
    found = []
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        if isinstance(own := vars(optimizer).get("state"), dict) and own is not inner.state:
            found.append(own)
        optimizer = inner
    return found
