"""Operations on `p.grad` when the model is split over ranks."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zerorng
from tests.ranks import on_ranks
from tests.twins import batch, rank


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value.clone()


IDIOMS = [
    lambda p: p.grad.abs().max(),
    lambda p: p.grad.float().norm(),
    lambda p: torch.isfinite(p.grad).all(),
    lambda p: (p.grad * p.detach()).sum(),
    lambda p: p.grad.nan_to_num_().tanh_().mul_(2).clone(),
    lambda p: p.grad.add_(p.detach(), alpha=0.1).clone(),
    lambda p: p.grad.copy_(p.grad * 0.5).clone(),
    lambda p: [setattr(p, "grad", p.grad * 3), p.grad][1],
]


@on_ranks(4)
def test_gradients_of_dtensors():
    layout, models = zerorng.init(1, tensor_parallel=2), []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(nn.Sequential(nn.Linear(6, 90), nn.Tanh(), nn.Linear(90, 6)))
    model, plain = models
    parallelize_module(model, layout.mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizers = zerorng.optim.SGD(model.parameters(), lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    for step, idiom in enumerate(IDIOMS):
        for index in zerorng.microbatches(3):
            model(batch(step, index, shape=(4, 6))).square().mean().backward()
        (sum(plain(batch(step, index, shape=(4, 6))).square().mean() for index in range(3)) / 3).backward()
        torch.testing.assert_close(*[[whole(idiom(param)) for param in each.parameters()] for each in models])
        model[0].weight.grad.to_local()[3] = 0
        plain[0].weight.grad[[3, 48]] = 0
        torch.testing.assert_close(model[0].weight.grad.full_tensor(), plain[0].weight.grad)
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        torch.testing.assert_close([whole(param) for param in model.parameters()], list(plain.parameters()))


@on_ranks(4)
def test_the_norm_is_right_when_one_pipeline_stage_alone_edits():
    layout = zerorng.init(1, mesh=torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp")))
    weight = nn.Parameter(torch.zeros(300))
    optimizer = zerorng.optim.SGD([weight], lr=1.0, max_grad_norm=1.0)
    for edit in (lambda: weight.grad.add_(1), lambda: setattr(weight, "grad", weight.grad + 1)):
        optimizer.zero_grad()
        for _ in zerorng.microbatches(3):
            (3 * weight).sum().backward()
        if layout.pp_rank == 0:
            edit()
        optimizer.step()
        torch.testing.assert_close(optimizer.last_step.grad_norm, 5 * 300**0.5, msg=str(rank()))
