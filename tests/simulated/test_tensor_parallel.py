"""Tensor parallelism on the simulated device, against one process on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import inputs_for
from tests.simulated.watch import counting
from tests.twins import assert_same_everywhere, digest

HYPER = {"lr": 0.5, "momentum": 0.9}
SHAPE = (2, 4, 6)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 90), nn.Tanh(), nn.Linear(90, 6))


def plain_run(steps):
    """The weights and the last norm, after steps of three micro-batches."""
    model = block()
    optimizer = torch.optim.SGD(model.parameters(), **HYPER)
    for step in range(steps):
        for index in range(3):
            (model(inputs_for(model, step, index, shape=SHAPE)).square().mean() / 3).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step(), optimizer.zero_grad()
    return list(model.parameters()), norm.item()


def train(forward, model, optimizer, steps):
    for step in steps:
        for index in zerorng.microbatches(3):
            forward(model, inputs_for(model, step, index, shape=SHAPE)).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()


@on_simulated(4)
def test_dtensors_train_and_resume(tmp_path):
    mesh = zerorng.init(1, tensor_parallel=2).mesh["tp"]
    assert mesh.device_type == DEVICE

    def build():
        plan = {"1": SequenceParallel(), "2": ColwiseParallel(input_layouts=Shard(1)), "4": RowwiseParallel()}
        model = parallelize_module(block().to(DEVICE), mesh, plan)
        return model, zerorng.optim.SGD(model.parameters(), **HYPER, max_grad_norm=0.05, max_chunk_bytes=2000)

    def forward(model, inputs):
        hidden = DTensor.from_local(model[0](inputs), mesh, [Replicate()])
        return model[1:](hidden.redistribute(placements=[Shard(1)]))

    model, optimizer = build()
    train(forward, model, optimizer, range(2))
    zerorng.save(tmp_path, model=model, optimizer=optimizer)
    model, optimizer = build()
    zerorng.load(tmp_path, model=model, optimizer=optimizer)
    train(forward, model, optimizer, range(2, 3))

    weights = [(p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]
    expected, norm = plain_run(3)
    torch.testing.assert_close(weights, expected)
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    assert_same_everywhere(digest(weights))


@on_simulated(4)
def test_stock_clipping_of_split_dtensors_waits_once_and_so_does_the_step():
    mesh = zerorng.init(1, tensor_parallel=2).mesh["tp"]
    model = parallelize_module(block().to(DEVICE), mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})
    optimizer = zerorng.optim.SGD(model.parameters(), **HYPER)
    for step in range(2):
        for index in zerorng.microbatches(3):
            model(inputs_for(model, step, index, shape=SHAPE)).square().mean().backward()
        with counting() as clip:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        with counting() as update:
            optimizer.step(), optimizer.zero_grad()
    assert (clip.host_waits.total(), update.host_waits.total()) == (1, 1), (clip.host_waits, update.host_waits)
    weights = [(p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]
    torch.testing.assert_close((weights, norm.item()), plain_run(2))


class SumOver(torch.autograd.Function):
    """Adds up a group's tensors in forward. The gradient passes through."""

    @staticmethod
    def forward(_, tensor, group):
        dist.all_reduce(total := tensor.clone(), group=group)
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient, None


@on_simulated(2, 4)
def test_hand_split_groups():
    layout = zerorng.init(1, tensor_parallel=2)
    own = slice(45 * layout.tp_rank, 45 * layout.tp_rank + 45)

    def cut(params):
        *early, up, up_bias, down, down_bias = params
        return [*early, up[own], up_bias[own], down[:, own], down_bias]

    params = nn.ParameterList(param.detach().contiguous().to(DEVICE) for param in cut(block().parameters()))
    groups = [
        {"params": params[:4], "tensor_parallel": "partial"},  # Each rank sees the gradient through its slice alone.
        {"params": params[4:7], "tensor_parallel": "split"},
        {"params": params[7:]},
    ]
    optimizer = zerorng.optim.SGD(groups, **HYPER, max_grad_norm=0.05, max_chunk_bytes=2000)

    def forward(params, inputs):
        hidden = nn.functional.layer_norm(nn.functional.linear(inputs, *params[:2]), [6], *params[2:4])
        hidden = nn.functional.linear(hidden, *params[4:6]).tanh()
        return SumOver.apply(hidden @ params[6].T, layout.mesh["tp"].get_group()) + params[7]

    train(forward, params, optimizer, range(3))
    expected, norm = plain_run(3)
    torch.testing.assert_close([param.detach().cpu() for param in params], cut(expected))
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
