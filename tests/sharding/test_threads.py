"""Unrelated optimizers in the threads of one process, as under Optuna's `n_jobs`."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, loss_of, mlp

LIMIT_S = 60


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result(LIMIT_S) for future in [pool.submit(function) for function in functions]]


class Trial:
    """A model whose every gradient waits for the other trial's, so that the two backward passes interleave."""

    def __init__(self, number, count, meeting):
        self.number, self.count, self.model, self.optimizer = number, count, mlp(), None
        self.plain_model = copy.deepcopy(self.model)
        for param in self.model.parameters():
            param.register_hook(lambda _: (meeting.wait(LIMIT_S), None)[1])

    def build(self):
        self.optimizer = zerorng.optim.SGD(self.model.parameters(), lr=0.1, max_grad_norm=100.0)

    def train(self):
        if self.optimizer is None:
            self.build()
        for step in range(6 // (self.count or 1)):
            for index in zerorng.microbatches(self.count) if self.count else [0]:
                loss_of(self.model, self.number, step, index).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def check(self):
        plain, count = torch.optim.SGD(self.plain_model.parameters(), lr=0.1), self.count or 1
        for step in range(6 // count):
            for index in range(count):
                (loss_of(self.plain_model, self.number, step, index) / count).backward()
            plain.step()
            plain.zero_grad()
        torch.testing.assert_close(self.model.state_dict(), self.plain_model.state_dict())


@pytest.mark.parametrize(
    ("counts", "built_outside"),
    [((0, 0), False), ((0, 0), True), ((2, 3), False), ((2, 3), True), ((0, 3), False)],
    ids=str,
)
def test_two_trials_each_match_plain_torch(counts, built_outside):
    meeting = threading.Barrier(2)
    trials = [Trial(number, count, meeting) for number, count in enumerate(counts)]
    for trial in trials if built_outside else ():
        trial.build()
    in_threads(*(trial.train for trial in trials))
    for trial in trials:
        trial.check()


@pytest.mark.parametrize("loop_is_outside", [False, True])
def test_a_loop_may_hand_its_backward_passes_to_another_thread(loop_is_outside):
    """As autograd does on an accelerator. The optimizer is built by a third thread in one case."""
    twins = Twins()

    def train():
        for index in zerorng.microbatches(3):
            in_threads(loss_of(twins.model, index).backward)
            (loss_of(twins.plain_model, index) / 3).backward()
        twins.step()

    in_threads(train) if loop_is_outside else train()
    assert twins.steps == 1


def test_gradients_that_another_threads_loop_assigns_get_its_divisor():
    weight = torch.zeros(1, requires_grad=True)
    optimizer = zerorng.optim.SGD([weight], lr=1.0)

    def train():
        for index in zerorng.microbatches(4):
            weight.grad = torch.ones(1) * (index + 1)
        optimizer.step()

    in_threads(train)
    assert weight.item() == -1.0


def test_a_gradient_that_was_given_to_the_wrong_loop_is_never_stepped_on():
    twins, before = Twins(), mlp().state_dict()
    with ThreadPoolExecutor(1) as trainer:
        for _ in zerorng.microbatches(2):  # This thread's loop has nothing to do with the optimizer that it built.
            trainer.submit(loss_of(twins.model).backward).result(LIMIT_S)
        with pytest.raises(zerorng.RankMismatchError, match="Build each optimizer in the thread that trains it"):
            trainer.submit(twins.optimizer.step).result(LIMIT_S)
    torch.testing.assert_close(twins.model.state_dict(), before, rtol=0, atol=0)


def test_one_trials_failure_leaves_the_other_alone():
    failing, other = Twins(name="AdamW", lr=0.1), Twins()
    failing.train(1)
    failing.backward()
    failing.optimizer.state[failing.model[0].weight]["exp_avg"] = torch.zeros(1)
    with pytest.raises(ValueError, match="exp_avg"):
        failing.optimizer.step()
    other.train(2)


@on_ranks(2)
def test_threads_that_share_several_ranks_are_told():
    first, second = Twins(), Twins()
    first.train(1)
    with pytest.warns(match="stepped by different threads") if torch.distributed.get_rank() == 0 else nullcontext():
        in_threads(lambda: second.train(1))
