"""What DistributedDataParallel does for a model, apart from the gradients that a sharded optimizer averages."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from zerorng import _layout, rng
from zerorng._compat.modules import ignored_by_ddp
from zerorng._startup import broadcast_module
from zerorng.optim import _access
from zerorng.optim._sharded import ShardedOptimizer

_SHARED_OPTIONS = ("max_chunk_bytes", "transport", "timeout")
_by_model: weakref.WeakValueDictionary[int, Replica] = weakref.WeakValueDictionary()


class Replica:
    """One rank's copy of a model, which it keeps equal to the first rank's.

    Its methods are collective, except `release`.
    """

    def __init__(self, model: nn.Module, options: Mapping[str, Any], sync_buffers: bool) -> None:
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
            raise ValueError("The model is wrapped in DistributedDataParallel. zerorng takes its place: remove it.")
        if (former := _by_model.get(id(model))) is not None:
            former.release("The model has been prepared again.")
        _by_model[id(model)] = self
        self.model, self.sync_buffers = model, sync_buffers
        self._options = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        self._keepers: list[ShardedOptimizer] = []
        self._group_counts: weakref.WeakKeyDictionary[ShardedOptimizer, int] = weakref.WeakKeyDictionary()
        self._hooks: list[Any] = []
        self._has_started = False

    def attach(self, optimizers: Iterable[ShardedOptimizer]) -> None:
        """Do what these optimizers leave undone. Call it again when there are more."""
        if _layout.world()[1] == 1:
            return
        self._keep_loose_gradients()
        if not self._has_started:
            held = _access.held_parameters()
            frozen = [(name, param) for name, param in self.model.named_parameters() if id(param) not in held]
            self._broadcast([*frozen, *(self.model.named_buffers() if self.sync_buffers else ())])
            self._has_started = True
        own = set(map(id, self.model.parameters()))
        for optimizer in optimizers:
            steps_model = any(id(param) in own for group in optimizer.param_groups for param in group["params"])
            if steps_model and optimizer not in self._group_counts:
                self._group_counts[optimizer] = len(optimizer.param_groups)
                self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def broadcast_buffers(self) -> None:
        """Copy the first rank's buffers, unless that is switched off."""
        if self.sync_buffers and _layout.world()[1] > 1:
            self._broadcast(self.model.named_buffers())

    def release(self, reason: str) -> None:
        """Leave the model to plain torch, without waiting for other ranks."""
        while self._hooks:
            self._hooks.pop().remove()
        self._group_counts.clear()
        while self._keepers:
            _access.detach(self._keepers.pop(), reason)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if self._group_counts[optimizer] != len(optimizer.param_groups):
            # A new group may have taken parameters from a keeper, which then lets go of all of them.
            self._group_counts[optimizer] = len(optimizer.param_groups)
            self._keep_loose_gradients()
        # DDP does this before the next forward pass. Here all ranks are sure to come, and no module needs a hook.
        self.broadcast_buffers()

    def _keep_loose_gradients(self) -> None:
        """Give trainable parameters that no optimizer holds to one that never steps.

        Their gradients are then averaged, so that a norm over the whole model is DDP's, and an optimizer that we
        never saw raises where it would have trained each replica on its own batches.
        """
        held = _access.held_parameters()
        loose = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad and id(p) not in held]
        if loose:
            with rng.seeded(0):  # The real optimizer may be yet to come: leave the generators as they are.
                self._keepers.append(ShardedOptimizer(loose, torch.optim.SGD, lr=0.0, **self._options))

    def _broadcast(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        ignored = ignored_by_ddp(self.model)
        chosen = nn.Module()
        for name, tensor in tensors:
            if name not in ignored:
                # Through `.data`, so that a graph which has saved a buffer can still run backward.
                chosen.register_buffer("/" + name.replace(".", "/"), tensor.data)
        if next(chosen.buffers(), None) is not None:
            broadcast_module(chosen, max_chunk_bytes=self._options.get("max_chunk_bytes"))
