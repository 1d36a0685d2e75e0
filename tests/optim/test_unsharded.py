"""partition="none", with torch's classes and with one that nothing else can run, beside every other option."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, assert_same_everywhere, batch, digest, gathered, loss_of, mlp, rank, world


class Everything(torch.optim.Optimizer):
    """It scales by a global norm, adds noise, and keeps counts in its groups, in a key of its own and on itself."""

    def __init__(self, params, lr=0.1, noise=0.01):
        super().__init__(params, {"lr": lr, "noise": noise})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        params = [param for group in self.param_groups for param in group["params"] if param.grad is not None]
        self.state["norm"] = self.state.get("norm", 1.0) + float(sum(param.grad.square().sum() for param in params))
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for param in filter(lambda param: param.grad is not None, group["params"]):
                moment = self.state[param].setdefault("moment", torch.zeros_like(param)).lerp_(param.grad, 0.5)
                noise = torch.randn_like(param) + random.random() + np.random.rand()
                param -= group["lr"] * moment / self.state["norm"] / group["count"] + group["noise"] * noise


class Stray(torch.optim.Optimizer):
    """Its numbers come from a generator that no one else can reach."""

    def __init__(self, params):
        super().__init__(params, {})
        self.generator = np.random.default_rng()

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param += self.generator.random()


def twins_of(kind, options=None, model=None, **hyper):
    twins = Twins(model, options=options)
    twins.optimizer = zerorng.ShardedOptimizer(twins.model.parameters(), kind, **twins.options, **hyper)
    twins.plain = kind(twins.plain_model.parameters(), **hyper)
    twins.sides = [(twins.model, twins.optimizer), (twins.plain_model, twins.plain)]
    return twins


def train(model, optimizer, steps):
    for step in steps:
        for index in zerorng.microbatches(5):
            loss_of(model, step, index).backward()
        optimizer.step()
        optimizer.zero_grad()
    return digest(model.parameters())


def _train_each(folder, steps):
    """Each run goes on from the last one's checkpoint, if there is one."""
    digests = {}
    for kind in (torch.optim.AdamW, torch.optim.Adafactor, Everything):
        for dtype in (torch.float32, torch.bfloat16):
            for partition in ("none", None):
                model = mlp(dtype)
                zerorng.init(seed=7)
                options = {"partition": partition, "max_grad_norm": 0.05, "max_chunk_bytes": 3000, "check_every": 1}
                optimizer = zerorng.ShardedOptimizer(model.parameters(), kind, lr=0.01, **options)
                # Every run saves under one partition what the next loads under the other.
                names = [f"{kind.__name__}-{dtype}-{each}" for each in (partition, None if partition else "none")]
                if steps[0]:
                    zerorng.load(folder / names[1], model=model, optimizer=optimizer)
                digests[kind, dtype, partition] = train(model, optimizer, steps)
                if not steps[0]:
                    zerorng.save(folder / names[0], model=model, optimizer=optimizer)
                optimizer.close()
    return digests


def test_the_bits_depend_on_neither_the_partition_nor_the_ranks_nor_a_resume(tmp_path):
    (alone,) = run_ranks(1, _train_each, tmp_path / "alone", range(4))
    run_ranks(3, _train_each, tmp_path, range(2))
    assert run_ranks(2, _train_each, tmp_path, range(2, 4)) == [alone] * 2
    assert all(value == alone[kind, dtype, None] for (kind, dtype, _), value in alone.items())
    assert len(set(alone.values())) == len(alone) // 2


@on_ranks(3)
def test_every_rank_has_plain_torchs_state():
    for transport in ("shared_memory", "sockets", "process_group"):
        options = {"partition": "none", "transport": transport, "max_grad_norm": 0.1}
        for twins in (Twins(options=options), twins_of(Everything, options, noise=0.0)):
            twins.train(2)
            torch.testing.assert_close(*twins.both(lambda model, each: [each.state[p] for p in model.parameters()]))
            if rank() == 1:  # No peer is asked.
                torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])
            twins.both(lambda _, optimizer, twins=twins: optimizer.load_state_dict(twins.optimizer.state_dict()))
            with twins.optimizer.full_state(twins.model[0].weight) as state:
                for each in (state, twins.plain.state[twins.plain_model[0].weight]):
                    next(iter(each.values()))[3] = 1.0
            twins.train(2)
            assert twins.optimizer.last_step.largest_chunk_bytes <= 4000


@on_ranks(2)
def test_replicas_draw_the_first_ones_numbers_and_keep_their_own():
    def seed(number):
        torch.manual_seed(number), random.seed(number), np.random.seed(number)

    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    twins = twins_of(Everything)
    assert twins.optimizer.partition == "none"
    for own in (rank(), 0):
        twins.backward()
        seed(own), twins.optimizer.step()
        after = draws()
        seed(0), twins.plain.step()
        if own:
            seed(own)
        assert after == draws()
        twins.check()


@on_ranks(3)
def test_replicas_stay_equal_whatever_the_class_draws_from():
    model = mlp()
    optimizer = zerorng.shard(Stray(model.parameters()))
    assert optimizer.partition == "none" and train(model, optimizer, range(2)) != digest(mlp().parameters())
    assert_same_everywhere(digest(model.parameters()))


