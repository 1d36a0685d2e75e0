"""zerorng's Strategy against Lightning's DDPStrategy."""

import functools
import itertools
import logging
import random
import signal

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import zerorng
from tests.integrations import support
from tests.integrations.support import Net, refusal, regression_data

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import (  # noqa: E402
    BackboneFinetuning,
    GradientAccumulationScheduler,
    LearningRateMonitor,
    ModelCheckpoint,
)
from lightning.pytorch.loggers import CSVLogger  # noqa: E402
from lightning.pytorch.plugins import MixedPrecision  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402

from zerorng.integrations.lightning import SaveOnSignal, Strategy  # noqa: E402

scenarios = support.Scenarios()
KINDS = (Strategy, support.regrouping(DDPStrategy))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("lightning"))


def sgd(net):
    optimizer = torch.optim.SGD([p for p in net.parameters() if p.requires_grad], lr=0.1, momentum=0.9)
    return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def adamw(net):
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Module(lightning.LightningModule):
    def __init__(self, build, dropout):
        super().__init__()
        self.net, self.build = Net(dropout), build
        self.record = {"losses": [], "norms": [], "rates": [], "seen": [], "validated": [], "python": []}

    @property
    def backbone(self):
        return self.net.body

    def configure_optimizers(self):
        return self.build(self.net)

    def training_step(self, batch, index):
        inputs, targets, numbers = batch
        loss = (self.net(inputs) - targets).square().mean()
        self.record["losses"].append(loss.item())
        self.record["seen"] += numbers.tolist()
        self.record["python"].append(random.random())
        return loss

    def validation_step(self, batch, index):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.record["validated"].append(loss.item())
        self.log("validation", loss, sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        norms = lightning.pytorch.utilities.grad_norm(self, 2)
        self.record["norms"].append(float(norms["grad_2.0_norm_total"]))
        self.record["rates"].append(optimizer.param_groups[-1]["lr"])


class Manual(Module):
    """Two optimizers, each with its own pass, as in a GAN."""

    def __init__(self, build, dropout):
        super().__init__(None, dropout)
        self.automatic_optimization = False

    def configure_optimizers(self):
        lower = [self.net.body.weight, *self.net.norm.parameters()]
        return torch.optim.SGD(lower, lr=0.1), torch.optim.Adam(self.net.head.parameters(), lr=0.01)

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch, index))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()


def start(kind, build=sgd, *, module=Module, dropout=0.0, sampler=None, seed=3, strategy=(), resume=None, **settings):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # Unequal weights, which must be made equal.
    model = module(build, dropout)
    lightning.seed_everything(seed, verbose=False)
    defaults = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": False, "enable_checkpointing": False}
    defaults |= {"enable_progress_bar": False, "enable_model_summary": False}
    has_own_loader = settings.pop("has_own_loader", False)
    settings = {name: value() if callable(value) else value for name, value in settings.items()}
    trainer = lightning.Trainer(strategy=kind(**dict(strategy)) if kind else "auto", **defaults | settings)
    loader = DataLoader(regression_data(), batch_size=4, shuffle=sampler is None, sampler=sampler)
    trainer.fit(
        model, None if has_own_loader else loader, DataLoader(regression_data(8), batch_size=4), ckpt_path=resume
    )
    return trainer, model


@support.with_warnings
def train(*args, **kwargs):
    trainer, model = start(*args, **kwargs)
    state = sum(map(support.state_numel, trainer.optimizers))
    return model.record | {"weights": support.weights_of(model), "masks": model.net.masks, "state": state}


CLIPPED = {"build": adamw, "gradient_clip_val": 0.5, "accumulate_grad_batches": 4}
COMPARED = {
    "sgd": {},
    "adamw, clipped and accumulated": CLIPPED,
    "clipped by value": {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
    "a layer that no optimizer holds": {"build": lambda net: sgd(net.head)},
    "buffers left alone": {"strategy": {"broadcast_buffers": False}},
    # In 16 bits, the last bit of a weight decides roundings, so long runs part ways.
    "bf16": {"precision": "bf16-mixed", "max_steps": 3},
    "a scaler": {
        "plugins": lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**10)),
        "gradient_clip_val": 0.5,
        "max_steps": 2,
    },
    # DDP would copy buffers once a batch, and zerorng after each of the two steps.
    "two optimizers by hand": {
        "module": Manual,
        "strategy": {"find_unused_parameters": True, "broadcast_buffers": False},
    },
}


