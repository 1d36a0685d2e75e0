"""One layer in two optimizers, against plain torch."""

import contextlib
import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import assert_same_everywhere, batch, digest, rank, world

# The layers of the older optimizer, and of the newer. Layer 0 is the trunk, and the others are its heads.
OVERLAPS = [([0, 1], [0, 2]), ([0, 1, 2], [0, 1, 2]), ([0], [0, 1, 2]), ([0, 1, 2], [0])]


def make_model():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(7, 61), nn.Linear(61, 13), nn.Linear(61, 3)])


def make_optimizers(library, model, overlap, **options):
    older, newer = ([param for index in layers for param in model[index].parameters()] for layers in overlap)
    return [library.SGD(older, lr=0.1, momentum=0.5, **options), library.AdamW(newer, lr=0.01, eps=1e-3)]


def loss_of(model, head, *labels):
    return model[head](model[0](batch(head, *labels)).tanh()).square().mean()


class Both:
    """A program that is run on zerorng's optimizers, and on plain ones that get every rank's batch."""

    def __init__(self, overlap, **options):
        self.model = make_model()
        self.plain_model = copy.deepcopy(self.model)
        self.ours = make_optimizers(zerorng.optim, self.model, overlap, **options)
        self.plain = make_optimizers(torch.optim, self.plain_model, overlap)

    def run(self, program, steps=3):
        def ours(head, step):
            loss_of(self.model, head, step, rank()).backward()

        def plain(head, step):
            sum(loss_of(self.plain_model, head, step, who) / world() for who in range(world())).backward()

        for step in range(steps):
            program(self.ours, lambda head, step=step: ours(head, step))
            program(self.plain, lambda head, step=step: plain(head, step))
            torch.testing.assert_close(self.model.state_dict(), self.plain_model.state_dict())
        assert_same_everywhere(digest(self.model.parameters()))

    def close(self):
        for optimizer in self.ours:
            optimizer.close()


def in_turn(optimizers, backward):
    for head, optimizer in enumerate(optimizers, 1):
        optimizer.zero_grad()
        backward(head)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
        optimizer.step()


def on_one_gradient(optimizers, backward):
    backward(1), backward(2)
    for optimizer in optimizers:
        optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad(set_to_none=False)


def with_closures(optimizers, backward):
    for head, optimizer in enumerate(optimizers, 1):
        optimizer.step(lambda head=head, optimizer=optimizer: (optimizer.zero_grad(), backward(head)))


@on_ranks(1, 3)
def test_two_optimizers_give_plain_torchs_weights():
    for overlap in OVERLAPS:
        for program in (in_turn, on_one_gradient, with_closures):
            both = Both(overlap, **({"partition": "tensors"} if program is with_closures else {}))
            both.run(program)
            both.close()


@on_ranks(2)
def test_the_older_one_clips_and_reads_the_shared_gradient():
    for overlap in OVERLAPS[:2]:
        both = Both(overlap, max_grad_norm=0.05)
        older, plain = both.ours[0], both.plain[0].param_groups[0]["params"]
        for step in range(2):
            with older.no_sync():
                loss_of(both.model, 1, step, rank()).backward()
            sum(loss_of(both.plain_model, 1, step, who) / world() for who in range(world())).backward()
            torch.testing.assert_close(older.full_grad(both.model[0].weight), plain[0].grad)
            norms = {index: param.grad.norm().item() for index, param in enumerate(plain) if param.grad is not None}
            assert older.grad_norms() == pytest.approx(norms, rel=1e-5)
            norm = nn.utils.clip_grad_norm_(plain, 0.05)
            for optimizer in (older, both.plain[0]):
                optimizer.step(), optimizer.zero_grad()
            assert older.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        torch.testing.assert_close(both.model.state_dict(), both.plain_model.state_dict())
        both.close()


@on_ranks(1, 2)
def test_the_older_one_goes_on_when_the_newer_has_gone():
    for overlap in OVERLAPS[:2]:
        for ends in ("closed", "dropped", "dropped on one rank"):
            both = Both(overlap)
            both.run(in_turn, 1)
            newer, _ = both.ours.pop(), both.plain.pop()
            both.model.zero_grad(), both.plain_model.zero_grad()
            if ends == "closed":
                newer.close()
            elif ends == "dropped" or rank() == 0:
                del newer
                gc.collect()
            for model, scale, ranks in ((both.model, 1, [rank()]), (both.plain_model, world(), range(world()))):
                sum(model[0](batch(who)).square().mean() / scale for who in ranks).backward()  # The trunk comes first.
            both.run(lambda optimizers, _: optimizers[0].step(), 1)
            both.run(in_turn, 2)
            both.close()


@on_ranks(2)
def test_a_gradient_that_went_with_the_newer_one_is_missed():
    both = Both(OVERLAPS[0])
    loss_of(both.model, 1, rank()).backward()
    both.ours.pop().close(), both.plain.pop()
    with pytest.raises(zerorng.RankMismatchError, match="went with another optimizer"):
        both.ours[0].step()
    both.run(in_turn)


