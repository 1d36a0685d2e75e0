"""zerorng in Lightning's Trainer. Each of Lightning's two packages supplies the classes that these are mixed into."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from zerorng import rng
from zerorng._engine.registry import catch_up
from zerorng._signals import StopOnSignal, check_signals
from zerorng.integrations._lightning_common import StrategyMixin
from zerorng.integrations._models import TrainedModels
from zerorng.integrations._seeding import follow_saved_draws, start_streams, start_training
from zerorng.optim import _access
from zerorng.optim._sharded import ShardedOptimizer
from zerorng.rng import _generators

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_RANDOM_STATES = "zerorng_random_states"  # in a checkpoint
_ENDED = "The fit() that this optimizer belonged to has ended. Build a new optimizer in configure_optimizers()."


class TrainerStrategyMixin(StrategyMixin, _Base):
    """What zerorng changes in the Trainer's `DDPStrategy`."""

    strategy_name = "zerorng"

    def __init__(
        self, *, zerorng_options: Mapping[str, Any] | None = None, broadcast_buffers: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(zerorng_options, broadcast_buffers, kwargs)
        self._trained = TrainedModels(self._zerorng_options, self._broadcast_buffers)
        self._states_to_load: Any = None

    def configure_ddp(self) -> None:
        """Leave the model unwrapped."""
        if self.model is None:
            raise RuntimeError("The strategy has no model yet. Pass it to Trainer(strategy=...), and call fit().")
        self._trained.add(self.model)
        start_streams(self._zerorng_options)

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Shard the module's optimizers in place, so that its schedulers go on working."""
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            if optimizer.param_groups:  # For a module without optimizers, Lightning has a stand-in with none.
                self._trained.shard(optimizer)
        self.optimizers = self.optimizers  # Lightning's proxies derive from each optimizer's class: make them afresh.
        start_training()
        self._trained.introduce(self._sharded_optimizers())

    def process_dataloader(self, dataloader: object) -> object:
        """Load the random state, now that the loader has been made."""
        module = self.lightning_module
        if module is not None and not module.trainer.sanity_checking:  # Lightning undoes that check's draws.
            self._load_random_states()
        return super().process_dataloader(dataloader)

    def on_train_start(self) -> None:
        """Load the random state, if no loader had to be made."""
        self._load_random_states()
        super().on_train_start()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """The whole of it is the model's forward pass, as under DDP, so its draws are each replica's own."""
        return _ForwardPass()(super().training_step, *args, **kwargs)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Key the batch's draws on the clock alone. After a resume, validation and loaders have drawn differently."""
        rng.advance()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Add every rank's random state, unless only the weights are saved."""
        if "optimizer_states" in checkpoint:
            checkpoint = checkpoint | {_RANDOM_STATES: rng.gather_states()}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizers and the random state. A checkpoint of another strategy has only the first."""
        for optimizer in self._sharded_optimizers():
            _admit_assigned_groups(optimizer)
        # `train_dataloader()` is yet to come. A split in it must draw what it drew in the first run.
        with _generators.preserved():
            super().load_optimizer_state_dict(checkpoint)
        self._states_to_load = checkpoint.get(_RANDOM_STATES)

    def on_train_end(self) -> None:
        """Wait for a rank whose hooks still read the gradient, since `teardown` drops that."""
        super().on_train_end()
        catch_up("the end of fit()")

    def teardown(self) -> None:
        """Hand the model back to plain torch, and free the device's memory. The optimizers keep their state."""
        self._states_to_load = None
        self._trained.release(_ENDED)
        for optimizer in self._sharded_optimizers():
            _access.pause(optimizer)
            _access.leave_device(optimizer, _ENDED)
        super().teardown()

    def _load_random_states(self) -> None:
        states, self._states_to_load = self._states_to_load, None
        if states is not None:
            if "draws" not in self._zerorng_options:
                follow_saved_draws(states)
            rng.load_states(states)

    def _sharded_optimizers(self) -> list[ShardedOptimizer]:
        return [optimizer for optimizer in self.optimizers if isinstance(optimizer, ShardedOptimizer)]


class SaveOnSignalMixin:
    """The hooks of a callback that saves a checkpoint and exits at a signal."""

    def __init__(self, path: str | os.PathLike[str], *signals: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"SaveOnSignal takes the checkpoint's path first, not {path!r}.")
        self._path, self._signals = os.fspath(path), check_signals(signals)
        self._stops: list[StopOnSignal] = []

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Start catching signals, before any loader has workers."""
        self._stops.append(StopOnSignal(*self._signals))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Take them again. Lightning has set handlers in between, which would start collectives in mid-step."""
        self._stops.append(StopOnSignal(*self._signals))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """The news comes only with a step, so no accumulated gradient is left behind."""
        if (caught := self._stops[-1].signal) is not None:
            trainer.save_checkpoint(self._path, weights_only=False)
            raise SystemExit(128 + caught)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Put the old handlers back."""
        while self._stops:
            self._stops.pop().close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        """Put the old handlers back."""
        self.on_fit_end(trainer, pl_module)


class _ForwardPass(torch.nn.Module):
    """A module that runs any function, which so counts as a forward pass."""

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _admit_assigned_groups(optimizer: ShardedOptimizer) -> None:
    """On a resume, Lightning's fine-tuning callbacks assign to `param_groups` the groups that they had added."""
    held = {id(param.tensor) for param in _access.params(optimizer)}
    groups = optimizer.param_groups
    first = next((i for i, group in enumerate(groups) if any(id(p) not in held for p in group["params"])), len(groups))
    optimizer.param_groups = groups[:first]
    for group in groups[first:]:
        optimizer.add_param_group(group)
