"""zerorng's FabricStrategy, and its classes for the package pytorch_lightning, against the stock DDP strategies."""

import copy
import gc
import importlib
import logging
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.integrations import support
from tests.integrations.support import Net, refusal, regression_data

pl = pytest.importorskip("pytorch_lightning")

scenarios = support.Scenarios()
FABRICS = {"lightning": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return scenarios.run(tmp_path_factory.mktemp("fabric"))


class Model(Net):
    def loss(self, inputs, targets):
        return (self(inputs) - targets).square().mean()


def launch(stock, package="lightning", devices=2, strategy=(), scaler=False, **settings):
    fabrics = importlib.import_module(FABRICS[package])
    for name in (*FABRICS.values(), "lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    ours = importlib.import_module(f"zerorng.integrations.{package}").FabricStrategy
    if scaler:
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
        settings["plugins"] = fabrics.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    kind = fabrics.strategies.DDPStrategy if stock else ours
    fabric = fabrics.Fabric(accelerator="cpu", devices=devices, strategy=kind(**dict(strategy)), **settings)
    fabric.launch()
    return fabric


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def together(fabric, model, build):
    return fabric.setup(model, build(model))


def model_first(fabric, model, build):
    model = fabric.setup_module(model)
    return model, fabric.setup_optimizers(build(model))


def optimizer_first(fabric, model, build):
    optimizer = fabric.setup_optimizers(build(model))
    return fabric.setup_module(model), optimizer


def model_alone(fabric, model, build):
    return fabric.setup(model), build(model)


@support.with_warnings
def train(stock, build=sgd, setup=together, *, passes=1, steps=None, dropout=0.0, sampler=None, files=(), **settings):
    """`files` may name a checkpoint to "save" after the first epoch, or one to "load"."""
    fabric, files = launch(stock, **settings), dict(files)
    torch.manual_seed(fabric.global_rank)  # Unequal weights, which must be made equal.
    net = Model(dropout)
    fabric.seed_everything(3, verbose=False)
    model, optimizer = setup(fabric, net, build)
    model.mark_forward_method("loss")
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "epoch": 0}
    if "load" in files:
        assert fabric.load(files["load"], state) == {}
    loader = fabric.setup_dataloaders(DataLoader(regression_data(), batch_size=4, sampler=sampler))
    record = {"losses": [], "norms": [], "rates": [], "seen": []}
    while state["epoch"] < 2:
        for index, (inputs, targets, numbers) in zip(range(steps or 6), loader, strict=False):
            with fabric.no_backward_sync(model, enabled=(is_early := (index + 1) % passes > 0)):
                fabric.backward(loss := model.loss(inputs, targets))
            record["losses"].append(loss.item())
            record["seen"] += numbers.tolist()
            if not is_early:
                record["norms"].append(float(fabric.clip_gradients(model, optimizer, max_norm=2.0)))
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                record["rates"] += schedule.get_last_lr()
        state["epoch"] += 1
        if "save" in files and state["epoch"] == 1:
            fabric.save(files["save"], state)
    record |= {"weights": support.weights_of(model), "masks": net.masks, "state": support.state_numel(optimizer)}
    sent = getattr(getattr(optimizer, "last_step", None), "gradient_bytes_sent", None)
    return record | {"whole state": optimizer.state_dict()["state"], "sent": sent}


COMPARED = {
    "sgd": {},
    "the package lightning_fabric": {"package": "pytorch_lightning", "build": adamw},
    # DDP copies no buffers after a pass that it did not synchronise, and nor does zerorng between steps.
    "adamw, accumulated": {"build": adamw, "passes": 3},
    "the model first": {"setup": model_first},
    "the optimizer first": {"setup": optimizer_first},
    "an optimizer that is not set up": {"setup": model_alone},
    "buffers left alone": {"strategy": {"broadcast_buffers": False}},
    # In 16 bits, the last bit of a weight decides roundings, so long runs part ways.
    "bf16 in a marked method": {"precision": "bf16-mixed", "steps": 1},
    "a scaler": {"scaler": True, "steps": 1},
}


@scenarios.on_two_ranks
def compared(folder):
    return {name: [train(stock, **way) for stock in (False, True)] for name, way in COMPARED.items()}


@pytest.mark.parametrize("name", COMPARED)
def test_fabric_trains_as_with_ddp(results, name):
    (ours, stock), (other, other_stock) = (by_name[name] for by_name in results["compared"])
    copies = 2 if name == "an optimizer that is not set up" else 1
    assert ours["state"] + other["state"] == copies * stock["state"]
    assert set(ours["warnings"]) <= set(stock["warnings"])
    support.assert_same_run(ours, stock)
    support.assert_same_run(other | {"weights": {}}, other_stock | {"weights": {}})
    torch.testing.assert_close(other["whole state"], stock["whole state"], rtol=1e-5, atol=1e-6)
    if name != "buffers left alone":
        support.assert_equal_weights(ours, other)


def test_the_settings_under_test_take_effect(results):
    runs = {name: ours for name, (ours, _) in results["compared"][1].items()}
    assert max(runs["sgd"]["norms"]) > 2
    for name in ("bf16 in a marked method", "a scaler"):
        assert runs[name]["losses"][0] != runs["sgd"]["losses"][0]
    assert runs["buffers left alone"]["losses"] != runs["sgd"]["losses"]


@scenarios.on_two_ranks
def held(folder):
    way = {"strategy": {"zerorng_options": {"per_exchange": 3, "overlap_gather": True}}, "setup": optimizer_first}
    return train(False, adamw, passes=3, **way)


def test_per_exchange_sends_the_passes_of_no_backward_sync_as_one(results):
    ours, stock = results["compared"][0]["adamw, accumulated"]
    support.assert_same_run(results["held"][0], stock)
    assert results["held"][0]["sent"] * 3 == ours["sent"]


@scenarios.on_two_ranks
def resumed(folder):
    runs = {}
    for package in FABRICS:
        way, path = {"build": adamw, "dropout": 0.5, "package": package}, folder / f"{package}.ckpt"
        runs[package] = [train(False, **way, files={verb: path}) for verb in ("save", "load")]
    train(True, adamw, files={"save": folder / "stock.ckpt"})
    for name in ("lightning", "stock"):
        runs[f"from {name}"] = [train(stock, adamw, files={"load": folder / f"{name}.ckpt"}) for stock in (False, True)]
    return runs


@pytest.mark.parametrize("package", FABRICS)
def test_fabric_resumes_bit_for_bit_with_each_replicas_own_dropout(results, package):
    support.assert_distinct_masks([runs[package][0] for runs in results["resumed"]])
    for unbroken, again in (runs[package] for runs in results["resumed"]):
        support.assert_continues(again, unbroken)


@pytest.mark.parametrize("source", ["from lightning", "from stock"])
def test_either_strategy_loads_the_others_checkpoint(results, source):
    support.assert_same_run(*results["resumed"][0][source])


@scenarios.on_two_ranks
def shuffled(folder):
    way = {"sampler": support.GlobalShuffle(48), "strategy": {"zerorng_options": {"draws": "different"}}}
    return train(False, **way)


def test_a_sampler_on_the_global_generator_still_covers_each_epoch(results):
    support.assert_epochs_cover(results["shuffled"], 48)


def train_two_models(stock):
    """One optimizer for both, as for an encoder and a decoder."""
    fabric = launch(stock)
    torch.manual_seed(fabric.global_rank)
    models = torch.nn.ModuleList([Model(), Model()])
    first, optimizer = fabric.setup(models[0], sgd(models))
    second = fabric.setup(models[1])
    for inputs, _, _ in fabric.setup_dataloaders(DataLoader(regression_data(24), batch_size=4)):
        fabric.backward((first(inputs) - second(inputs)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    if not stock:
        copy.deepcopy(first)
        pickle.dumps(fabric.strategy)  # as for a start_method of "spawn"
    weights, left = support.weights_of(models), [weakref.ref(each) for each in (*models, optimizer.optimizer)]
    del models, first, second, optimizer
    gc.collect()
    return weights, [each() is None for each in left]


@scenarios.on_two_ranks
def several(folder):
    return [train_two_models(stock) for stock in (False, True)]


def test_one_optimizer_steps_two_models_and_nothing_outlives_the_scripts_names(results):
    ((ours, are_freed), (stock, _)), ((other, _), _) = results["several"]
    torch.testing.assert_close([ours, other], [stock, stock], rtol=1e-5, atol=1e-6)
    assert are_freed == [True] * 3


@scenarios.on_two_ranks
def refused(folder):
    return refusal(launch, False, strategy={"max_chunk_bytes": 1024})


def test_a_misplaced_option_is_refused_with_the_cure(results):
    assert "put it in zerorng_options" in results["refused"][0]


class Module(pl.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.net, self.record = Model(dropout), {"losses": [], "norms": [], "rates": [], "seen": []}

    def configure_optimizers(self):
        return [optimizer := adamw(self)], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def training_step(self, batch):
        self.record["losses"].append((loss := self.net.loss(*batch[:2])).item())
        self.record["seen"] += batch[2].tolist()
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.record["norms"].append(float(pl.utilities.grad_norm(self, 2)["grad_2.0_norm_total"]))
        self.record["rates"].append(optimizer.param_groups[0]["lr"])


def fit(stock, dropout=0.0, resume=None, stop_into=None, sampler=None):
    from zerorng.integrations.pytorch_lightning import SaveOnSignal, Strategy

    torch.manual_seed(dist.get_rank())
    model = Module(dropout)
    pl.seed_everything(3, verbose=False)
    if stop_into:
        support.signal_in_forward(model.net, rank=1, number=5)
    settings = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "logger": False, "enable_checkpointing": False}
    settings |= {"enable_progress_bar": False, "enable_model_summary": False}
    settings |= {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    callbacks = [SaveOnSignal(stop_into)] if stop_into else []
    strategy = support.regrouping(pl.strategies.DDPStrategy)() if stock else Strategy()
    trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, **settings)
    trainer.fit(model, DataLoader(regression_data(), batch_size=4, sampler=sampler), ckpt_path=resume)
    found = {"weights": support.weights_of(model), "state": support.state_numel(trainer.optimizers[0])}
    if not stock and trainer.is_global_zero:
        support.assert_plain(model, lambda each: each.net(torch.ones(4, 5)).sum())
    return model.record | found


@scenarios.on_two_ranks
def fitted(folder):
    with pytest.raises(SystemExit, match="143"):
        fit(False, 0.5, stop_into=folder / "stopped.ckpt")
    runs = {"ours": fit(False), "stock": fit(True), "shuffled": fit(False, sampler=support.GlobalShuffle(48))}
    return runs | {"unbroken": fit(False, 0.5), "again": fit(False, 0.5, resume=folder / "stopped.ckpt")}


def test_pytorch_lightning_trains_as_with_ddp(results):
    first, second = results["fitted"]
    support.assert_same_run(first["ours"], first["stock"])
    support.assert_equal_weights(first["ours"], second["ours"])
    assert first["ours"]["state"] + second["ours"]["state"] == first["stock"]["state"]
    support.assert_epochs_cover([first["shuffled"], second["shuffled"]], 48)


def test_pytorch_lightning_saves_at_a_signal_and_resumes_bit_for_bit(results):
    for runs in results["fitted"]:
        support.assert_continues(runs["again"], runs["unbroken"])


@scenarios.on_one_process
def alone(folder):
    way = {"devices": 1, "files": {"load": folder / "lightning.ckpt"}}
    return [train(stock, adamw, **way) for stock in (False, True)]


def test_a_checkpoint_of_two_ranks_resumes_on_one(results):
    support.assert_same_run(*results["alone"])
