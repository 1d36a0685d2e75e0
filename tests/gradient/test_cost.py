"""A loop over all parameters' gradients: its work is counted, and so is the memory that it holds."""

import gc
import sys

import pytest
import torch
from torch import nn

import zerorng
from tests.ranks import on_ranks

LOOPS = {
    "scale each by its own number": lambda p, i: p.grad.mul_(1 + i / 1000),
    "clip each by its norm": lambda p, i: p.grad.mul_(0.1 / p.grad.norm()),
    "two norms of each": lambda p, i: (p.grad.norm(1), p.grad.norm(2)),
    "a norm after each gather": lambda p, i: (p.grad.t()[0].zero_(), p.grad.norm()),
    "check each": lambda p, i: p.grad.isfinite().all(),
    "decay each": lambda p, i: p.grad.add_(p.detach(), alpha=0.1),
    "assign each": lambda p, i: setattr(p, "grad", p.grad * 2),
    "copy into each": lambda p, i: p.grad.copy_(p.grad * 2),
}


def with_gradients(count, shape, **options):
    params = [nn.Parameter(torch.ones(shape)) for _ in range(count)]
    optimizer = zerorng.optim.SGD(params, lr=0.1, seed=0, **options)
    sum(param.sum() for param in params).backward()
    return params, optimizer


def work_of(loop, count):
    """The lines that the gradient's code runs, with a scan of the slots as one for each."""
    from zerorng._grads.slots import GradSlots

    params, optimizer = with_gradients(count, (4, 4))
    counts = [0]

    def trace(frame, event, _):
        if not any(f"zerorng/{folder}" in frame.f_code.co_filename for folder in ("_grads", "_engine", "_protocol")):
            return None
        counts[0] += count if event == "call" and frame.f_code is GradSlots.scan.__code__ else 1
        return trace

    sys.settrace(trace)
    for index, param in enumerate(params):
        loop(param, index)
    optimizer.step()
    sys.settrace(None)
    optimizer.close()
    return counts[0]


@on_ranks(2)
def test_the_work_is_linear_in_the_number_of_parameters():
    for name, loop in LOOPS.items():
        work_of(loop, 2)
        few, many = work_of(loop, 10), work_of(loop, 80)
        assert many <= 8 * few, (name, few, many)


@pytest.mark.parametrize("name", ["a norm after each gather", "decay each", "assign each", "copy into each"])
@on_ranks(2)
def test_a_loop_never_holds_the_whole_gradient(name):
    params, optimizer = with_gradients(40, (50, 100), max_chunk_bytes=30_000)
    held = []
    for index, param in enumerate(params):
        LOOPS[name](param, index)
        held.append(live_bytes())
    assert max(held) - held[0] <= 5 * 20_000, held
    optimizer.step()


def live_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_cpu]
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())
