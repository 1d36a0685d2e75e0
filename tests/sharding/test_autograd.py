"""The ways in which programs use autograd."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, batch, loss_of, mlp, rank, world


@on_ranks(2, 3)
def test_retain_graph_autograd_grad_and_penalties():
    def twice(model, who, scale):
        loss = loss_of(model, who) * scale
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        loss.backward(inputs=[model[2].weight])

    def penalty(model, who, scale):
        inputs = batch(who).requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        (slope.square().mean() * scale).backward()

    def create_graph(model, who, scale):
        for call in range(2):
            (loss_of(model, who, call) * scale).backward(create_graph=True)

    def autocast(model, who, scale):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, who)
        gradients = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        if scale == 1:
            loss.backward()
        else:  # Scaling the loss would change how bfloat16 rounds.
            torch.autograd.backward(list(model.parameters()), [gradient * scale for gradient in gradients])

    twins = Twins()
    for work in (autocast, twice, penalty, create_graph):
        twins.train(1 if work is autocast else 2, work)


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2, 3)
def test_shared_weights_under_activation_checkpointing(reentrant):
    torch.manual_seed(0)
    twins = Twins(nn.ModuleList([nn.Linear(7, 29), nn.Linear(29, 29), nn.Linear(29, 29)]))

    def work(model, who, scale):
        hidden = model[0](batch(twins.steps, who))
        for layer in (1, 2, 1, 1):
            hidden = checkpoint(model[layer], hidden.tanh(), use_reentrant=reentrant)
        (hidden.square().mean() * scale).backward()

    twins.train(3, work)


class Trap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise MemoryError("out of memory")


@pytest.mark.parametrize("clear", [False, True])
@on_ranks(2, 3)
def test_a_backward_that_raises_and_is_retried(clear):
    twins = Twins()

    def failing(model, who, scale):
        if clear or who == 1:
            with pytest.raises(MemoryError):
                (model[2:](Trap.apply(model[:2](batch(who)))).sum() * scale / 100).backward()

    for _ in range(3):
        twins.backward(failing)
        if clear:
            twins.both(lambda model, _: model.zero_grad())
        twins.train(1)


@on_ranks(2)
def test_closures():
    twins = Twins()

    def closure():
        twins.optimizer.zero_grad()
        loss = loss_of(twins.model, "same")
        loss.backward()
        return loss

    for _ in range(2):
        twins.plain.zero_grad()
        (expected := loss_of(twins.plain_model, "same")).backward()
        twins.plain.step()
        with torch.no_grad():
            torch.testing.assert_close(twins.optimizer.step(closure), expected)
    twins.check()


@on_ranks(2)
def test_a_compiled_model_and_a_compiled_step():
    twins = Twins()
    compiled = torch.compile(twins.model, backend="aot_eager")
    twins.train(3, lambda m, who, scale: (loss_of(compiled if m is twins.model else m, who) * scale).backward())
    twins.backward()
    torch.compile(lambda: twins.optimizer.step(), backend="aot_eager")()
    twins.plain.step()
    twins.check()


@on_ranks(2, 3)
def test_a_gan_feeds_two_optimizers_from_one_backward():
    torch.manual_seed(0)
    ours = nn.ModuleList([nn.Linear(7, 61), nn.Linear(61, 5)])
    plain = copy.deepcopy(ours)
    sides = [
        (ours, [zerorng.optim.SGD(part.parameters(), lr=0.1, max_chunk_bytes=600) for part in ours], [rank()]),
        (plain, [torch.optim.SGD(part.parameters(), lr=0.1) for part in plain], range(world())),
    ]
    for step in range(3):
        for (maker, judge), (maker_optimizer, judge_optimizer), ranks in sides:
            judge_optimizer.zero_grad()
            for who in ranks:
                (judge(maker(batch(step, who)).detach()).square().mean() / len(ranks)).backward()
            judge_optimizer.step()
            maker_optimizer.zero_grad()
            for who in ranks:
                (judge(maker(batch(step, who))).mean() / len(ranks)).backward()
            maker_optimizer.step()
        torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    sent = sides[0][1][0].last_step.gradient_bytes_sent
    assert sent < 4 * sum(p.numel() for p in ours[0].parameters()), "the judge's backward sends none of the maker's"


@on_ranks(2)
def test_touching_the_gradient_during_backward_is_refused():
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match="after backward"):
        loss_of(model, 0).backward()
    optimizer.close()


def test_a_graph_made_before_a_step_refuses_backward_as_in_plain_torch():
    model = mlp()
    with contextlib.closing(zerorng.optim.SGD(model.parameters(), lr=0.1)) as optimizer:
        loss = loss_of(model, 0)
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@on_ranks(2)
def test_a_whole_training_step_may_be_compiled():
    twins = Twins()

    def train(model, optimizer, indices, scale, batches):
        for index in indices():
            (model(batches[index]).square().mean() * scale).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        optimizer.zero_grad()

    for step in range(2):
        batches = batch(step, shape=(3, 5, 7))
        torch.compile(train, backend="eager")(*twins.sides[0], lambda: zerorng.microbatches(3), 1, batches)
        train(*twins.sides[1], lambda: range(3), 1 / 3, batches)
        twins.check()
