"""One training script for each trainer. Each knows of the number of ranks only to choose its accumulation.

A step has `microbatches` micro-batches of two samples. A script returns its final weights, and what it was told.
"""

import logging
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import zerorng
from tests.integrations import support, test_transformers

STEPS_AN_EPOCH = 2


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


class Noisy(torch.nn.Module):
    """Odd sizes, a tied weight, a layer that few batches use, and draws from every global generator."""

    def __init__(self, norm=False):
        super().__init__()
        self.body, self.head, self.rare = torch.nn.Linear(5, 37), torch.nn.Linear(37, 3), torch.nn.Linear(3, 3)
        self.dropout, self.norm = torch.nn.Dropout(0.3), torch.nn.BatchNorm1d(37) if norm else torch.nn.Identity()

    def forward(self, inputs):
        hidden = self.dropout(self.norm(self.body(inputs.to(self.body.weight.dtype))).tanh())
        outputs = self.head(hidden) + (hidden @ self.body.weight)[:, :3] * np.random.rand()
        return self.rare(outputs) if random.random() < 0.3 else outputs


def loss_of(model, batch):
    return (model(batch[0]) - batch[1] + torch.randn(3) / 10).square().mean()


class Augmenting(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        inputs, *rest = super().__getitem__(index)
        return inputs + torch.randn(5), *rest


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def loader_of(microbatches, extra_samples=0, order="shuffled", augments=False, **settings):
    data = support.regression_data(2 * microbatches * STEPS_AN_EPOCH + extra_samples)
    if order == "zerorng's":
        return zerorng.data.loader(data, 2, microbatches, stop_step=STEPS_AN_EPOCH, check=False, **settings)
    data = Stream(data) if order == "stream" else Augmenting(*data.tensors) if augments else data
    sampler = support.GlobalShuffle(len(data)) if order == "global" else None
    return DataLoader(data, 2, shuffle=order == "shuffled", sampler=sampler, **settings)


def bytes_sent(optimizer):
    return getattr(optimizer, "optimizer", optimizer).last_step.gradient_bytes_sent


@support.with_warnings
def with_transformers(folder, microbatches=6, extra_samples=0, options=None, resume=None, per_token=True, **settings):
    def extras(model):
        samples = test_transformers.sentences(2 * microbatches * STEPS_AN_EPOCH + extra_samples)
        samples = [{name: row % 31 if name == "input_ids" else row for name, row in each.items()} for each in samples]
        for each in samples:
            each["labels"] = each["labels"].masked_fill(each["labels"] > 30, 0)
        return {"train_dataset": samples, "zerorng_options": options}

    settings |= {"gradient_accumulation_steps": microbatches // ranks(), "dropout": 0.3, "extras": extras}
    settings |= {"eval_strategy": "steps", "eval_steps": 2, "warmup_steps": 1, "save_steps": 1}
    trainer = test_transformers.build(folder, save_strategy="no" if resume else "steps", **settings)
    trainer.model_accepts_loss_kwargs = per_token
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
    return {"weights": support.weights_of(trainer.model), "sent": bytes_sent(trainer.optimizer)}


@support.with_warnings
def with_trl(folder, resume=None):
    """Supervised fine-tuning with LoRA, whose loss multiplies by the number of ranks itself."""
    from tests.integrations import test_finetuning

    settings = {"gradient_accumulation_steps": 6 // ranks(), "num_train_epochs": 3, "save_steps": 1}
    settings |= {"adapter": lambda: test_finetuning.lora(lora_dropout=0.3)} | test_finetuning.ADAMW
    trainer = test_finetuning.build(folder, False, save_strategy="steps", **settings)
    trainer.train_dataset = trainer.train_dataset.select(range(12))
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-1"))
    return {"weights": support.weights_of(trainer.model)}


SCHEDULES = {
    "lambda": lambda optimizer, times: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: 1 - at / (9 * times)),
    "steps": lambda optimizer, times: torch.optim.lr_scheduler.StepLR(optimizer, 2 * times, 0.5),
    "unscaled": lambda optimizer, _: torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5),
}


@support.with_warnings
def with_accelerate(
    folder, microbatches=6, options=None, resume=None, schedule="lambda", scaler=False, dtype=torch.float32, **data
):
    """It saves in the middle of the second of three epochs."""
    from accelerate.state import AcceleratorState, GradientState
    from accelerate.utils import set_seed

    from zerorng.integrations.accelerate import Accelerator

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accumulation = microbatches // ranks()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation, zerorng_options=options)
    if scaler:  # Accelerate makes one only on a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**16)
    set_seed(7, device_specific=data.pop("device_specific", False))
    model = Noisy().to(dtype)
    if data.pop("compiles", False):
        model.body.compile(backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = SCHEDULES[schedule](optimizer, accelerator.num_processes)
    loaders = loader_of(microbatches, **data), DataLoader(range(23), 2)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(model, optimizer, scheduler, *loaders)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(1 if resume else 0, 3):
        loader.set_epoch(epoch)
        skipped = accumulation if resume and epoch == 1 else 0
        for done, batch in enumerate(
            accelerator.skip_first_batches(loader, skipped) if skipped else loader, skipped + 1
        ):
            with accelerator.accumulate(model):
                with torch.autocast("cpu", torch.float16, enabled=scaler):
                    loss = loss_of(model, batch)
                accelerator.backward(loss)
                if accelerator.sync_gradients and not scaler:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if (epoch, done) == (1, accumulation):
                accelerator.save_state(folder)
        assert torch.cat([accelerator.gather_for_metrics(each) for each in held_out]).tolist() == list(range(23))
    return {"weights": support.weights_of(model), "sent": bytes_sent(optimizer)}


@support.with_warnings
def with_lightning(folder, microbatches=6, options=None, resume=None, norm=False, settings=None, **data):
    """Of three epochs, it resumes after the first, or else `at_step`."""
    import lightning

    from zerorng.integrations.lightning import Strategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Noisy(norm)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, self.trainer.estimated_stepping_batches)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

        def training_step(self, batch):
            return loss_of(self.net, batch)

        def validation_step(self, batch):
            self.log("validation", self.net.body(batch[0]).mean(), sync_dist=True)

        def on_after_backward(self):
            if self.trainer.is_global_zero and not options:
                self.norm = self.net.head.weight.grad.norm().item()

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    lightning.seed_everything(7, verbose=False)
    at_step = data.pop("at_step", None)
    when = {"every_n_train_steps": at_step} if at_step else {"save_on_train_epoch_end": data.pop("at_epoch_end", True)}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}" if at_step else "{epoch}", save_top_k=-1, auto_insert_metric_name=False, **when
    )
    given = {"accelerator": "cpu", "devices": ranks(), "max_epochs": 3, "logger": False, "callbacks": [saving]}
    given |= {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 1}
    given |= {"accumulate_grad_batches": microbatches // ranks(), "gradient_clip_val": 0.5}
    trainer, module = (
        lightning.Trainer(strategy=Strategy(zerorng_options=options), **given | (settings or {})),
        Module(),
    )
    held_out = DataLoader(support.regression_data(6), 2)
    try:
        trainer.fit(
            module, loader_of(microbatches, **data), held_out, ckpt_path=resume and resume / f"{at_step or 0}.ckpt"
        )
    finally:
        os.environ.pop("PL_GLOBAL_SEED")
    return {"weights": support.weights_of(module), "sent": bytes_sent(trainer.optimizers[0])}
