"""16-bit gradients travel as they are, and give the sums that FP32 ones would."""

import copy

import pytest
import torch

import zerorng
from tests.ranks import on_ranks
from tests.twins import loss_of, mlp, rank, world
from zerorng.comm._transports.messages import ring_is_lighter


def gradients_of(model, *labels):
    return [each.float() for each in torch.autograd.grad(loss_of(model, *labels), list(model.parameters()))]


def bytes_sent(optimizer):
    """Take a step, and give the bytes of gradients over those of parameters, for all ranks together."""
    optimizer.step(), optimizer.zero_grad()
    sent = torch.tensor([optimizer.last_step.gradient_bytes_sent, optimizer.last_step.parameter_bytes_sent])
    torch.distributed.all_reduce(sent)
    return sent[0].item() / sent[1].item()


def assert_mean(optimizer, model, rows):
    for param, *shares in zip(model.parameters(), *rows, strict=True):
        assert torch.equal(optimizer.full_grad(param), sum(shares) / world())


@pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
@on_ranks(3)
def test_half_the_bytes_unless_a_gradient_is_a_sum(transport):
    for dtype in (torch.bfloat16, torch.float16):
        model = mlp(dtype)
        plain = copy.deepcopy(model)
        optimizer = zerorng.optim.SGD(model.parameters(), lr=0.0, transport=transport, max_chunk_bytes=1600)
        rows = [gradients_of(plain, who) for who in range(3)]
        for senders in (3, 2, 1):  # The others serve, with nothing to add.
            if rank() < senders:
                loss_of(model, rank()).backward()
            assert_mean(optimizer, model, rows[:senders])
            assert bytes_sent(optimizer) == 1

        if rank() == 1:
            with optimizer.no_sync():
                loss_of(model, 7).backward()
        loss_of(model, rank()).backward()
        assert_mean(optimizer, model, [rows[0], map(torch.add, gradients_of(plain, 7), rows[1]), rows[2]])
        assert bytes_sent(optimizer) == 2

        loss_of(model, rank()).backward()
        assert bytes_sent(optimizer) == 1


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="only a newer torch has grad_dtype")
@pytest.mark.parametrize("wide_ranks", [(0, 1), (0,), (1,)])
@on_ranks(2)
def test_a_gradient_that_comes_in_fp32_unannounced_is_not_rounded(wide_ranks):
    class Precise(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.float().sum())
        backward = staticmethod(lambda ctx, _: torch.full((300,), 1 + 2.0**-20))

    weights = [torch.nn.Parameter(torch.ones(300, dtype=torch.float16)) for _ in range(3)]
    optimizer = zerorng.optim.SGD(weights, lr=0.0, max_chunk_bytes=1024)
    for _ in range(3):
        middle = Precise.apply(weights[1]) if rank() in wide_ranks else weights[1].float().sum()
        (weights[0].float().sum() + middle + weights[2].float().sum()).backward()
        found = [optimizer.full_grad(weight).unique().item() for weight in weights]
        assert found == [1, 1 + len(wide_ranks) * 2.0**-21, 1]
        share = bytes_sent(optimizer)
    assert 1 < share < 2, "only its own chunks are wide, and they are sent once"


def test_the_ring_is_lighter_between_hosts_of_many_ranks():
    lighter = {(hosts, own) for hosts in (1, 2, 3, 64) for own in (1, 2, 3, 8) if ring_is_lighter([own] * hosts)}
    assert lighter - {(1, 1)} == {(2, 8), (3, 3), (3, 8), (64, 3), (64, 8)}
    assert ring_is_lighter([4, 4]) and not ring_is_lighter([7, 1])
