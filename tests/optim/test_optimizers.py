"""Every class against torch's, and classes that zerorng does not know."""

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, batch, gathered, loss_of, mlp

NAMES = [name for name in dir(torch.optim) if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")]


def matrices(model):
    return [param for param in model.parameters() if param.dim() == 2]


def same_batch(model, who, scale):
    """Gradients that are equal to the bit on both sides, for updates that magnify rounding."""
    if scale == 1 or who == 0:
        loss_of(model, "same").backward()


@on_ranks(2)
def test_every_class_in_both_partitions():
    for name in NAMES:
        for partition in (None, "tensors"):
            twins = Twins(name=name, groups=matrices, options={"partition": partition}, lr=0.01)
            twins.train(3, same_batch)
            torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])
            assert twins.optimizer.last_step.largest_chunk_bytes <= 4000


@on_ranks(2, 3)
def test_a_kernel_steps_aside_for_an_option_that_it_lacks():
    def groups(model):
        return [{"params": model[0].parameters(), "amsgrad": True}, {"params": model[2:].parameters()}]

    for flags in ({}, {"fused": True}, {"foreach": True}):
        twins = Twins(name="AdamW", groups=groups, lr=torch.tensor(0.001) if flags.get("fused") else 0.001, **flags)
        twins.train(2)
        twins.both(lambda _, optimizer: optimizer.param_groups[0].update(amsgrad=False))
        twins.train(2)


needs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")


@needs_muon
@on_ranks(2)
def test_muon_and_adamw_train_one_model():
    ours, plain = mlp(), mlp()
    for model, optim in ((ours, zerorng.optim), (plain, torch.optim)):
        optimizers = [optim.Muon(matrices(model)), optim.AdamW([p for p in model.parameters() if p.dim() < 2])]
        for step in range(3):
            loss_of(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@needs_muon
@on_ranks(3)
def test_whole_tensors_are_balanced():
    model = nn.ModuleList(nn.Linear(20, width, bias=False) for width in (30, 10, 20, 10, 10, 10))
    optimizer = zerorng.optim.Muon(model.parameters())
    sum(layer(batch(0, shape=(2, 20))).sum() for layer in model).backward()
    optimizer.step()
    assert gathered(sum(state["momentum_buffer"].numel() for state in optimizer.state.values())) == [600] * 3


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, mode="elementwise"):
        super().__init__(params, {"lr": lr, "mode": mode})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if group["mode"] == "counts in the group":
                group["count"] = group.get("count", 0) + 1
            for param in params:
                state = self.state[param]
                state["count"] = state.get("count", 0) + 1
                moment = state.setdefault("moment", torch.zeros_like(param)).lerp_(param.grad, 0.1)
                scale = {"tensor norm": param.norm(), "global norm": sum(p.grad.norm() for p in params)}
                param.data = param.data - group["lr"] * moment / state["count"] / scale.get(group["mode"], 1)


@on_ranks(2, 3)
def test_third_party_classes():
    for mode, partition in (("elementwise", "elements"), ("tensor norm", "tensors")):
        twins = Twins()
        twins.optimizer = zerorng.ShardedOptimizer(twins.model.parameters(), Lion, partition=partition, mode=mode)
        twins.plain = Lion(twins.plain_model.parameters(), mode=mode)
        twins.sides = [(twins.model, twins.optimizer), (twins.plain_model, twins.plain)]
        twins.train(2)
        twins.optimizer.load_state_dict(twins.plain.state_dict())
        twins.train(2)
        torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (Lion, {"partition": "elements", "mode": "tensor norm"}, 'not elementwise.*partition="tensors"'),
        (Lion, {"partition": "tensors", "mode": "global norm"}, "can't be told apart by parameter.*none"),
        (torch.optim.Adafactor, {"partition": "elements"}, "not elementwise"),
        (torch.optim.LBFGS, {}, "searches along one direction"),
        (torch.optim.SparseAdam, {}, "Use zerorng.optim.Adam"),
    ],
)
def test_classes_that_would_be_wrong_are_refused(optimizer_class, options, message):
    with pytest.raises(ValueError, match=message):
        zerorng.ShardedOptimizer(mlp().parameters(), optimizer_class, **options)


def test_the_missing_names_give_their_reason():
    with pytest.raises(AttributeError, match="searches along one direction"):
        _ = zerorng.optim.LBFGS


def test_torchs_positional_arguments():
    defaults = zerorng.optim.AdamW(mlp().parameters(), 0.5, (0.1, 0.2)).defaults
    assert defaults == torch.optim.AdamW(mlp().parameters(), 0.5, (0.1, 0.2)).defaults


@on_ranks(2)
def test_every_scheduler_drives_it():
    module = torch.optim.lr_scheduler
    makers = {
        "LambdaLR": lambda o: module.LambdaLR(o, [lambda t: 0.9**t, lambda t: 1 / (t + 1)]),
        "MultiplicativeLR": lambda o: module.MultiplicativeLR(o, lambda t: 0.9),
        "StepLR": lambda o: module.StepLR(o, 2),
        "MultiStepLR": lambda o: module.MultiStepLR(o, [1, 3]),
        "ConstantLR": lambda o: module.ConstantLR(o, total_iters=2),
        "LinearLR": module.LinearLR,
        "ExponentialLR": lambda o: module.ExponentialLR(o, 0.7),
        "SequentialLR": lambda o: module.SequentialLR(o, [module.LinearLR(o), module.StepLR(o, 1)], [2]),
        "CosineAnnealingLR": lambda o: module.CosineAnnealingLR(o, 3),
        "ChainedScheduler": lambda o: module.ChainedScheduler([module.LinearLR(o), module.StepLR(o, 2)]),
        "ReduceLROnPlateau": lambda o: module.ReduceLROnPlateau(o, patience=0),
        "CyclicLR": lambda o: module.CyclicLR(o, 0.001, 0.01, 2),
        "CosineAnnealingWarmRestarts": lambda o: module.CosineAnnealingWarmRestarts(o, 2),
        "OneCycleLR": lambda o: module.OneCycleLR(o, 0.01, total_steps=6),
        "PolynomialLR": module.PolynomialLR,
    }
    assert set(makers) == set(module.__all__) - {"LRScheduler"}
    for name, make in makers.items():
        twins = Twins(
            name="AdamW", groups=lambda m: [{"params": m[0].parameters()}, {"params": m[2:].parameters()}], lr=0.001
        )
        schedulers = [make(optimizer) for _, optimizer in twins.sides]
        for _ in range(4):
            twins.train(1)
            for scheduler in schedulers:
                scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
            twins.both(lambda _, optimizer: optimizer.param_groups[1].update(weight_decay=0.5))
