"""Ranks that do different work."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, assert_same_everywhere, batch, loss_of, rank, world


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(23, 23) for _ in range(5))


@pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
@on_ranks(2, 3)
def test_layers_used_by_some_ranks_by_none_and_in_another_order(transport):
    twins = Twins(layers(), options={"transport": transport}, lr=0.1, momentum=0.5, weight_decay=0.1)

    def work(model, who, scale):
        hidden = batch(twins.steps, who, shape=(3, 23))
        for layer in [(0, 1, 2), (2, 0), (3,), (1, 0, 1)][(who + twins.steps // 2) % 4]:
            hidden = model[layer](hidden).tanh()
        (hidden.square().mean() * scale).backward()

    for _ in range(8):
        twins.backward(work)
        assert [p.grad is None for p in twins.model.parameters()] == [
            p.grad is None for p in twins.plain_model.parameters()
        ]
        twins.step()
    assert twins.model[4].weight not in twins.optimizer.state


@on_ranks(2, 3)
def test_unequal_numbers_of_backward_calls_zero_included():
    twins = Twins(options={"max_grad_norm": 0.1})

    def work(model, who, scale):
        for call in range((who + twins.steps) % 4):
            (loss_of(model, twins.steps, who, call) * scale).backward()

    twins.train(6, work)


@on_ranks(2, 3)
def test_stock_clipping_waits_for_the_rank_with_more_backward_calls():
    twins = Twins()
    for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
        twins.backward(lambda model, who, scale: [(loss_of(model, who, i) * scale).backward() for i in range(who + 1)])
        for model, _ in twins.sides:
            clip(model.parameters(), 0.01)
        twins.step()


@on_ranks(2)
def test_accumulation_loses_nothing():
    weight = nn.Parameter(torch.zeros(300))
    optimizer = zerorng.optim.SGD([weight], lr=1.0)
    for gradient in (1, 2, 4):
        (weight.sum() * gradient).backward()
    optimizer.step()
    assert weight.tolist() == [-7.0] * 300


@pytest.mark.parametrize("inside", [3, 4])
@on_ranks(2, 3)
def test_no_sync_sends_once(inside):
    twins = Twins()
    twins.train(1)
    once = twins.optimizer.last_step.gradient_bytes_sent
    for _ in range(2):
        with twins.optimizer.no_sync():
            for call in range(inside):
                twins.backward(lambda model, who, scale, call=call: (loss_of(model, who, call) * scale).backward())
        if inside == 3:
            twins.backward()
        twins.step()
        assert twins.optimizer.last_step.gradient_bytes_sent == once


@on_ranks(1, 2)
def test_no_sync_adds_in_place_only_to_a_gradient_that_nothing_else_can_reach():
    reused, given, makes = torch.zeros(300), torch.full((300,), 3.0), []

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, fresh, shared):
            return fresh.sum() + shared.sum()

        @staticmethod
        def backward(ctx, scale):
            made = scale.expand(300).clone()
            makes.append(made.data_ptr())
            return made, reused.fill_(scale).view(-1)

    params = fresh, shared, direct = [torch.nn.Parameter(torch.zeros(300)) for _ in range(3)]
    optimizer = zerorng.optim.SGD(params, lr=1.0)
    for step in (1, 2):  # The second time, gradients arrive by way of placeholders.
        with optimizer.no_sync():
            for scale in (1.0, 2.0, 4.0):
                (scale * Scale.apply(fresh, shared)).backward()
                direct.backward(given)
        assert step == 2 or optimizer._zerorng.parts().grads.pending[0].tensor.data_ptr() == makes[0]
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        assert [param.unique().tolist() for param in params] == [[-7.0 * step], [-7.0 * step], [-9.0 * step]]
        assert (reused.unique().tolist(), given.unique().tolist()) == ([4.0], [3.0])


@on_ranks(2)
def test_no_sync_adds_16_bit_gradients_in_fp32():
    weight = nn.Parameter(torch.zeros(300, dtype=torch.bfloat16))
    optimizer = zerorng.optim.SGD([weight], lr=1.0)
    with optimizer.no_sync():
        for gradient in (256.0, 0.5, 0.25):
            (weight.sum() * gradient).backward()
    assert optimizer.full_grad(weight).tolist() == [256.75] * 300


@on_ranks(2, 3)
def test_join_when_data_ends_early():
    twins = Twins()
    schedulers = twins.both(lambda _, optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8))

    def train(model, optimizer, scheduler, step, ranks, scale):
        for who in ranks:
            (loss_of(model, step, who) * scale).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        scheduler.step()
        model.zero_grad()

    for counts in ([1, 4, 2], [3, 0, 3]):
        with zerorng.join(schedulers[0]):
            for step in range(counts[rank()]):
                train(twins.model, twins.optimizer, schedulers[0], step, [rank()], 1.0)
        for step in range(max(counts[: world()])):
            active = [who for who in range(world()) if step < counts[who]]
            train(twins.plain_model, twins.plain, schedulers[1], step, active, 1 / world())
        twins.check()
        assert schedulers[0].last_epoch == schedulers[1].last_epoch
    twins.train(1)


@on_ranks(2, 3)
def test_one_rank_evaluates_and_saves_while_the_others_go_on():
    twins = Twins(name="AdamW", lr=0.01)
    for step in range(4):
        twins.backward()
        twins.both(lambda _, optimizer: (optimizer.step(), optimizer.zero_grad()))
        twins.steps += 1
        if rank() == step % world():
            with torch.no_grad():
                loss_of(twins.model, "validation")
            torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])
    twins.check()


@on_ranks(2)
def test_the_programs_own_collectives_may_come_between_ours():
    twins = Twins(options={"transport": "process_group", "max_chunk_bytes": 1024})
    twins.model[2].weight.register_hook(lambda gradient: dist.all_reduce(torch.ones(3)))
    twins.train(3)
    assert_same_everywhere(twins.optimizer.last_step.grad_norm)


@on_ranks(3)
def test_ranks_in_different_calls_all_raise():
    twins = Twins()
    with pytest.raises(
        zerorng.RankMismatchError, match=r"ranks 0, 2 in optimizer\.step\(\); rank 1 in optimizer\.add_"
    ):
        twins.optimizer.add_param_group({"params": []}) if rank() == 1 else twins.optimizer.step()
    twins.train(1)


@on_ranks(2)
def test_a_round_may_be_served_in_inference_mode():
    twins = Twins(options={"transport": "process_group"})
    twins.backward(lambda model, who, scale: who and (loss_of(model, who) * scale).backward())
    with torch.inference_mode():
        zerorng.broadcast_module(twins.model, buffers_only=True)
    twins.both(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
    twins.step()
    twins.train(1)
