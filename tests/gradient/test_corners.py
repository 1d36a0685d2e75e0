"""Programs that once got a wrong gradient, lost an edit, or raised."""

import math

import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.gradient.test_idioms import plainly
from tests.ranks import on_ranks
from tests.twins import Twins, batch, loss_of, mlp, rank


def error_feedback(a, b):
    old = a.grad.data
    a.grad.data = old.clamp(-0.001, 0.001)
    return old - a.grad.data


def data_twice(a, b):
    grad = a.grad
    grad.data = grad.data * 2
    old = grad.detach()
    grad.data = grad.data + 1
    return old, grad


def data_of_an_alias(a, b):
    a.grad = grad = a.grad.detach()
    grad.data = grad.data * 2
    grad.data = grad.data + 1


def flat_buffer(a, b):
    flat = torch.stack([a.grad, b.grad])
    a.grad.data, b.grad.data = flat
    flat.mul_(3)


def result_of_a_cleared_gradient(a, b):
    squares, sizes = a.grad**2, b.grad.abs()
    a.grad, b.grad = None, sizes
    return squares.sum(), b.grad.sum()


def edit_after_a_swap(a, b):
    a.grad, b.grad = b.grad, a.grad.t()
    a.grad.mul_(2)
    b.grad.mul_(3)


def clamped_zeros(a, b):
    a.grad.zero_().clamp_(min=0.25)
    b.grad.zero_().clamp_(max=-0.25)


def one_operand_in_two_shapes(a, b):
    column = batch("column", shape=(4, 1))
    a.grad.view(-1, 4, 1).mul_(column)
    a.grad.view(-1, 4, 2).mul_(column)


def write_to_a_copy_while_reading(a, b):
    (grad := a.grad).copy_(a.grad * 2)
    grad.add_(b.grad)


def through_the_constructor(a, b):
    return torch.Tensor(a.grad).sum()


def lone_read_among_assigned(a, b):
    a.grad.copy_(a.grad * 2)
    seen = [b.grad.sum(), a.grad.sum()] if rank() == 0 else None
    dist.barrier()
    a.grad.mul_(3)
    return seen


def lone_read_between_clears(a, b):
    a.grad = None
    seen = b.grad.norm() if rank() == 1 else None
    b.grad = None
    a.grad = torch.ones_like(a)
    return seen


def lone_read_before_a_result_is_fetched(a, b):
    a.grad = a.grad.abs()
    seen = b.grad.norm() if rank() == 0 else None
    b.grad.mul_(2)
    return seen


PROGRAMS = [
    *(error_feedback, data_twice, data_of_an_alias, flat_buffer, result_of_a_cleared_gradient, edit_after_a_swap),
    *(clamped_zeros, one_operand_in_two_shapes, write_to_a_copy_while_reading, through_the_constructor),
    *(lone_read_among_assigned, lone_read_between_clears, lone_read_before_a_result_is_fetched),
]


def twins_of_two():
    torch.manual_seed(0)
    return Twins(nn.Sequential(nn.Linear(40, 40, bias=False), nn.Linear(40, 40, bias=False)), lr=0.01)


def work(model, who, scale):
    (model(batch(who, shape=(5, 40))).square().mean() * scale).backward()


def play(program):
    twins = twins_of_two()
    twins.backward(work)
    results = twins.both(lambda model, _: plainly(program(*model.parameters())))
    torch.testing.assert_close(*results, msg=lambda text: f"{program.__name__}: {text}")
    twins.step()
    twins.optimizer.close()


@on_ranks(2)
def test_against_plain_torch():
    for program in PROGRAMS:
        play(program)


@on_ranks(2)
def test_nan_to_num_leaves_a_bfloat16_gradient_finite():
    model = mlp(torch.bfloat16)
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    loss_of(model, rank()).backward()
    model[0].weight.grad[3] = math.inf
    assert model[0].weight.grad.nan_to_num_().max() == torch.finfo(torch.bfloat16).max
    optimizer.close()


@on_ranks(2)
def test_a_model_that_has_gradients_can_be_converted():
    twins = Twins()
    twins.backward()
    twins.both(lambda model, _: model.share_memory().double())
    torch.testing.assert_close(*twins.both(lambda model, _: model[0].weight.grad), rtol=1e-5, atol=1e-7)
    twins.both(lambda model, _: model.float())
    twins.step()
