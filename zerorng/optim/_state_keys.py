"""Telling an optimizer class's own state from what a program or a wrapper keeps beside it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from zerorng._compat.tensors import local_tensor
from zerorng._grads.params import ParamTable
from zerorng.optim._state_format import MASTER, Entries, StateFormat

KEPT = "unsharded_state"  # In the first group of a saved optimizer: the keys that every rank had whole.


class StateKeys:
    """The record of who made each key of the parameters' state.

    The class's tensors are cut, whoever assigns them. The program's own, such as Lookahead's slow weights, are *kept*:
    every rank has them whole, since they are used with whole parameters. A key belongs to the one who first used it.
    """

    def __init__(self, format: StateFormat) -> None:
        self._format = format
        self._of_class: set[Any] = {"step", MASTER, *format.scalars, *format.keys}
        self._of_program: set[Any] = set()

    def is_class_key(self, key: Any) -> bool:
        return key in self._of_class

    def note_given(self, keys: Iterable[Any]) -> None:
        """These are in an entry that the class is about to get."""
        self._of_program.update(key for key in keys if key not in self._of_class)

    def note_made(self, keys: Iterable[Any]) -> None:
        """These are in an entry that has come from the class."""
        if not self._format.has_all_keys:
            self._of_class.update(key for key in keys if key not in self._of_program)

    def kept(self, params: ParamTable, entries: Entries) -> list[Any] | None:
        """The program's keys, but for those under which it keeps slices; None if it has no keys at all."""
        kinds: dict[Any, set[str]] = defaultdict(set)
        for param in params:
            for key, value in list(entries.get(param.tensor, {}).items()):
                if key not in self._of_class:
                    shape = local_tensor(value).shape if isinstance(value, torch.Tensor) else None
                    is_slice = shape == self._format.shape(param)
                    kinds[key].add("whole" if shape == param.shape else "slice" if is_slice else "other")
        whole = [key for key, found in kinds.items() if "slice" not in found or "other" in found]
        return sorted(whole, key=repr) if kinds else None


def is_kept(format: StateFormat, key: Any, listed: list[Any] | None) -> bool:
    """Whether a saved key goes whole to every rank. Plain torch's state dicts have none `listed`."""
    if key in ("step", MASTER) or key in format.keys:
        return False
    return format.has_all_keys if listed is None else key in listed