def _in_loops(overlap):
    model = make_model()
    optimizers = make_optimizers(zerorng.optim, model, overlap)
    for step in range(3):
        for head, optimizer in enumerate(optimizers, 1):
            optimizer.zero_grad()  # The other one's head keeps its gradient from the loop before.
            for index in zerorng.microbatches(3):
                loss_of(model, head, step, index).backward()
            model[0].weight.grad.mul_(model[0].weight > 0)
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()
    return model.state_dict()


def _every_overlap_in_loops():
    return [_in_loops(overlap) for overlap in OVERLAPS]


def test_loops_give_the_same_bits_at_any_size():
    (alone,) = run_ranks(1, _every_overlap_in_loops)
    torch.testing.assert_close(run_ranks(2, _every_overlap_in_loops), [alone] * 2, rtol=0, atol=0)
    for overlap, found in zip(OVERLAPS, alone, strict=True):
        model = make_model()
        optimizers = make_optimizers(torch.optim, model, overlap)
        for step in range(3):
            for head, optimizer in enumerate(optimizers, 1):
                optimizer.zero_grad()
                sum(loss_of(model, head, step, index) / 3 for index in range(3)).backward()
                model[0].weight.grad.mul_(model[0].weight > 0)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
                optimizer.step()
        torch.testing.assert_close(found, model.state_dict())


@on_ranks(1, 2)
def test_a_head_that_is_resized_before_training():
    for head in (1, 2):
        both = Both(OVERLAPS[0])
        for model in (both.model, both.plain_model):
            model[head].weight.data, model[head].bias.data = batch(shape=(5, 61)) / 9, torch.zeros(5)
        both.run(in_turn)
        both.close()


@on_ranks(2)
def test_three_optimizers_with_a_scaler_and_a_rank_that_runs_out():
    def train(library, model, batches):
        optimizers = [*make_optimizers(library, model, OVERLAPS[0]), library.SGD(model[0].parameters(), lr=0.05)]
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        with zerorng.join(scaler) if library is zerorng.optim else contextlib.nullcontext():
            for step, ranks in batches:
                for head, optimizer in zip((1, 2, 1), optimizers, strict=True):
                    model.zero_grad()
                    loss = sum(loss_of(model, head, step, who) for who in ranks)
                    scaler.scale(loss if library is zerorng.optim else loss / 2).backward()
                    scaler.step(optimizer)
                scaler.update()
        return model.state_dict()

    ours = train(zerorng.optim, make_model(), [(step, [rank()]) for step in range(2 + rank())])
    torch.testing.assert_close(ours, train(torch.optim, make_model(), [(0, [0, 1]), (1, [0, 1]), (2, [1])]))


class TwoLooks(torch.optim.Optimizer):
    """It steps down the gradient, calls the closure again, and steps once more."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        for _ in range(2):
            closure()
            for group in self.param_groups:
                for param in (param for param in group["params"] if param.grad is not None):
                    param.data.sub_(param.grad, alpha=group["lr"])


@on_ranks(2)
def test_an_older_one_that_calls_the_closure_itself():
    both = Both(([1], [0, 2]))
    both.close()
    both.ours = [zerorng.ShardedOptimizer(both.model[:2].parameters(), TwoLooks)]
    both.ours.append(zerorng.optim.SGD(both.model[::2].parameters(), lr=0.1))
    both.plain = [TwoLooks(both.plain_model[:2].parameters()), torch.optim.SGD(both.plain_model[::2].parameters(), 0.1)]
    both.run(with_closures)


@on_ranks(1, 2)
def test_a_shared_trunk_that_is_resized_before_training():
    for overlap in OVERLAPS[:2]:
        both = Both(overlap)
        for model in (both.model, both.plain_model):
            model[0].weight.data, model[0].bias.data = batch(shape=(90, 7)) / 3, torch.zeros(90)
            model[1].weight.data, model[2].weight.data = batch(shape=(13, 90)) / 9, batch(shape=(3, 90)) / 9
        both.run(in_turn)
        both.close()


@on_ranks(1, 2)
def test_a_shared_16_bit_weight_takes_both_optimizers_steps_and_says_what_is_lost():
    """In units of bf16's spacing. A quarter from each optimizer would never move the weight in plain torch."""
    unit, weight = 2**-7, nn.Parameter(torch.ones(300, dtype=torch.bfloat16))
    optimizers = [zerorng.optim.SGD([weight], lr=unit) for _ in range(2)]

    def move(sizes):
        for optimizer, size in zip(optimizers, sizes, strict=True):
            (-weight.float().sum() * size).backward()
            optimizer.step(), optimizer.zero_grad()
        return ((weight.float() - 1) / unit).unique().tolist()

    with warnings.catch_warnings(record=True) as caught, mock.patch("zerorng._messages._given", set()):
        warnings.simplefilter("always")
        assert [move((2, 3)), move((-1, 4))] == [[5], [8]]
        assert [move((0.25, 0.25)) for _ in range(3)] == [[8], [8], [9]]
    assert sum("own FP32 masters" in str(each.message) for each in caught) == (rank() == 0)
