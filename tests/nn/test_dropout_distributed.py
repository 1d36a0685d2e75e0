import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zerorng
from tests.nn.test_dropout import seeded
from tests.ranks import run_ranks
from zerorng.nn import dropout


def compare_with_unsplit(mesh, placements, shape, function=dropout):
    whole = seeded(torch.randn, shape).requires_grad_()
    expected = seeded(dropout, whole, 0.4)
    expected.square().sum().backward()
    x = distribute_tensor(whole.detach(), mesh, placements).requires_grad_()
    y = seeded(function, x, 0.4)
    y.full_tensor().square().sum().backward()
    assert y.placements == x.placements
    assert torch.equal(y.full_tensor(), expected), placements
    assert torch.equal(x.grad.full_tensor(), whole.grad), placements


def every_placement():
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    for placement in choices:
        compare_with_unsplit(line, [placement], (3, 5, 14))  # uneven, and empty on the last rank
    for placements in itertools.product(choices, repeat=2):
        compare_with_unsplit(square, placements, (3, 5, 14))


def test_a_dtensor_gets_the_unsplit_mask_however_it_is_cut():
    run_ranks(4, every_placement)


def special_cases():
    mesh = init_device_mesh("cpu", (2,))
    transposed = distribute_tensor(torch.ones(6, 9), mesh, [Shard(1)]).t()
    y = seeded(dropout, transposed, 0.5)
    assert torch.equal(y.full_tensor().flatten(), seeded(dropout, torch.ones(54), 0.5))

    local = torch.ones(40, requires_grad=True)
    y = seeded(dropout, DTensor.from_local(local, mesh, [Partial()]), 0.5).full_tensor()
    y.sum().backward()
    assert torch.equal(y, seeded(dropout, torch.full((40,), 2.0), 0.5))
    assert torch.equal(local.grad, y / 2)

    with pytest.raises(ValueError, match="DTensor"):
        dropout(transposed, 0.5, shard=(0, 0, 9))
    lopsided = DTensor.from_local(torch.ones(1 + 4 * mesh.get_local_rank()), mesh, [Shard(0)], shape=(6,), stride=(1,))
    with pytest.raises(ValueError, match=r"torch\.chunk"):
        dropout(lopsided, 0.5)

    compare_with_unsplit(mesh, [Shard(1)], (3, 8), torch.compile(dropout, backend="aot_eager", fullgraph=True))


def test_transposed_partial_misshapen_and_compiled_dtensors():
    run_ranks(2, special_cases)


def after_a_column_parallel_layer():
    mesh = zerorng.init(seed=1, tensor_parallel=2).mesh["tp"]
    whole, x = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.5), nn.Linear(64, 8)), torch.ones(4, 8)

    def split(**options):
        plan = {"0": ColwiseParallel(**options), "3": RowwiseParallel()}
        return parallelize_module(copy.deepcopy(whole), mesh, plan)

    def halves_are_equal(output):
        masks = [torch.empty(4, 32), torch.empty(4, 32)]
        dist.all_gather(masks, (output != 0).float())
        return torch.equal(*masks)

    # By default the layer gives a plain tensor, which doesn't say that it is a half.
    model = split()
    assert halves_are_equal(model[:3](x))
    with zerorng.rng.fork("tensor"):
        assert not halves_are_equal(model[:3](x))

    zerorng.nn.replace_dropout(whole)
    model = split(use_local_output=False)
    outputs = []
    for module in (whole, model):
        with zerorng.rng.fork("dropout", "one key for both"):
            outputs.append(module(x))
        outputs[-1].square().sum().backward()
    assert not halves_are_equal(model[:3](x).to_local())
    torch.testing.assert_close(outputs[1] + 0, outputs[0])
    torch.testing.assert_close(model[0].weight.grad.full_tensor(), whole[0].weight.grad)


def test_after_a_column_parallel_layer_a_dtensor_gets_the_unsplit_mask_and_a_fork_its_own():
    run_ranks(2, after_a_column_parallel_layer)
