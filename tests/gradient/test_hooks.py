"""Post-accumulate hooks, against DDP."""

import contextlib
import warnings

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import loss_of, mlp, rank

HOOKS = [
    lambda p: None,
    lambda p: p.grad.clamp_(-0.002, 0.002),
    lambda p: p.grad.add_(p.detach(), alpha=0.1 * rank()),
    lambda p: setattr(p, "grad", p.grad * (1 + rank())),
    lambda p: setattr(p.grad, "data", p.grad.data.clamp(-0.002, 0.002)),
]


def train(hook, *, sharded, hooked_first, passes, set_to_none):
    model, seen = mlp(), []

    def register():
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda p: [seen.append(p.grad.clone()), hook(p), None][-1])

    hooked_first and register()
    optimizer = (zerorng if sharded else torch).optim.SGD(model.parameters(), lr=0.1)
    wrapped = model if sharded else nn.parallel.DistributedDataParallel(model)
    hooked_first or register()
    for step in range(3):
        for number in range(passes):
            with (optimizer if sharded else wrapped).no_sync() if number < passes - 1 else contextlib.nullcontext():
                loss_of(wrapped, step, number, rank()).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return seen, list(model.parameters())


@on_ranks(2)
def test_a_hook_sees_and_changes_this_ranks_own_gradient():
    zerorng.init(0)
    warnings.simplefilter("error")
    for hook in HOOKS:
        for hooked_first, passes, set_to_none in [(0, 1, True), (1, 1, False), (0, 3, False), (1, 3, True)]:
            options = {"hooked_first": hooked_first, "passes": passes, "set_to_none": set_to_none}
            torch.testing.assert_close(*[train(hook, sharded=sharded, **options) for sharded in (True, False)])


@on_ranks(2)
def test_a_hook_is_told_when_it_cant_see_the_earlier_passes():
    model, seen = mlp(), []
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, seed=0)
    model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.norm()))
    loss_of(model, rank()).backward()
    with pytest.warns(RuntimeWarning, match="sees only") if rank() == 0 else contextlib.nullcontext():
        loss_of(model, rank()).backward()
    assert seen[0] == seen[1]
    optimizer.step()


@on_ranks(1)
def test_a_hook_that_uses_another_gradient_or_steps_is_refused():
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    for misuse, message in [(lambda _: model[4].bias.grad.sum(), "its own"), (lambda _: optimizer.step(), "during")]:
        with model[0].bias.register_post_accumulate_grad_hook(misuse), pytest.raises(RuntimeError, match=message):
            loss_of(model, 0).backward()
