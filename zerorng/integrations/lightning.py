"""A Lightning strategy that shards gradients and optimizer state where `DDPStrategy` replicates them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from zerorng import rng
from zerorng._engine.registry import catch_up
from zerorng._signals import StopOnSignal, check_signals
from zerorng.integrations._extras import importing, overriding
from zerorng.integrations._models import TrainedModels
from zerorng.integrations._options import check_options
from zerorng.integrations._seeding import follow_saved_draws, in_common_order, start_streams, start_training
from zerorng.optim import _access
from zerorng.optim._sharded import ShardedOptimizer
from zerorng.rng import _generators

with importing("lightning", "lightning"):
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["SaveOnSignal", "Strategy"]

_RANDOM_STATES = "zerorng_random_states"  # in a checkpoint
_ENDED = "The fit() that this optimizer belonged to has ended. Build a new optimizer in configure_optimizers()."
_OF_THE_JOB = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io", "precision_plugin"),
    *("process_group_backend", "timeout", "start_method"),
)
# These only tune DDP's own exchange, and change no result.
_OF_DDP_TUNING = ("find_unused_parameters", "gradient_as_bucket_view", "static_graph", "bucket_cap_mb")


@overriding
class Strategy(DDPStrategy):
    """A Lightning strategy that shards what `configure_optimizers` returns. Use `Trainer(strategy=Strategy())`.

    Other keywords are `DDPStrategy`'s, such as `timeout` and `start_method`.

    Args:
        zerorng_options: Keywords for `zerorng.ShardedOptimizer`, such as `max_chunk_bytes` or `seed`.
        broadcast_buffers: Copy rank 0's buffers to the other ranks after every step.
    """

    strategy_name = "zerorng"

    def __init__(
        self, *, zerorng_options: Mapping[str, Any] | None = None, broadcast_buffers: bool = True, **kwargs: Any
    ) -> None:
        self._zerorng_options = check_options(zerorng_options)
        for name, value in kwargs.items():
            if name not in _OF_THE_JOB + _OF_DDP_TUNING and value is not None:
                raise ValueError(
                    f"zerorng takes the place of DDP, so {name}={value!r} would have no effect. Leave it out, or put "
                    "it in zerorng_options if it is one of zerorng's."
                )
        super().__init__(**{name: value for name, value in kwargs.items() if name in _OF_THE_JOB})
        self._trained = TrainedModels(self._zerorng_options, bool(broadcast_buffers))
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
        """Have a sampler that Lightning deals out give all ranks one order."""
        module = self.lightning_module
        if module is not None and not module.trainer.sanity_checking:  # Lightning undoes that check's draws.
            self._load_random_states()
        for owner in (dataloader, getattr(dataloader, "batch_sampler", None)):
            sampler = getattr(owner, "sampler", None)
            if type(sampler) is DistributedSamplerWrapper:
                sampler.__class__ = _CommonOrderSampler
        return dataloader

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
        """Hand the model back to plain torch, and free the device's memory. The optimizers can still be saved."""
        self._states_to_load = None
        self._trained.release(_ENDED)
        for optimizer in self._sharded_optimizers():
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


@overriding
class SaveOnSignal(Callback):
    """A callback for zerorng's strategy: at a signal to any rank, finish the step, save a checkpoint and exit.

    It saves to the file `path`, and takes the `signals` of `zerorng.StopOnSignal`. The exit is a `SystemExit` of 128
    plus the signal's number.
    """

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


class _CommonOrderSampler(DistributedSamplerWrapper):
    """A distributed sampler whose wrapped sampler gives the same order on all ranks."""

    def __iter__(self) -> Iterator[Any]:
        start = super().__iter__  # This runs the whole of the wrapped sampler.
        return next(in_common_order(lambda: [start()], self.epoch))


def _admit_assigned_groups(optimizer: ShardedOptimizer) -> None:
    """On a resume, Lightning's fine-tuning callbacks assign to `param_groups` the groups that they had added."""
    held = {id(param.tensor) for param in _access.params(optimizer)}
    groups = optimizer.param_groups
    first = next((i for i, group in enumerate(groups) if any(id(p) not in held for p in group["params"])), len(groups))
    optimizer.param_groups = groups[:first]
    for group in groups[first:]:
        optimizer.add_param_group(group)
