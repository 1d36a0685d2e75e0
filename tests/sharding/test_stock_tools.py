"""Torch's own tools on `p.grad`."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, batch, loss_of, mlp, rank, world


@on_ranks(2, 3)
def test_clipping_by_any_norm_and_by_value():
    twins = Twins()
    for foreach in (False, True):
        for order in (2, 1, 0.5, 3, math.inf, -math.inf, 0):
            twins.backward()
            norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.05, order, foreach=foreach) for m, _ in twins.sides]
            torch.testing.assert_close(*norms, rtol=1e-5, atol=1e-7)
            twins.step()
        twins.backward()
        for model, _ in twins.sides:
            nn.utils.clip_grad_value_(model.parameters(), 0.002, foreach=foreach)
        torch.testing.assert_close(*twins.both(lambda m, _: nn.utils.get_total_norm([p.grad for p in m.parameters()])))
        twins.step()


@on_ranks(2, 3)
def test_clipping_a_model_that_a_plain_optimizer_shares():
    model, plain_model = mlp(), mlp()
    optimizer = zerorng.optim.SGD(model[0].parameters(), lr=1.0)
    for each in (model, plain_model):
        loss_of(each, 0).backward()
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.01, foreach=True) for each in (model, plain_model)]
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(optimizer.full_grad(model[0].weight), plain_model[0].weight.grad)
    torch.testing.assert_close(model[2].weight.grad, plain_model[2].weight.grad)


@on_ranks(2, 3)
def test_grad_scaler_with_an_overflow_on_one_rank():
    twins = Twins()
    scalers = [torch.amp.GradScaler("cpu", init_scale=1024.0) for _ in range(2)]
    for step in range(4):

        def work(model, who, scale, step=step):
            spike = math.inf if (step, who) == (1, 1) else 1.0
            scalers[model is twins.plain_model].scale(loss_of(model, step, who) * scale * spike).backward()

        twins.backward(work)
        for scaler, (model, optimizer) in zip(scalers, twins.sides, strict=True):
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
        twins.check()
    assert [scaler.get_scale() for scaler in scalers] == [512.0, 512.0]


@on_ranks(2)
def test_grad_scaler_on_float16_parameters():
    weight = nn.Parameter(torch.ones(300, dtype=torch.float16))
    optimizer, scaler = zerorng.optim.SGD([weight], lr=0.25), torch.amp.GradScaler("cpu", init_scale=256.0)
    scaler.scale(weight.float().sum() * (1 + rank())).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [1 - 0.25 * 1.5] * 300
    optimizer.close()
    assert weight.grad is None and getattr(weight, "grad_dtype", weight.dtype) == torch.float16


@on_ranks(2, 3)
def test_every_way_to_clear_scale_and_assign():
    def scale(model, _):
        model[0].weight.grad *= 3
        model[0].bias.grad.data.div_(torch.tensor(4.0))
        model[2].weight.grad.detach().clamp_(-0.001, 0.003).neg_()

    def assign(model, _):
        model[0].weight.grad = torch.full_like(model[0].weight, 0.01)
        model[2].bias.grad.copy_(torch.arange(13.0) / 100)

    actions = [
        lambda model, _: model.zero_grad(),
        lambda model, _: model.zero_grad(set_to_none=False),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, _: model[2].zero_grad(),
        scale,
        assign,
    ]
    twins = Twins(lr=0.1, momentum=0.5, weight_decay=0.1)
    for action in actions:
        for more_backward in (False, True):
            twins.backward()
            twins.both(action)
            if more_backward:
                twins.backward()
            twins.step()


@on_ranks(2, 3)
def test_the_gradient_is_kept_until_it_is_cleared():
    twins = Twins()
    for _ in range(3):
        twins.backward()
        twins.step(clear=False)


@on_ranks(2, 3)
def test_one_rank_reads_alone():
    twins = Twins(groups=lambda model: model.named_parameters())
    for _ in range(2):
        twins.backward()
        expected = {name: param.grad for name, param in twins.plain_model.named_parameters()}
        if rank() == 0:
            for name, param in twins.model.named_parameters():
                torch.testing.assert_close(param.grad.norm(), expected[name].norm())
                torch.testing.assert_close(param.grad.detach().double().norm(1).float(), expected[name].norm(1))
        if rank() == 1:
            torch.testing.assert_close(twins.optimizer.full_grad(twins.model[2].weight), expected["2.weight"])
            assert twins.optimizer.grad_norms() == pytest.approx({k: v.norm().item() for k, v in expected.items()})
        twins.both(lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 0.01))
        twins.step()
    assert twins.optimizer.full_grad(twins.model[0].weight) is None


@on_ranks(2, 3)
def test_ranks_that_edit_differently_all_raise_and_can_go_on():
    twins = Twins()
    for edit in (lambda m: m.zero_grad(), lambda m: m[0].bias.grad.mul_(2), lambda m: m[0].bias.grad.zero_()):
        loss_of(twins.model, rank()).backward()
        if rank() == 1:
            edit(twins.model)
        with pytest.raises(zerorng.RankMismatchError, match="treated the gradient differently"):
            twins.optimizer.step()
        twins.check()
        twins.train(1)


@on_ranks(2)
def test_a_hand_written_all_reduce_is_caught():
    twins = Twins()
    twins.backward()
    with pytest.raises(RuntimeError, match="Delete the hand-written all-reduce"):
        dist.all_reduce(twins.model[0].weight.grad)
    twins.step()


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2)
def test_a_model_left_in_ddp_is_caught(as_view):
    model = nn.parallel.DistributedDataParallel(mlp(), gradient_as_bucket_view=as_view)
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        model(batch(rank())).sum().backward()
    assert optimizer.last_step is None


@on_ranks(2)
def test_a_model_left_in_fsdp_is_caught():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (world(),)))
    with pytest.raises(ValueError, match="remove FSDP"):
        zerorng.optim.AdamW(model.parameters())


@on_ranks(2)
def test_an_assigned_gradient_takes_edits_or_says_that_it_cant():
    twins = Twins()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        twins.backward()
        for model, _ in twins.sides:
            model[2].bias.grad = torch.ones(13)
            clip(model.parameters(), 0.01)
        twins.step()
    twins.model[2].bias.grad = assigned = torch.ones(13)
    loss_of(twins.model, 0).backward()
    assigned.mul_(2)
    with pytest.raises(RuntimeError, match="Assign it again"):
        twins.optimizer.step()


@on_ranks(2)
def test_logging_on_one_rank_between_backward_passes_does_not_disturb_clipping():
    twins = Twins()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            twins.backward()
            if rank() == 0:
                twins.model[0].weight.grad.norm()
    assert ["included their later passes" in str(each.message) for each in caught] == [True] * (rank() == 0)
    torch.testing.assert_close(*twins.both(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.01)))
    twins.step()
