"""What ranks no longer wait for: the reports after backward, and a second trip for the norm."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, batch, digest, loss_of, mlp, rank, world
from zerorng._grads.shards import GradShards


@pytest.mark.parametrize("odd", [0, 1])
@on_ranks(3)
def test_a_second_gradient_on_one_rank_counts_after_the_others_have_left_backward(odd):
    """The others are full, and go on into a collective of the program's."""

    def work(model, who, scale):
        inputs = batch(twins.steps, who).requires_grad_()
        outputs = [checkpoint(model, inputs * n, use_reentrant=True) for n in (1, 2)] if who == odd else [model(inputs)]
        (sum(outputs).square().mean() * scale).backward()

    for clear_first in (False, True):
        twins = Twins()
        twins.train(3)
        twins.backward(work)
        assert bool(twins.optimizer._zerorng.parts().grads.pending) == (rank() == odd)
        dist.barrier()
        if clear_first:
            twins.both(lambda _, optimizer: optimizer.zero_grad())
            twins.backward(work)
        twins.both(lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        twins.step()
        twins.backward(work)
        assert not twins.optimizer._zerorng.parts().grads.pending  # All ranks wait from then on.
        twins.step()
        twins.optimizer.close()


@pytest.mark.parametrize("odd", [0, 1])
@on_ranks(3)
def test_a_rank_that_lacks_a_gradient_learns_of_it_from_full_ranks(odd):
    def work(model, who, scale):
        (loss_of(model[:3] if who == odd else model, twins.steps, who) * scale).backward()

    twins = Twins()
    for _ in range(4):
        twins.backward(work)
        assert all(param.grad is not None for param in twins.model.parameters())
        twins.step()


@on_ranks(2)
def test_a_parameter_that_only_one_rank_has_thawed_gets_its_gradient():
    model = mlp()
    model[4].bias.requires_grad_(False)
    twins = Twins(model)
    twins.train(3)

    def work(model, who, scale):
        model[4].bias.requires_grad_(who == world() - 1)
        (loss_of(model, twins.steps, who) * scale).backward()

    twins.train(2, work)


@on_ranks(3)
def test_the_norm_that_goes_with_the_request_has_the_bits_of_the_one_after_it():
    def train():
        params = [torch.nn.Parameter(batch(size, shape=(size,))) for size in (5, 1000, 131, 700_001, 300_000)]
        optimizer, norms = zerorng.optim.SGD(params, lr=0.1, max_grad_norm=0.3, seed=0), []
        for step, limit in enumerate([0.7, 1e9, 0.7]):
            optimizer.zero_grad()
            sum((param * batch(step, rank(), shape=param.shape)).sum() for param in params).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(params[step // 2 :], limit).item())
            optimizer.step()
            norms.append(optimizer.last_step.grad_norm)
        return norms, digest(params)

    together = train()
    with mock.patch.object(GradShards, "squares_after", return_value=None):
        assert train() == together
