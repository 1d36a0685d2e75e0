"""Methods of a class that step by themselves, in place of the program's call of step()."""

import math
import warnings

import pytest
import torch
from torch import nn

import zerorng
from tests.optim.test_unsharded import twins_of
from tests.ranks import on_ranks
from tests.twins import assert_same_everywhere, digest, loss_of, mlp, rank


class TwoSteps(torch.optim.Optimizer):
    """It goes uphill, and then back, and steps an optimizer inside it on the gradient from up there."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD(self.param_groups, lr=lr, momentum=0.5)
        self.inner.state = self.state

    @torch.no_grad()
    def first_step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["before"] = param.clone()
            param.add_(param.grad, alpha=0.1)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for param in self.param_groups[0]["params"]:
            param.copy_(self.state[param].pop("before"))
        self.inner.step()
        self.zero_grad()


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        self._move()

    @torch.no_grad()
    def _move(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            moment = self.state[param].setdefault("moment", torch.zeros_like(param))
            param.sub_(moment.lerp_(param.grad, 0.5), alpha=self.param_groups[0]["lr"])


class Tidy(Momentum):
    def advance(self):
        self.step()
        self.zero_grad()


class Direct(Momentum):
    def advance(self):
        self._move()
        self.zero_grad()


class ByLoss(Momentum):
    """A loss of 1 or more leaves its step as it is."""

    def step(self, closure=None):
        self.param_groups[0]["lr"] = 0.5 * (1.0 if closure is None else min(1.0, closure().item()))
        self._move()


@on_ranks(2)
def test_a_class_that_reads_the_loss_gets_the_mean_loss():
    twins = twins_of(ByLoss, lr=0.5)

    def closure(model, ranks):
        model.zero_grad()
        (loss := sum(loss_of(model, who) for who in ranks) / len(ranks)).backward()
        return loss

    for _ in range(2):
        twins.optimizer.step(lambda: closure(twins.model, [rank()]))
        twins.plain.step(lambda: closure(twins.plain_model, [0, 1]))
        twins.check()
    assert twins.optimizer.param_groups[0]["lr"] < 0.5


@on_ranks(1, 2)
def test_the_second_of_two_steps_is_clipped_counted_and_skipped():
    twins = twins_of(TwoSteps, {"max_grad_norm": 0.05}, lr=0.5)
    for is_finite in (True, False, True, True):
        twins.backward()
        twins.both(lambda _, optimizer: optimizer.first_step())
        twins.backward()
        norm = nn.utils.clip_grad_norm_(twins.plain_model.parameters(), 0.05)
        if not is_finite:
            (loss_of(twins.model) * math.inf).backward()
            twins.plain_model.zero_grad()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*skipped the step")
            twins.both(lambda _, optimizer: optimizer.second_step())
        twins.check()
        report = twins.optimizer.last_step
        assert report.skipped != is_finite and all(param.grad is None for param in twins.model.parameters())
        assert report.skipped or (report.clipped and report.grad_norm == pytest.approx(norm.item(), rel=1e-5))


@on_ranks(2)
def test_the_program_steps_and_saves_the_optimizer_inside():
    twins = twins_of(TwoSteps, lr=0.5)
    for is_direct in (True, True, False, True, False):
        twins.backward()
        if is_direct:
            twins.both(lambda _, optimizer: (optimizer.inner.step(), optimizer.zero_grad()))
        else:
            twins.both(lambda _, optimizer: optimizer.first_step())
            twins.backward()
            twins.both(lambda _, optimizer: optimizer.second_step())
        twins.check()
        torch.testing.assert_close(*twins.both(lambda _, optimizer: optimizer.state_dict()["state"]))
        torch.testing.assert_close(*twins.both(lambda _, optimizer: optimizer.inner.state_dict()["state"]))


@on_ranks(2)
def test_a_method_that_calls_step_gives_the_bits_of_step():
    for dtype in (torch.float32, torch.bfloat16):
        digests = []
        for act in (lambda each: each.advance(), lambda each: (each.step(), each.zero_grad())):
            model = mlp(dtype)
            optimizer = zerorng.shard(Tidy(model.parameters(), 0.5), max_grad_norm=0.05)
            for step in range(3):
                loss_of(model, step, rank()).backward()
                act(optimizer)
            digests.append(digest(model.parameters()))
        assert digests[0] == digests[1] != digest(mlp(dtype).parameters())
        assert_same_everywhere(digests)


@on_ranks(2)
def test_one_that_updates_without_step_is_right_and_says_that_it_is_not_clipped():
    twins = twins_of(Direct, {"max_grad_norm": 100.0}, lr=0.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            twins.backward()
            twins.both(lambda _, optimizer: optimizer.advance())
            twins.check()
    assert sum("max_grad_norm has clipped nothing" in str(each.message) for each in caught) == (rank() == 0)


@on_ranks(2)
def test_with_a_part_of_the_state_they_raise():
    for kind, partition in ((Tidy, "tensors"), (Direct, "elements")):
        twins = twins_of(kind, {"partition": partition}, lr=0.5)
        twins.backward()
        with pytest.raises(RuntimeError, match=r'advance\(\) works on the gradient.*Pass partition="none"'):
            twins.optimizer.advance()
        twins.step()
