"""An `Accelerator` that shards gradients and optimizer state where Accelerate's own uses DDP."""

# mypy: disable-error-code="import-untyped"
from __future__ import annotations

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from zerorng import _layout
from zerorng._messages import warn
from zerorng.integrations import _resumes
from zerorng.integrations._extras import importing, overriding
from zerorng.integrations._models import TrainedModels
from zerorng.integrations._options import check_options
from zerorng.integrations._seeding import start_streams, start_training
from zerorng.integrations._windows import Windows
from zerorng.optim import _access
from zerorng.optim._join import join
from zerorng.optim._sharded import ShardedOptimizer

with importing("accelerate", "accelerate"):
    import accelerate
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import DDPCommunicationHookType, DistributedType, parse_flag_from_env

    from zerorng.integrations import _accelerate_data, _accelerate_schedulers, _accelerate_windows

__all__ = ["Accelerator"]

# For each library that does the sharding itself: the Accelerator's arguments, and `accelerate launch`'s variable.
_RIVALS = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
}


@overriding
class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator`, with its arguments, whose `prepare` shards the optimizers and uses no DDP.

    Args:
        zerorng_options: Keywords for `zerorng.ShardedOptimizer`, such as `max_chunk_bytes` or `seed`, and
            `per_exchange` and `same_bits`.
    """

    dataloader_config: Any

    def __init__(self, *args: Any, zerorng_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        options = check_options(zerorng_options)
        _refuse_rivals(inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        self._adopt(options)

    def _adopt(self, options: dict[str, Any]) -> None:
        """The rest of the constructor. The Trainer calls it on the accelerator that it has built."""
        _refuse_settings(self)
        self._zerorng_options = options
        self._trained = TrainedModels(options, self.ddp_handler is None or self.ddp_handler.broadcast_buffers)
        self._windows = Windows(options)
        self._is_seeded = self._is_preparing = False
        if "torch" in self.rng_types or self.device.type in self.rng_types:
            warn(
                f"rng_types={self.rng_types} copies rank 0's generator to all ranks when an epoch starts, so replicas "
                "share that step's dropout masks. Leave it out: zerorng keeps samplers in step."
            )

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """As in Accelerate. Every rank must call it."""
        placements = [None] * len(args) if device_placement is None else list(device_placement)
        if len(placements) != len(args):
            raise ValueError(f"device_placement has {len(placements)} entries for {len(args)} objects. Give one each.")
        # Optimizers go last. Their models must be on the device, and loaders must take the seeds that they always took.
        order = sorted(range(len(args)), key=lambda place: isinstance(args[place], torch.optim.Optimizer))
        self._is_preparing = True
        try:
            done = super().prepare(*(args[i] for i in order), device_placement=[placements[i] for i in order])
        finally:
            self._is_preparing = False
        if any(isinstance(item, torch.nn.Module | torch.optim.Optimizer) for item in args):
            self._cover_models()
        return done if len(args) == 1 else tuple(done[order.index(place)] for place in range(len(args)))

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """As in Accelerate, without DDP. Every rank must call it, unless it is for evaluation."""
        is_trained = not evaluation_mode and any(param.requires_grad for param in model.parameters())
        if is_trained:
            self._trained.add(model)
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        if is_trained:
            self._cover_models()
        return prepared

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        """Shard this very optimizer, so that its schedulers go on working. Every rank must call it."""
        self._is_seeded &= not self._optimizers  # The script may have set a new seed for a new run.
        self._seed_once()
        self._trained.shard(_unwrap(optimizer))
        start_training()
        # The state is on the parameters' device. Placing it would gather all of it on every rank.
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        self._cover_models()
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """As in Accelerate. After `load_state` on another number of ranks, it goes on as in the saved run."""
        prepared = super().prepare_scheduler(scheduler)
        if self._windows.has_same_bits:
            _accelerate_schedulers.adopt_scheduler(prepared, self._windows.conditions)
        return prepared

    @contextlib.contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """As in Accelerate. The block is one micro-batch, whose draws don't depend on the rank that runs it."""
        size = self.gradient_accumulation_steps
        position = self.step % size
        with super().accumulate(*models), contextlib.ExitStack() as microbatch:
            if not self._windows.is_in_microbatch:  # Else it is inside another such block, or the Trainer's step.
                loader = self.gradient_state.active_dataloader
                _accelerate_windows.note_microbatch(loader, position, size, self._windows)
                microbatch.enter_context(self._microbatch(position, size, is_last=self.sync_gradients))
            yield

    @contextlib.contextmanager
    def no_sync(self, model: Any) -> Iterator[None]:
        """Gradients are still sent, which keeps them sharded, but only after every `per_exchange` passes."""
        with super().no_sync(model), self._windows.no_sync():
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """As in Accelerate. After a Trainer's `train()`, it first has the optimizers take their models back."""
        optimizers, windows = self._training_optimizers(), self._windows
        for optimizer in optimizers:
            _access.resume(optimizer)
        if not windows.is_in_microbatch:
            has_steps = bool(self._sharded_optimizers()) and not self.optimizer_step_was_skipped
            windows.check_bare_pass(accumulates=self.gradient_accumulation_steps > 1, has_steps=has_steps)
        may_scale = loss.numel() == 1 and kwargs.get("gradient") is None
        with windows.backward(loss, optimizers, may_scale=may_scale) as factor:
            # Multiplying the loss would come after Accelerate's division, on the way back, and so too late.
            super().backward(loss, **kwargs | ({} if factor == 1 else {"gradient": torch.full_like(loss, factor)}))

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Accelerate. A sampler that shuffles with a global generator gives all ranks one order.

        A loader of `zerorng.data` has this rank's batches only, so it is not split again.
        """
        if _accelerate_data.is_split_already(data_loader):
            placed = kwargs.get("device_placement", next(iter(args), None))
            data_loader = _accelerate_data.prepare_whole(data_loader, self, placed)
        is_new = not getattr(data_loader, "_is_accelerate_prepared", False)
        is_alone = is_new and self._windows.has_same_bits and self.num_processes == 1
        if is_alone and not self.use_seedable_sampler and not self.dispatch_batches:
            _accelerate_windows.seed_sampler_as_for_several_ranks(data_loader)
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        _accelerate_data.keep_order_common(loader, len(self._dataloaders), even_alone=is_alone)
        return self._in_windows(loader)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """As in Accelerate, but the next step's dropout is that of the unbroken run."""
        loader = super().skip_first_batches(dataloader, num_batches)
        _accelerate_data.continue_epoch(dataloader)
        if num_batches:
            _accelerate_data.spare_default_generator(loader)
        return self._in_windows(loader)

    @contextlib.contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Iterator[None]:
        """`zerorng.join` over all that has been prepared."""
        shards = [shard for loader in self._dataloaders if (shard := _accelerate_data.shard_of(loader)) is not None]
        self._windows.stop(self._training_optimizers())
        with contextlib.ExitStack() as restore:
            for shard in shards if even_batches is not None else ():
                restore.callback(setattr, shard, "even_batches", shard.even_batches)
                shard.even_batches = even_batches
            with join(*self._schedulers, *([] if self.scaler is None else [self.scaler])):
                yield

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """As in Accelerate. Only ranks that write the optimizers' state gather it."""
        on_each_node = self.project_configuration.save_on_each_node
        optimizers: list[Any] = self._optimizers
        if not (is_writer := self.is_local_main_process if on_each_node else self.is_main_process):
            self._optimizers: list[Any] = []
        try:
            folder = super().save_state(*args, **kwargs)
        finally:
            self._optimizers = optimizers
        if is_writer:
            shuffles = _accelerate_windows.shuffle_states(self._dataloaders)
            strides = _accelerate_schedulers.strides(self._schedulers)
            _resumes.save_run(folder, self._describe_run() | {"shuffles": shuffles, "strides": strides})
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """As in Accelerate, through the CPU: the device needs room for this rank's slices only."""
        folders: list[str] = []
        with self.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            result = super().load_state(*args, **{"map_location": "cpu", **kwargs})
        if (saved := _resumes.load_run(folders[0])) is not None and self._windows.has_same_bits:
            self._go_on_from(saved)
        return result

    def free_memory(self, *objects: Any) -> Any:
        """As in Accelerate. The next optimizer starts from the script's latest seed."""
        self._windows.stop(self._training_optimizers())
        self._trained.release("The accelerator has let go of this model.")
        self._is_seeded = False
        return super().free_memory(*objects)

    @contextlib.contextmanager
    def _microbatch(self, position: int, size: int, *, is_last: bool) -> Iterator[None]:
        """One of this rank's `size` micro-batches of a step. The Trainer has its own count."""
        windows, optimizers = self._windows, self._training_optimizers()
        windows.start_microbatch(
            position,
            size,
            is_last=is_last,
            is_float16=self.scaler is not None,
            optimizers=optimizers,
            models=self._trained.models,
        )
        try:
            if windows.is_in_microbatch:
                _accelerate_windows.check_loader(self.gradient_state.active_dataloader, windows)
            yield
        finally:
            windows.finish_microbatch()

    def _in_windows(self, loader: Any) -> Any:
        if self._windows.has_same_bits:
            _accelerate_windows.adopt_loader(loader, self._windows.per_exchange)
        return loader

    def _describe_run(self) -> Any:
        return _resumes.describe_run(self._windows, self.gradient_accumulation_steps, self.device)

    def _go_on_from(self, saved: dict[str, Any]) -> None:
        """Mend what Accelerate has loaded, and add what it has not saved."""
        _accelerate_windows.load_shuffle_states(self._dataloaders, saved["shuffles"])
        if _resumes.is_resized(saved):
            self.step = 0  # It counted another accumulation, and a new rank has not loaded it at all.
            _resumes.load_resized_generators(saved["random"])
            if not _resumes.compare_runs(saved, self._describe_run(), self._windows):
                return
        _accelerate_schedulers.follow_strides(self._schedulers, saved["strides"])

    def _seed_once(self) -> None:
        if not self._is_seeded:
            seed = start_streams(self._zerorng_options)
            if self.dataloader_config.data_seed is None:  # It would be torch.initial_seed(), which every step changes.
                self.dataloader_config = dataclasses.replace(self.dataloader_config, data_seed=seed % 2**63)
            self._is_seeded = True

    def _cover_models(self) -> None:
        if not self._is_preparing:
            self._trained.introduce(self._sharded_optimizers())

    def _hand_models_back(self, *, frees_gradient: bool) -> None:
        """Leave the models to plain torch until the optimizers, or `backward`, are used again."""
        self._windows.stop(self._training_optimizers())
        for optimizer in self._training_optimizers():
            _access.pause(optimizer, frees_gradient=frees_gradient)

    def _training_optimizers(self) -> list[torch.optim.Optimizer]:
        return self._sharded_optimizers() + self._trained.stand_ins

    def _sharded_optimizers(self) -> list[torch.optim.Optimizer]:
        return [inner for item in self._optimizers if isinstance(inner := _unwrap(item), ShardedOptimizer)]


def _unwrap(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _refuse_rivals(arguments: Mapping[str, Any]) -> None:
    for library, (names, variable) in _RIVALS.items():
        given = [name for name in names if arguments.get(name) is not None]
        if given or parse_flag_from_env(variable):
            cure = f"Leave out {given[0]}" if given else f"Launch without it ({variable} is set; see accelerate config)"
            raise ValueError(f"zerorng takes the place of {library}, and can't run with it. {cure}.")


def _refuse_settings(accelerator: Accelerator) -> None:
    if accelerator.distributed_type == DistributedType.XLA:
        raise ValueError("zerorng does not run on XLA devices. Use accelerate.Accelerator there.")
    config = accelerator.parallelism_config
    if config is not None and config.total_size != config.dp_replicate_size:
        raise ValueError(f"zerorng needs every rank to be a whole replica, but got {config}. Leave that out.")
    handler = accelerator.ddp_handler
    if handler is not None and handler.comm_hook != DDPCommunicationHookType.NO:
        raise ValueError(f"comm_hook={handler.comm_hook} belongs to DDP, whose place zerorng takes. Leave it out.")
    ranks = max(_layout.world()[1], int(os.environ.get("WORLD_SIZE", 1)))
    if ranks != accelerator.num_processes:
        raise ValueError(
            f"The job has {ranks} ranks, but Accelerate sees {accelerator.num_processes}, so all would read the same "
            "batches. On CPUs, pass cpu=True to the Accelerator, or use_cpu=True to TrainingArguments."
        )
