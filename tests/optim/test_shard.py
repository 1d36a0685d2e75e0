"""Sharding an optimizer that a script has built already."""

import copy
import warnings

import pytest
import torch

import zerorng


def train(model, optimizer, scheduler=None, steps=3):
    for step in range(steps):
        model(torch.arange(10.0).view(2, 5) - step).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()


def twins():
    model = torch.nn.Linear(5, 3, bias=False)
    torch.nn.init.constant_(model.weight, 0.3)
    return model, copy.deepcopy(model)


@pytest.mark.parametrize("name", [name for name in zerorng.optim.__all__ if hasattr(torch.optim, name)])
def test_state_hooks_and_nested_schedulers_carry_over(name):
    weights, calls = [], []
    for model, is_sharded in zip(twins(), (False, True), strict=True):
        optimizer = getattr(torch.optim, name)(model.named_parameters(), lr=0.01)
        parts = [torch.optim.lr_scheduler.LinearLR(optimizer), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        scheduler = torch.optim.lr_scheduler.SequentialLR(optimizer, parts, [4])
        optimizer.register_step_post_hook(lambda *_, is_sharded=is_sharded: calls.append(is_sharded))
        train(model, optimizer, scheduler)
        if is_sharded:
            assert zerorng.shard(optimizer) is optimizer
            assert isinstance(optimizer, zerorng.ShardedOptimizer)
        train(model, optimizer, scheduler)
        weights.append(model.weight)
    torch.testing.assert_close(*weights)
    assert calls == [False] * 6 + [True] * 6


def test_a_scheduler_does_not_warn_that_step_was_replaced():
    model, _ = twins()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    zerorng.shard(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(model, optimizer, scheduler)
    assert optimizer.param_groups[0]["lr"] == 0.01 / 8


def test_attributes_are_kept_and_a_replaced_step_is_told_of():
    optimizer = torch.optim.SGD(twins()[0].parameters(), lr=0.01)
    optimizer.note, optimizer.step = "mine", lambda step=optimizer.step: step()
    with pytest.warns(RuntimeWarning, match="step had been replaced"):
        assert zerorng.shard(optimizer).note == "mine"


class Signed(torch.optim.Optimizer):
    """`flip` is kept outside `defaults`."""

    def __init__(self, params, lr, flip=False):
        super().__init__(params, {"lr": lr})
        self.flip = flip

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.add_(param.grad.sign(), alpha=group["lr"] if self.flip else -group["lr"])


class Averaging(Signed):
    def eval(self):
        """As schedule-free optimizers have."""


@pytest.mark.parametrize("partition", [None, "elements", "tensors", "none"])
def test_another_class_keeps_what_its_defaults_lack(partition):
    plain, model = twins()
    train(plain, Signed(plain.parameters(), 0.01, flip=True))
    train(model, optimizer := zerorng.shard(Signed(model.parameters(), 0.01, flip=True), partition=partition))
    torch.testing.assert_close(model.weight, plain.weight)
    assert optimizer.flip and optimizer.partition == (partition or "elements")


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "message"),
    [
        (Signed, {"flip": True}, {"max_chunk_bytes": 2}, "max_chunk_bytes"),
        (Averaging, {}, {"partition": "elements"}, "swaps the weights"),
        (torch.optim.SGD, {}, {"max_chunk_bytes": "lots"}, "max_chunk_bytes"),
    ],
)
def test_a_refused_optimizer_stays_usable(kind, arguments, options, message):
    plain, model = twins()
    optimizer = kind(model.parameters(), 0.01, **arguments)
    with pytest.raises(ValueError, match=message):
        zerorng.shard(optimizer, **options)
    train(plain, kind(plain.parameters(), 0.01, **arguments))
    train(model, optimizer)
    assert type(optimizer) is kind and torch.equal(model.weight, plain.weight)


def test_a_stock_optimizer_on_sharded_parameters_steps_on_their_gradient():
    model = torch.nn.Linear(3, 3)
    sharded, expected = zerorng.optim.SGD(model.parameters()), model.weight.detach() - 0.5
    model(torch.ones(3)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert torch.equal(model.weight, expected)
    sharded.close()