@scenarios.on_two_ranks
def compared(folder):
    return {name: [train(kind, **way) for kind in KINDS] for name, way in COMPARED.items()}


@pytest.mark.parametrize("name", COMPARED)
def test_it_trains_as_ddp_does(results, name):
    (ours, stock), (other, other_stock) = (by_name[name] for by_name in results["compared"])
    assert ours["state"] + other["state"] == stock["state"] > ours["state"]
    assert set(ours["warnings"]) <= set(stock["warnings"])
    assert ours["validated"] == pytest.approx(stock["validated"], rel=1e-5)
    support.assert_same_run(ours, stock)
    support.assert_same_run(other | {"weights": {}}, other_stock | {"weights": {}})
    if COMPARED[name].get("strategy", {}).get("broadcast_buffers", True):
        support.assert_equal_weights(ours, other)


def test_the_settings_under_test_take_effect(results):
    runs = {name: ours for name, (ours, _) in results["compared"][1].items()}
    assert max(runs["adamw, clipped and accumulated"]["norms"]) > 0.5
    assert runs["sgd"]["rates"][-1] == 0.05
    for name in ("bf16", "buffers left alone", "clipped by value"):
        assert runs[name]["losses"][:3] != runs["sgd"]["losses"][:3]


class Separable(Module):
    """Without BatchNorm, a step's gradient does not depend on how its samples are cut into batches."""

    def __init__(self, build, dropout):
        super().__init__(build, dropout)
        self.net.norm.train = lambda mode: self.net.norm
        self.net.norm.training = False


class Adversarial(Separable):
    def on_before_backward(self, loss):
        self.record.setdefault("own", []).append(torch.autograd.grad(loss, self.net.head.bias, retain_graph=True)[0])

    def on_after_backward(self):
        self.net.head(torch.ones(37)).square().mean().backward()


class Penalised(Separable):
    def backward(self, loss):
        (loss + self.net.head.weight.square().mean()).backward()


SCALED = {
    "three a step, in runs": {"strategy": {"zerorng_options": {"per_exchange": 3}}},
    "a pass in a hook": {"module": Adversarial},
    "the module's own backward": {"module": Penalised},
    "an accumulation that changes": {
        "accumulate_grad_batches": 1,
        "callbacks": lambda: [GradientAccumulationScheduler({0: 5, 1: 3})],
    },
}


@scenarios.on_two_ranks
def scaled(folder):
    def both(way):
        way = {"module": Separable, "accumulate_grad_batches": 3} | way
        if way["module"] is Adversarial:  # DDP would not average a pass that has no forward of its own.
            alone = way | {"strategy": {"zerorng_options": {"same_bits": False}}}
            return train(Strategy, **way), train(Strategy, **alone)
        return train(Strategy, **way), train(DDPStrategy, **way | {"strategy": {}})

    return {name: both(way) for name, way in SCALED.items()}


@pytest.mark.parametrize("name", SCALED)
def test_an_odd_accumulation_has_ddps_samples_and_gradients(results, name):
    for ours, stock in (found[name] for found in results["scaled"]):
        assert ours["seen"] != stock["seen"] and sorted(ours["seen"][:24]) == sorted(stock["seen"][:24])
        torch.testing.assert_close(*([each["norms"], each["weights"]] for each in (ours, stock)), rtol=1e-5, atol=1e-6)
        if "own" in stock:
            torch.testing.assert_close(sum(ours["own"]), sum(stock["own"]))


def test_backward_passes_of_the_modules_own_are_told_of(results):
    told = {
        name: [notice.split(": ")[1][:24] for notice in ours["notices"]]
        for name, (ours, _) in results["scaled"][0].items()
    }
    assert told["a pass in a hook"] == ["a micro-batch made sever"]
    assert told["the module's own backward"] == ["the script's own backwar"]
    assert told["three a step, in runs"] == told["an accumulation that changes"] == []


class Thawing(BackboneFinetuning):
    def finetune_function(self, pl_module, epoch, optimizer):
        super().finetune_function(pl_module, epoch, optimizer)
        pl_module.backbone.requires_grad_(epoch >= 1)  # Lightning's callback freezes it again on a resume.


def saving(folder, *callbacks):
    checkpoint = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    return {"enable_checkpointing": True, "callbacks": [checkpoint, *callbacks]}


