"""Introducing a framework's models to its optimizers, in whichever order it prepares them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from zerorng import _layout, rng
from zerorng._compat.modules import uncompiled
from zerorng.integrations._options import OF_THE_TRAINER
from zerorng.optim import _access
from zerorng.optim._convert import shard

IN_BACKWARD = "updates the weights during backward, from gradients that have not been averaged"
_SHARED_OPTIONS = ("max_chunk_bytes", "transport", "timeout")


class TrainedModels:
    """The models that a framework would have wrapped in DDP. Each becomes `model=` of the optimizers that step it.

    One that no sharded optimizer steps gets a stand-in optimizer, which has nothing of its own to train. `shard` and
    `introduce` are collective.
    """

    def __init__(self, options: Mapping[str, Any], broadcast_buffers: bool) -> None:
        self._options = {name: value for name, value in options.items() if name not in ("seed", *OF_THE_TRAINER)}
        self._broadcast_buffers = broadcast_buffers
        self._models: dict[int, nn.Module] = {}
        self._stand_ins: dict[int, torch.optim.Optimizer] = {}

    @property
    def stand_ins(self) -> list[torch.optim.Optimizer]:
        return list(self._stand_ins.values())

    @property
    def models(self) -> list[nn.Module]:
        return list(self._models.values())

    def add(self, model: nn.Module) -> None:
        bare = uncompiled(model)
        self._models[id(bare)] = bare

    def shard(self, optimizer: torch.optim.Optimizer) -> None:
        """Shard this very optimizer, so that its schedulers go on working."""
        if any(base.__name__ in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer") for base in type(optimizer).__mro__):
            raise ValueError(f"{type(optimizer).__name__} {IN_BACKWARD}. Use an optimizer that updates in step().")
        if _access.is_sharded(optimizer):
            _access.resume(optimizer, is_new_run=True)
        models = [model for model in self._models.values() if steps(optimizer, model)]
        shard(optimizer, model=models, broadcast_buffers=self._broadcast_buffers, **self._options)
        shard(optimizer, model=[])  # The framework would have shared nothing else, so nothing else is compared.

    def introduce(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Do for every model what these sharded optimizers don't do yet. Call it again when there are more."""
        optimizers = list(optimizers)
        for key, model in self._models.items():
            steppers = [optimizer for optimizer in optimizers if steps(optimizer, model)]
            for optimizer in steppers:
                shard(optimizer, model=model, broadcast_buffers=self._broadcast_buffers)
            if steppers and key in self._stand_ins:
                _access.detach(self._stand_ins.pop(key), "Another optimizer looks after this model.")
            elif not steppers and key not in self._stand_ins and _layout.world()[1] > 1:
                self._stand_ins[key] = self._stand_in(model)

    def release(self, reason: str) -> None:
        """Forget the models, without waiting for other ranks."""
        self._models.clear()
        while self._stand_ins:
            _access.detach(self._stand_ins.popitem()[1], reason)

    def _stand_in(self, model: nn.Module) -> torch.optim.Optimizer:
        device = next((param.device for param in model.parameters()), None)
        optimizer = torch.optim.SGD([torch.empty(0, device=device)], lr=0.0)
        options = {name: self._options[name] for name in _SHARED_OPTIONS if name in self._options}
        with rng.seeded(0):  # The real optimizer may be yet to come: leave the generators as they are.
            return shard(optimizer, model=model, broadcast_buffers=self._broadcast_buffers, **options)


def steps(optimizer: torch.optim.Optimizer, model: nn.Module) -> bool:
    """Whether the optimizer holds any of the model's parameters."""
    own = set(map(id, model.parameters()))
    return any(id(param) in own for group in optimizer.param_groups for param in group["params"])
