"""zerorng in Lightning Fabric. Each of Lightning's two packages supplies the class that this is mixed into."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer

from zerorng.integrations._lightning_common import StrategyMixin
from zerorng.integrations._models import TrainedModels, steps
from zerorng.integrations._seeding import start_streams, start_training
from zerorng.integrations._windows import Windows
from zerorng.optim import _access

if TYPE_CHECKING:
    from lightning.fabric.strategies import DDPStrategy as _Base
else:
    _Base = object


class _Wrapper(nn.Module):
    """What stands where DDP would. Only for a wrapped module does Fabric run marked methods as forward passes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _SyncControl:
    """`fabric.no_backward_sync`. Holding gradients back costs every rank a whole one, so it needs `per_exchange`."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return self._windows.no_sync() if enabled else contextlib.nullcontext()


# What has been set up, oldest first. Fabric has no end of training, so these keep nothing alive. They are not the
# strategy's own, because that is pickled for new processes and copied along with a model.
_models: weakref.WeakKeyDictionary[_Wrapper, TrainedModels] = weakref.WeakKeyDictionary()
_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()


class FabricStrategyMixin(StrategyMixin, _Base):
    """What zerorng changes in Fabric's `DDPStrategy`. Every rank must set up the same things in the same order."""

    def __init__(
        self, *, zerorng_options: Mapping[str, Any] | None = None, broadcast_buffers: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(zerorng_options, broadcast_buffers, kwargs)
        self._backward_sync_control: Any = _SyncControl(self._windows)

    def setup_module(self, module: nn.Module) -> Any:
        """Keep the module equal on all ranks, and average its gradients, whichever optimizer comes to step it."""
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Optimizer], scheduler: Any = None) -> Any:
        """Shard the optimizers in place, so that their schedulers go on working."""
        wrapper = _Wrapper(module)
        trained = _models[wrapper] = self._new_models()
        trained.add(module)
        for optimizer in optimizers:
            self.setup_optimizer(optimizer)
        if any(steps(earlier, module) for earlier in _optimizers if earlier not in optimizers):
            gc.collect()  # An optimizer that the script has dropped must be gone on every rank, or on none.
        trained.introduce(filter(_access.is_training, _optimizers))
        return wrapper, optimizers, scheduler

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Shard the optimizer in place."""
        start_streams(self._zerorng_options)
        stepped = [trained for wrapper, trained in _models.items() if steps(optimizer, wrapper)]
        next(iter(stepped), self._new_models()).shard(optimizer)
        _optimizers[optimizer] = None
        start_training()
        for trained in stepped:
            trained.introduce([optimizer])
        return optimizer

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        """Inside `no_backward_sync`, gradients are sent after every `per_exchange` passes."""
        with self._windows.backward(tensor, _optimizers):
            super().backward(tensor, module, *args, **kwargs)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """The keys are the module's own."""
        return super().get_module_state_dict(_unwrap(module))

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        """The keys are the module's own."""
        super().load_module_state_dict(_unwrap(module), state_dict, strict)

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The whole state, on any rank that asks, as under DDP."""
        return optimizer.state_dict() if _access.is_sharded(optimizer) else super().get_optimizer_state(optimizer)

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Only the rank that writes the optimizers' state gathers it."""
        if not self.is_global_zero:
            state = {name: value for name, value in state.items() if not _access.is_sharded(value)}
        super().save_checkpoint(path, state, *args, **kwargs)

    def _new_models(self) -> TrainedModels:
        return TrainedModels(self._zerorng_options, self._broadcast_buffers)


def _unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, _Wrapper) else module