@scenarios.on_two_ranks
def resumed(folder):
    monitored = saving(folder / "ours", LearningRateMonitor()) | {"logger": CSVLogger(folder), "log_every_n_steps": 1}
    runs = {"unbroken": train(Strategy, **CLIPPED, dropout=0.5, **monitored)}
    runs["again"] = train(Strategy, **CLIPPED, dropout=0.5, resume=folder / "ours/0.ckpt")
    train(DDPStrategy, **CLIPPED, **saving(folder / "stock"))
    runs["crossed"] = [train(kind, **CLIPPED, resume=folder / "stock/0.ckpt") for kind in KINDS]

    def thawing():
        return {"max_epochs": 3} | saving(folder / "thawed", Thawing(1, lambda epoch: 1.0))

    runs["thawed"] = train(Strategy, dropout=0.5, **thawing())
    runs["thawed again"] = train(Strategy, dropout=0.5, **thawing(), resume=folder / "thawed/1.ckpt")
    return runs


class Signalled(Module):
    def __init__(self, build, dropout):
        super().__init__(build, dropout)
        support.signal_in_forward(self.net, rank=1, number=5)


@scenarios.on_two_ranks
def signalled(folder):
    """The step that follows the signal is the epoch's last. Lightning can't resume a plain loader in mid-epoch."""
    path, heard = folder / "signalled.ckpt", []
    signal.signal(signal.SIGUSR1, lambda number, _: heard.append(number))
    with pytest.raises(SystemExit) as stop:
        train(Strategy, **CLIPPED, dropout=0.5, module=Signalled, callbacks=[SaveOnSignal(path)])
    signal.raise_signal(signal.SIGUSR1)
    assert heard == [signal.SIGUSR1]
    step = torch.load(path, weights_only=False)["global_step"]
    return stop.value.code, step, train(Strategy, **CLIPPED, dropout=0.5, resume=path, callbacks=[SaveOnSignal(path)])


def test_a_signal_to_one_rank_saves_a_run_that_goes_on_as_the_unbroken_one(results):
    for (status, step, again), runs in zip(results["signalled"], results["resumed"], strict=True):
        assert (status, step) == (143, 2)
        support.assert_continues(again, runs["unbroken"])


def test_a_resume_matches_with_dropout_on(results):
    for runs in results["resumed"]:
        support.assert_continues(runs["again"], runs["unbroken"])
        assert runs["again"]["python"] == runs["unbroken"]["python"][6:]


def test_it_resumes_from_a_stock_checkpoint(results):
    support.assert_same_run(*results["resumed"][0]["crossed"])


def test_a_backbone_that_a_callback_thaws_is_trained_on_all_ranks_and_resumes(results):
    first, second = results["resumed"]
    assert first["thawed"]["state"] + second["thawed"]["state"] == results["compared"][0]["sgd"][1]["state"]
    support.assert_equal_weights(first["thawed"], second["thawed"])
    support.assert_continues(first["thawed again"], first["thawed"])


def test_replicas_get_distinct_dropout(results):
    support.assert_distinct_masks([runs["unbroken"] for runs in results["resumed"]])


@scenarios.on_two_ranks
def shuffled(folder):
    return train(Strategy, sampler=support.GlobalShuffle(48))


def test_a_sampler_on_the_global_generator_still_covers_each_epoch(results):
    support.assert_epochs_cover(results["shuffled"], 48)


class Splitting(Module):
    def train_dataloader(self):
        self.record["drawn"] = support.split_and_draws()
        return DataLoader(regression_data(8), batch_size=4)

    def training_step(self, batch, index):
        self.record.setdefault("noise", []).append(torch.rand(()).item())
        return super().training_step(batch, index)

    def on_train_batch_end(self, *_):
        self.record.setdefault("between", []).append(torch.rand(()).item())


@scenarios.on_two_ranks
def split(folder):
    way = {"module": Splitting, "has_own_loader": True}
    runs = {"unbroken": train(Strategy, **way, **saving(folder / "split")), "afterwards": support.split_and_draws()}
    runs["again"] = train(Strategy, **way, resume=folder / "split/0.ckpt")
    apart = {"zerorng_options": {"draws": None}}
    runs["apart"] = train(Strategy, **way, strategy=apart, **saving(folder / "apart"))
    return runs | {"apart again": train(Strategy, **way, resume=folder / "apart/0.ckpt")}


def test_a_split_in_train_dataloader_is_one_on_all_ranks_and_after_a_resume(results):
    first, second = results["split"]
    assert first["unbroken"]["drawn"] == second["unbroken"]["drawn"] == second["again"]["drawn"]
    assert first["afterwards"] == second["afterwards"] != first["unbroken"]["drawn"]