@on_ranks(3)
def test_a_rank_that_has_joined_keeps_the_whole_state_too():
    twins = twins_of(Everything, noise=0.0)
    with zerorng.join():
        for step in range(1 + rank()):
            loss_of(twins.model, step, rank()).backward()
            twins.optimizer.step(), twins.optimizer.zero_grad()
    for step in range(world()):
        (sum(loss_of(twins.plain_model, step, who) for who in range(step, world())) / world()).backward()
        twins.plain.step(), twins.plain.zero_grad()
    twins.check()
    assert twins.optimizer.param_groups[0]["count"] == twins.optimizer.calls == world()
    twins.train(1)


@on_ranks(2)
def test_masters_skipped_steps_and_a_later_group():
    model, plain_model = mlp(torch.bfloat16), mlp(torch.bfloat16).float()
    optimizer = zerorng.shard(Everything(model[0].parameters(), noise=0.0), model=model)
    plain = Everything(plain_model[0].parameters(), noise=0.0)
    for step in range(4):
        if step == 1:
            optimizer.add_param_group({"params": model[2].parameters()})
            plain.add_param_group({"params": plain_model[2].parameters()})
        (loss_of(model, step) * (float("inf") if step == 2 and rank() else 1)).backward()
        if step != 2:
            for ours, its in zip(
                *([p for g in each.param_groups for p in g["params"]] for each in (optimizer, plain)), strict=True
            ):
                its.grad = optimizer.full_grad(ours)
            plain.step()
        optimizer.step(), model.zero_grad()
    masters = [entry["master"] for key, entry in optimizer.state_dict()["state"].items() if key != "norm"]
    torch.testing.assert_close(masters, list(plain_model[:3].parameters()), rtol=0, atol=0)
    torch.testing.assert_close(list(model[:3].parameters()), [each.bfloat16() for each in masters], rtol=0, atol=0)
    assert [group["count"] for group in optimizer.param_groups] == [3, 2]


class Sharpness(torch.optim.SGD):
    """It takes its gradient a little further uphill, and scales its step by the loss."""

    @torch.no_grad()
    def step(self, closure):
        closure()
        moves = {param: 0.1 * param.grad for param in self.param_groups[0]["params"]}
        torch._foreach_add_(list(moves), list(moves.values()))
        self.zero_grad()
        loss = closure()
        torch._foreach_sub_(list(moves), list(moves.values()))
        torch._foreach_mul_([param.grad for param in moves], float(loss))
        super().step()


@on_ranks(2)
def test_a_class_that_calls_the_closure_itself():
    for kind, options, hyper in (
        (Sharpness, {"max_grad_norm": 0.1}, {"lr": 0.5, "momentum": 0.5}),
        (torch.optim.LBFGS, {"partition": "none"}, {"max_iter": 3, "lr": 0.1}),
    ):
        twins = twins_of(kind, options, mlp(torch.float64), **hyper)

        def closure(model, ranks, factor=1.0, kind=kind, twins=twins):
            with torch.enable_grad():
                if kind is not Sharpness:
                    model.zero_grad()
                (
                    loss := sum(model(batch(who).double()).square().mean() for who in ranks) / len(ranks) * factor
                ).backward()
            if model is twins.plain_model and kind is Sharpness:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        for factor in (1.0, math.inf if rank() else 1.0, 1.0):
            twins.optimizer.step(functools.partial(closure, twins.model, [rank()], factor))
            if not twins.optimizer.last_step.skipped:
                twins.plain.step(functools.partial(closure, twins.plain_model, range(world())))
            twins.both(lambda model, _: model.zero_grad())
            twins.check()
        assert digest(twins.model.parameters()) != digest(mlp(torch.float64).parameters())


@on_ranks(4)
def test_tensor_groups():
    layout = zerorng.init(1, tensor_parallel=2)

    def groups():
        shared, own = nn.Parameter(torch.ones(200)), nn.Parameter(torch.full((200,), float(layout.tp_rank)))
        return [{"params": [shared]}, {"params": [own], "tensor_parallel": "split"}]

    for kind in (torch.optim.SGD, type("Mine", (torch.optim.SGD,), {"__module__": __name__})):
        optimizer = zerorng.ShardedOptimizer(groups(), kind, lr=1.0, partition="none")
        shared, own = (group["params"][0] for group in optimizer.param_groups)
        ((shared + own) * layout.dp_rank).sum().backward()
        optimizer.step()
        assert shared.unique().tolist() == [0.5] and own.unique().tolist() == [layout.tp_rank - 0.5]
    with pytest.raises(ValueError, match=r"split over a tensor group.*would drift apart"):
        zerorng.ShardedOptimizer(groups(), Everything)
    with pytest.raises(ValueError, match="split over a tensor group, but this optimizer needs whole tensors"):
        split = parallelize_module(nn.Linear(4, 4), layout.mesh["tp"], ColwiseParallel())
        zerorng.optim.AdamW(split.parameters(), partition="none")
    model = mlp()  # With nothing split, a class may draw: the ranks of a tensor group share their generators.
    assert len(set(gathered(train(model, zerorng.shard(Everything(model.parameters())), range(2))))) == 1
