"""Transformers' trainers, with gradients and optimizer state sharded where they would use DDP."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zerorng._messages import warn
from zerorng._signals import StopOnSignal, check_signals
from zerorng.integrations import _conditions, _resumes
from zerorng.integrations._extras import importing, overriding
from zerorng.integrations._models import IN_BACKWARD
from zerorng.integrations._options import check_options
from zerorng.integrations._windows import run_order
from zerorng.optim import _access

with importing("transformers", "transformers", "accelerate"):
    import transformers
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from zerorng.integrations._accelerate_windows import is_in_runs_already
    from zerorng.integrations.accelerate import Accelerator, _refuse_rivals

__all__ = ["SaveOnSignal", "Seq2SeqTrainer", "Trainer"]

_APART = (
    "After train(), trainer.model_wrapped is the plain model and no DDP wrapper, so this optimizer steps on each "
    "rank's own gradients and the replicas drift apart. Call zerorng.shard(optimizer, model=trainer.model) on every "
    "rank first."
)


@overriding
class SaveOnSignal(transformers.TrainerCallback):
    """A callback for zerorng's Trainer: at a signal to any rank, finish the step, save a checkpoint and exit.

    It takes the `signals` of `zerorng.StopOnSignal`. The exit is a `SystemExit` of 128 plus the signal's number.
    """

    def __init__(self, *signals: int) -> None:
        self._signals = check_signals(signals)
        self._stop: StopOnSignal | None = None
        self._exit_status: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Start catching signals."""
        if args.save_only_model:
            raise ValueError("SaveOnSignal could not save a run to resume with save_only_model=True. Leave that out.")
        self._close()
        self._stop, self._exit_status = StopOnSignal(*self._signals), None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Ask for a checkpoint, and for no evaluation before it: time may be short."""
        if self._stop is not None and (caught := self._stop.signal) is not None:
            control.should_save, control.should_evaluate, self._exit_status = True, False, 128 + caught

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Exit once every rank has written its part. A launcher ends them all as soon as one has left."""
        if self._exit_status is not None:
            if args.world_size > 1:
                torch.distributed.barrier()
            self._close()
            raise SystemExit(self._exit_status)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Put the old handlers back."""
        self._close()

    def _close(self) -> None:
        if self._stop is not None:
            self._stop.close()
            self._stop = None


@overriding
class Trainer(transformers.Trainer):
    """A `transformers.Trainer` with a sharded optimizer. For another trainer, write `class Mine(Trainer, Other): pass`.

    Args:
        zerorng_options: Keywords for `zerorng.ShardedOptimizer`, such as `max_chunk_bytes`, and `per_exchange` and
            `same_bits`.
    """

    _has_handed_back = False
    _window_size = _window_position = 0

    def __init__(self, *args: Any, zerorng_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._zerorng_options = check_options(zerorng_options)
        for name in ("max_grad_norm", "seed"):
            if name in self._zerorng_options:
                raise ValueError(f"The Trainer has its own {name}. Move it from zerorng_options to TrainingArguments.")
        super().__init__(*args, **kwargs)
        if self.args.n_gpu > 1:
            warn(
                f"One process drives {self.args.n_gpu} GPUs, so zerorng has no ranks to shard over. "
                f"Start the script with torchrun --nproc-per-node {self.args.n_gpu}."
            )

    @property
    def model_wrapped(self) -> Any:
        """The model itself. A script that takes it after `train()` may count on it to average, as DDP's would."""
        model = vars(self)["model_wrapped"]
        if self._has_handed_back and model is not None:
            _access.tell_if_trained_apart(model, _APART)
        return model

    @model_wrapped.setter
    def model_wrapped(self, model: Any) -> None:
        vars(self)["model_wrapped"], self._has_handed_back = model, False

    def create_accelerator_and_postprocess(self) -> None:
        """Build the Trainer's accelerator, and make it zerorng's."""
        for name, library in (("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")):
            if getattr(self.args, name):
                raise ValueError(f"zerorng takes the place of {library}. Leave {name}= out of TrainingArguments.")
        _refuse_rivals({})
        super().create_accelerator_and_postprocess()
        # The Trainer names Accelerate's class, and offers no way to choose another.
        self.accelerator.__class__ = Accelerator
        self.accelerator._adopt(self._zerorng_options)
        if self.args.data_seed is None:  # It would be torch.initial_seed(), which is `seed` only until training starts.
            config = self.accelerator.dataloader_config
            self.accelerator.dataloader_config = dataclasses.replace(config, data_seed=self.args.seed)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer's own optimizer. It is sharded when training starts."""
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise ValueError("This model was split when it was loaded. Load it without distributed_config or tp_plan.")
        name = getattr(self.args.optim, "value", self.args.optim)
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None and name.endswith(("lomo", "_layerwise")):
            other = "sgd" if name == "lomo" else "adafactor" if name == "adalomo" else name.removesuffix("_layerwise")
            raise ValueError(f"optim={name!r} {IN_BACKWARD}. Use optim={other!r}.")
        return super().create_optimizer(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers. Afterwards the model is plain torch, until this trainer or its optimizer is used."""
        result, self._has_handed_back = None, False
        try:
            with (
                _wrapped(self, "get_batch_samples", self._read_window),
                _wrapped(self, "training_step", self._in_window),
            ):
                result = super().train(*args, **kwargs)
            return result
        finally:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, SaveOnSignal):  # No event tells it of an exception.
                    callback._close()
            if self.model is not None:
                self.model.zero_grad()
            # A train() that returns has added up all ranks' statistics, so none is still busy with the last step.
            self.accelerator._hand_models_back(frees_gradient=result is not None)
            self._has_handed_back = self.args.world_size > 1

    def _read_window(self, get_batch_samples: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, items = get_batch_samples(*args, **kwargs)
        windows, loader = self.accelerator._windows, self.accelerator.gradient_state.active_dataloader
        self._window_size, self._window_position = len(batches), 0
        if items is not None and not self.args.average_tokens_across_devices:
            windows.conditions.tell(_conditions.OWN_TOKENS)
        if windows.has_same_bits and windows.per_exchange > 1 and not is_in_runs_already(loader):
            batches = [batches[position] for position in run_order(len(batches), windows.per_exchange)]
        return batches, items

    def _in_window(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        position, size = self._window_position, self._window_size
        if position >= size:  # A subclass's own loop has called it.
            return training_step(*args, **kwargs)
        self._window_position += 1
        with self.accelerator._microbatch(position, size, is_last=position + 1 == size):
            return training_step(*args, **kwargs)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        """Group lengths as without accumulation, which depends on the number of ranks."""
        sampler: Any = super()._get_train_sampler(*args, **kwargs)
        size = self.args.train_batch_size
        is_stock = type(sampler) is LengthGroupedSampler and self.accelerator._windows.has_same_bits
        if is_stock and sampler.batch_size == size * self.args.gradient_accumulation_steps:
            sampler.batch_size = size
        return sampler

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            _resumes.save_run(output_dir, self._describe_run())

    def _load_rng_state(self, checkpoint: str | None) -> None:
        windows = self.accelerator._windows
        saved = _resumes.load_run(checkpoint) if checkpoint and windows.has_same_bits else None
        if saved is not None and _resumes.is_resized(saved):
            _resumes.compare_runs(saved, self._describe_run(), windows)
            _resumes.load_resized_generators(saved["random"])
        else:
            super()._load_rng_state(checkpoint)

    def _describe_run(self) -> Any:
        accumulation, windows = self.args.gradient_accumulation_steps, self.accelerator._windows
        return _resumes.describe_run(windows, accumulation, self.args.device, self._train_batch_size)

    def _wrap_model(self, model: torch.nn.Module, training: bool = True, dataloader: Any = None) -> torch.nn.Module:
        """The Trainer skips `prepare` for a model that an earlier `evaluate` or `train` has compiled."""
        if training:
            self.accelerator._trained.add(model)
        return super()._wrap_model(model, training, dataloader)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Map the file, where the Trainer would put the whole state on every rank's device."""
        paths = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(path.is_file() for path in paths):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        optimizer: Any = self.optimizer
        scheduler: Any = self.lr_scheduler
        optimizer.load_state_dict(torch.load(paths[0], map_location="cpu", weights_only=True, mmap=True))
        scheduler.load_state_dict(torch.load(paths[1], weights_only=True))


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` with a sharded optimizer. It also takes `zerorng_options`."""


@contextlib.contextmanager
def _wrapped(trainer: Trainer, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap a method on the object itself. A subclass that replaces the method would not call an override."""
    own = {name: vars(trainer)[name]} if name in vars(trainer) else {}
    vars(trainer)[name] = partial(wrapper, getattr(trainer, name))
    try:
        yield
    finally:
        del vars(trainer)[name]
        vars(trainer).update(own)