def test_draws_in_training_step_are_each_replicas_own_and_resume_as_they_were_saved(results):
    assert len({noise for runs in results["split"] for noise in runs["unbroken"]["noise"]}) == 4
    for runs in results["split"]:
        assert runs["again"]["noise"] == runs["unbroken"]["noise"][1:]
        assert runs["apart again"]["noise"] == runs["apart"]["noise"][1:]
        assert runs["apart again"]["between"] == runs["apart"]["between"][1:] != runs["again"]["between"]


@scenarios.on_two_ranks
def afterwards(folder):
    options = {"zerorng_options": {"max_chunk_bytes": 128}}
    trainer, model = start(Strategy, strategy=options)
    found = {"chunk": trainer.optimizers[0].last_step.largest_chunk_bytes}
    found["gradients"] = [p.grad for p in model.parameters() if p.grad is not None]
    trainer.save_checkpoint(folder / "after.ckpt")
    saved = torch.load(folder / "after.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    found["saved"] = sum(state["momentum_buffer"].numel() for state in saved.values())
    if trainer.is_global_zero:
        support.assert_plain(model, lambda each: each.net(torch.ones(4, 5)).sum())
        model.net(torch.randn(4, 5)).sum().backward()
        found["alone"] = model.net.head.bias.grad.tolist()
    trainer.validate(model, DataLoader(regression_data(8), batch_size=4), verbose=False)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, DataLoader(regression_data(), batch_size=4), DataLoader(regression_data(8), batch_size=4))
    own = train(Strategy, lambda net: zerorng.optim.SGD(net.parameters(), lr=0.1, momentum=0.9), max_epochs=1)
    return found | {"steps": trainer.global_step, "weights": support.weights_of(model), "own": own}


def test_after_fit_the_model_is_plain_and_the_trainer_saves_and_fits_again(results):
    first, second = results["afterwards"]
    assert 0 < first["chunk"] <= 128
    assert first["gradients"] == [] and first["alone"] == [4.0] * 3
    assert first["saved"] == results["compared"][0]["sgd"][1]["state"]
    assert first["steps"] == 18
    support.assert_equal_weights(first, second)


def test_the_module_may_build_a_sharded_optimizer_itself(results):
    own, (_, stock) = results["afterwards"][0]["own"], results["compared"][0]["sgd"]
    assert own["losses"] == pytest.approx(stock["losses"][:6], rel=1e-5)
    assert set(own["warnings"]) <= set(stock["warnings"])


def fit_twice_with_one_optimizer(kind):
    trainer, model = start(kind, functools.cache(lambda net: torch.optim.AdamW(net.parameters())), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, DataLoader(regression_data(), batch_size=4), DataLoader(regression_data(8), batch_size=4))
    return model.record | {"weights": support.weights_of(model)}


@scenarios.on_two_ranks
def kept(folder):
    return [fit_twice_with_one_optimizer(kind) for kind in KINDS]


def test_an_optimizer_that_the_module_keeps_goes_on_in_the_next_fit(results):
    support.assert_same_run(*results["kept"][0])


@scenarios.on_two_ranks
def refused(folder):
    return {
        "ddp_comm_hook=": refusal(Strategy, ddp_comm_hook=print),
        "put it in zerorng_options": refusal(Strategy, max_chunk_bytes=1024),
        "must be a dict": refusal(Strategy, zerorng_options="16MiB"),
        "LBFGS can't be sharded": refusal(train, Strategy, lambda net: torch.optim.LBFGS(net.parameters())),
    }


def test_what_cannot_work_is_refused_with_the_cure(results):
    for wanted, message in itertools.chain(*(found.items() for found in results["refused"])):
        assert wanted in message


@scenarios.on_one_process
def alone(folder):
    way = CLIPPED | {"devices": 1, "sampler": range(48), "use_distributed_sampler": False}
    return {
        "compared": [train(kind, **way) for kind in (Strategy, None)],
        "crossed": [train(kind, **way, resume=folder / "ours/0.ckpt") for kind in (Strategy, None)],
    }


def test_one_process_trains_as_without_zerorng(results):
    support.assert_same_run(*results["alone"]["compared"])


def test_a_checkpoint_of_two_ranks_resumes_on_one_with_or_without_zerorng(results):
    support.assert_same_run(*results["alone"]["crossed"])
