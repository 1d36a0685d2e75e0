"""Parameter groups' values as plain data, for ranks to compare and to pass on."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import torch


def describe(groups: list[dict[str, Any]], keys: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The values under `keys`, by group."""
    return {
        f"group {number}": {key: _plain(group[key]) for key in keys if key in group}
        for number, group in enumerate(groups)
    }


def adopt(groups: list[dict[str, Any]], described: dict[str, dict[str, Any]]) -> None:
    """Take on another rank's values, where they differ from this rank's."""
    for group, values in zip(groups, described.values(), strict=True):
        for key, value in values.items():
            if _plain(group.get(key)) != value:
                if isinstance(group.get(key), torch.Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = tuple(value) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, bool | str | None):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return float(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return type(value).__name__
