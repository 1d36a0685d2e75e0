"""Noticing an edit of `state_dict()`'s tensors, which are the live ones in plain torch and a copy here."""

from typing import Any

import torch

from zerorng._compat.tensors import version_of
from zerorng._messages import logger


class CopyWatch:
    """A watch on the tensors of the last state dict, until the next step or load. It keeps none of their memory."""

    def __init__(self) -> None:
        self._watched: list[tuple[str, torch.Tensor, int]] = []
        self._has_told = False

    def watch(self, states: dict[str, dict[str, Any]]) -> None:
        """`states` are by the parameters' names."""
        self._watched, nothing = [], torch.empty(0, device="cpu")
        for name, state in states.items():
            for key, value in state.items():
                if type(value) is torch.Tensor and not value.is_inference() and not self._has_told:
                    alias = value.detach()
                    alias.data = nothing  # It still shares the count of writes.
                    self._watched.append((f"{key!r} of {name}", alias, version_of(alias)))

    def forget(self) -> None:
        self._watched = []

    def check(self) -> None:
        """A program may mean to edit only its copy, so this is no warning, which some turn into errors."""
        if edited := next((what for what, alias, version in self._watched if version_of(alias) != version), None):
            self._has_told = True
            logger.warning(
                f"{edited} was edited in what optimizer.state_dict() returned. That is a copy, so this step did not "
                "see the edit. To change the state, enter `with optimizer.full_state(p) as state:` on every rank, or "
                "call load_state_dict(). If you mean the copy, clone the tensor first."
            )
        self.forget()
