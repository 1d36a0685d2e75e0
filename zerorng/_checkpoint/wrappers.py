"""Optimizers that wrap a zerorng one and keep state of their own, as Lookahead does for its slow weights."""

from typing import Any

import torch

from zerorng.optim import _access

WRAPPERS = "wrappers"  # In a sharded optimizer's saved state: each wrapper's own, the outermost first.


def owner_of_state(value: Any) -> Any:
    """The zerorng optimizer whose state a wrapper shows as its own, as SAM does; any other value as it is.

    torch's `state_dict()` of such a wrapper would give one rank's slices.
    """
    if not isinstance(value, torch.optim.Optimizer) or _access.is_sharded(value):
        return value
    if type(value).state_dict is torch.optim.Optimizer.state_dict and isinstance(own := vars(value).get("state"), dict):
        for inner in filter(_access.is_sharded, vars(value).values()):
            if own is inner.state or any(own.get(param) is entry for param, entry in inner.state.items()):
                return inner
    return value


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
