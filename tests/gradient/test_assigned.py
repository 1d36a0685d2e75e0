"""Gradients that a program assigns after a loop over micro-batches."""

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks
from tests.twins import rank


def after_a_loop():
    first, second = nn.Parameter(torch.zeros(300)), nn.Parameter(torch.zeros(300))
    optimizer = zerorng.optim.SGD([first, second], lr=1.0, seed=0)
    for _ in zerorng.microbatches(4):
        (first.sum() + 2 * second.sum()).backward()
    return first, second, optimizer


@on_ranks(1, 3)
def test_equal_tensors_outlast_a_step_and_take_a_plain_pass():
    first, second, optimizer = after_a_loop()
    first.grad = torch.full_like(first, 5.0)
    optimizer.step()
    second.grad = None
    first.sum().backward()
    optimizer.step()
    assert (first.unique().item(), second.unique().item()) == (-11, -2)


@on_ranks(2)
def test_tensors_that_differ_are_refused_beside_the_loops():
    first, _, optimizer = after_a_loop()
    first.grad = torch.full_like(first, rank())
    with pytest.raises(RuntimeError, match="the same on every rank"):
        optimizer.step()
