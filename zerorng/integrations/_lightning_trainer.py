"""zerorng in Lightning's Trainer. Each of Lightning's two packages supplies the classes that these are mixed into."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from zerorng import rng
from zerorng._engine.registry import catch_up
from zerorng._signals import StopOnSignal, check_signals
from zerorng.integrations import _lightning_data, _resumes
from zerorng.integrations._lightning_common import StrategyMixin
from zerorng.integrations._models import TrainedModels
from zerorng.integrations._seeding import follow_saved_draws, start_streams, start_training
from zerorng.optim import _access
from zerorng.optim._sharded import ShardedOptimizer
from zerorng.rng import _generators
from zerorng.rng import _hooks as rng_hooks

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_RANDOM_STATES, _RUN = "zerorng_random_states", "zerorng_run"  # in a checkpoint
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
        self._resumes_epoch = False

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
        dataloader = super().process_dataloader(dataloader)
        if self._has_windows() and self._trainer.training:
            return _lightning_data.in_windows(dataloader, self._trainer, self._windows, self._sampler_class)
        return dataloader

    def on_train_start(self) -> None:
        """Load the random state, if no loader had to be made, and find a resumed run's place in the data."""
        self._load_random_states()
        if self._resumes_epoch:
            self._resumes_epoch = False
            _lightning_data.resume_epoch(self._trainer)
        super().on_train_start()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """The whole of it is the model's forward pass, as under DDP, so its draws are each replica's own."""
        if self._has_windows():
            self._start_microbatch()
        return _ForwardPass()(super().training_step, *args, **kwargs)

    def post_training_step(self) -> None:
        """The micro-batch's draws end here. Activation checkpointing brings them back for the backward pass."""
        self._windows.finish_draws()
        super().post_training_step()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Gradients are still sent, which keeps them sharded, but only after every `per_exchange` passes."""
        with self._windows.no_sync():
            yield

    def backward(self, closure_loss: torch.Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As in Lightning. Only the pass itself is scaled, and none that a hook may make before or after it."""
        module: Any = self.lightning_module
        plugin, optimizers = self.precision_plugin, self._training_optimizers()
        self.pre_backward(closure_loss)
        loss = plugin.pre_backward(closure_loss, module)
        may_scale = _is_lightnings(module.backward, plugin.backward)
        with self._windows.backward(loss, optimizers, may_scale=may_scale) as factor:
            plugin.backward(loss if factor == 1 else loss * factor, module, optimizer, *args, **kwargs)
        self._windows.finish_microbatch()
        loss = plugin.post_backward(loss, module)
        self.post_backward(loss)
        return loss

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Key the batch's draws on the clock alone. After a resume, validation and loaders have drawn differently."""
        if not self._has_windows():
            rng.advance()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Add every rank's random state and the size of a step, unless only the weights are saved."""
        if "optimizer_states" in checkpoint:
            checkpoint = checkpoint | {_RANDOM_STATES: self._gather_random_states(), _RUN: self._describe_run()}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Count the batches that are done as this number of ranks would have."""
        checkpoint = super().load_checkpoint(*args, **kwargs)
        saved = checkpoint.get(_RUN) if self._has_windows() and self._trainer.state.fn == "fit" else None
        self._resumes_epoch = saved is not None
        if saved is not None and _resumes.is_resized(saved):
            self._resumes_epoch = _resumes.compare_runs(saved, self._describe_run(), self._windows)
            if self._resumes_epoch:
                _lightning_data.recount_batches(checkpoint, saved["ranks"], self.world_size)
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizers and the random state. A checkpoint of another strategy has only the first."""
        for optimizer in self._sharded_optimizers():
            _admit_assigned_groups(optimizer)
        # `train_dataloader()` is yet to come. A split in it must draw what it drew in the first run.
        with _generators.preserved():
            for each, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                each.load_state_dict(state)  # Lightning would also move it all to the GPU, even if offloaded.
        self._states_to_load = checkpoint.get(_RANDOM_STATES)

    def on_train_end(self) -> None:
        """Wait for a rank whose hooks still read the gradient, since `teardown` drops that."""
        super().on_train_end()
        catch_up("the end of fit()")

    def teardown(self) -> None:
        """Hand the model back to plain torch, and free the device's memory. The optimizers keep their state."""
        self._states_to_load, self._resumes_epoch = None, False
        self._windows.stop(self._training_optimizers())
        self._trained.release(_ENDED)
        for optimizer in self._sharded_optimizers():
            _access.pause(optimizer)
            _access.leave_device(optimizer, _ENDED)
        super().teardown()

    def _gather_random_states(self) -> list[Any]:
        """zerorng's own collectives first send what `per_exchange` holds, which would change the order of the sums."""
        if not self._windows.is_holding:
            return rng.gather_states()
        states: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(states, rng_hooks.local_state())
        return states

    def _load_random_states(self) -> None:
        states, self._states_to_load = self._states_to_load, None
        if states is not None:
            if "draws" not in self._zerorng_options:
                follow_saved_draws(states)
            if self._has_windows() and len(states) != self.world_size:
                _resumes.load_resized_generators(states[0])
            else:
                rng.load_states(states)

    @property
    def _trainer(self) -> Any:
        module: Any = self.lightning_module
        return module.trainer

    def _has_windows(self) -> bool:
        """With manual optimization, only the module knows which batches make up a step."""
        module = self.lightning_module
        return self._windows.has_same_bits and module is not None and module.automatic_optimization

    def _start_microbatch(self) -> None:
        trainer, windows = self._trainer, self._windows
        size, done = trainer.accumulate_grad_batches, trainer.fit_loop.epoch_loop.batch_progress.current.ready
        optimizers, models = self._training_optimizers(), self._trained.models
        windows.start_microbatch(
            (done - 1) % size,
            size,
            is_last=not windows.may_hold,
            is_float16=str(self.precision_plugin.precision).startswith("16"),
            optimizers=optimizers,
            models=models,
        )
        is_last = trainer.is_last_batch or done == trainer.num_training_batches
        for loader in _lightning_data.training_loaders(trainer):
            _lightning_data.check_loader(loader, windows, last_batch=done if is_last else None)

    def _describe_run(self) -> Any:
        return _resumes.describe_run(self._windows, self._trainer.accumulate_grad_batches, self.root_device)

    def _training_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*self._sharded_optimizers(), *self._trained.stand_ins]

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


def _is_lightnings(*methods: Any) -> bool:
    """Whether the script has replaced none of them. Its own `backward` may add to the loss that it is given."""
    packages = {getattr(method, "__module__", "").partition(".")[0] for method in methods}
    return packages <= {"lightning", "pytorch_lightning", "lightning_fabric"}
