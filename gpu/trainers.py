"""Checks of the three frameworks. Each accumulates all the samples in a step, so that their order can't matter."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from gpu.check import SKIPPED
from gpu.rank import Job
from gpu.support import INPUTS, OPTIONS, mlp, numbers, require, require_match
from zerorng import ShardedOptimizer

_EPOCHS, _BATCH, _LR, _CLIP = 3, 4, 1.0, 0.1
_PASSES = 3  # a step. Dividing by it rounds, so the passes are scaled.


class _Model(nn.Module):
    """`mlp` with its loss, as Transformers wants it."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = mlp("cpu")

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        return {"loss": (self.layers(inputs) - 1).square().mean()}


def with_accelerate(job: Job) -> str:
    if missing := _missing("accelerate"):
        return missing
    from zerorng.integrations.accelerate import Accelerator

    accelerator = Accelerator(cpu=not job.has_gpu, gradient_accumulation_steps=_PASSES, zerorng_options=OPTIONS)
    model = _Model()
    optimizer = torch.optim.SGD(model.parameters(), lr=_LR)
    model, prepared, loader = accelerator.prepare(model, optimizer, DataLoader(_samples(job), _BATCH))
    for _ in range(_EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), _CLIP)
                prepared.step()
                prepared.zero_grad()
    return _compare(job, model, optimizer)


def with_transformers(job: Job) -> str:
    if missing := _missing("accelerate", "transformers"):
        return missing
    from transformers import TrainingArguments

    from zerorng.integrations.transformers import Trainer

    model = _Model()
    settings: dict[str, Any] = {"optim": "sgd", "learning_rate": _LR, "lr_scheduler_type": "constant"}
    settings |= {"num_train_epochs": _EPOCHS, "per_device_train_batch_size": _BATCH, "max_grad_norm": _CLIP}
    settings |= {"use_cpu": not job.has_gpu, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(str(job.folder / "transformers"), gradient_accumulation_steps=_PASSES, **settings)
    trainer = Trainer(
        model, arguments, train_dataset=_samples(job), zerorng_options=OPTIONS | {"per_exchange": _PASSES}
    )
    trainer.train()
    return _compare(job, model, trainer.optimizer.optimizer)


def with_lightning(job: Job) -> str:
    if missing := _missing("lightning"):
        return missing
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    from zerorng.integrations.lightning import Strategy

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = _Model()

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=_LR)

    hosts = job.size if job.is_sharing else 1
    trainer = lightning.Trainer(
        strategy=Strategy(zerorng_options=OPTIONS, cluster_environment=TorchElasticEnvironment()),
        accelerator="cuda" if job.has_gpu else "cpu",
        num_nodes=hosts,
        devices=job.size // hosts,
        max_epochs=_EPOCHS,
        accumulate_grad_batches=_PASSES,
        gradient_clip_val=_CLIP,
        barebones=True,
    )
    trainer.fit(module := Module(), DataLoader(_samples(job), _BATCH))
    return _compare(job, module, trainer.optimizers[0])


def _missing(*packages: str) -> str | None:
    return next((f"{SKIPPED}{name} is not installed" for name in packages if not importlib.util.find_spec(name)), None)


def _samples(job: Job) -> Any:
    return [{"inputs": row} for row in numbers("samples", shape=(_BATCH * _PASSES * job.size, INPUTS))]


def _compare(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer) -> str:
    require(isinstance(optimizer, ShardedOptimizer), f"The framework trained with a {type(optimizer).__name__}.")
    plain, inputs = _Model(), torch.stack([sample["inputs"] for sample in _samples(job)])
    reference = torch.optim.SGD(plain.parameters(), lr=_LR)
    for _ in range(_EPOCHS):
        plain(inputs)["loss"].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), _CLIP)
        reference.step()
        reference.zero_grad()
    return require_match(model.parameters(), plain.parameters())
