import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zerorng
from tests.ranks import on_ranks
from tests.twins import batch, rank, world
from zerorng.comm import BoundedCommunicator
from zerorng.comm._limits import parse_chunk_bytes


class Spy(TorchDispatchMode):
    """Notes the size of every tensor that reaches a collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            self.sizes += [leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        return func(*args, **(kwargs or {}))


@on_ranks(1, 2, 3)
def test_collectives_are_exact_and_within_the_limit():
    for limit in (24, 100, 10**6):
        communicator = BoundedCommunicator(None, limit)
        assert communicator.inner is dist.group.WORLD
        for numel, dtype in [
            (0, torch.float32),
            (1, torch.float64),
            (37, torch.float32),
            (22, torch.bfloat16),
            (9, torch.int16),
        ]:
            inputs = [(batch(who, shape=(numel, world())) * 9).to(dtype).t() for who in range(world())]
            wide = [tensor.float() if dtype == torch.bfloat16 else tensor for tensor in inputs]
            total = sum(wide[1:], wide[0]).to(dtype)
            copied, reduced, largest = (inputs[rank()].clone() for _ in range(3))
            part, everything = torch.empty(numel, dtype=dtype), torch.empty(world(), world(), numel, dtype=dtype)
            with Spy() as spy:
                communicator.broadcast(copied, src=world() - 1)
                communicator.all_reduce(reduced)
                communicator.all_reduce(largest, dist.ReduceOp.MAX)
                communicator.reduce_scatter(part, inputs[rank()])
                communicator.all_gather(everything, inputs[rank()])
            expected = [inputs[-1], total, torch.stack(inputs).amax(0), total[rank()], torch.stack(inputs)]
            torch.testing.assert_close([copied, reduced, largest, part, everything], expected, rtol=0, atol=0)
            assert bool(spy.sizes) == (numel > 0 and world() > 1) and max(spy.sizes, default=0) <= limit
        assert communicator.all_gather_bytes(b"\xff" * 300 * rank()) == [b"\xff" * 300 * who for who in range(world())]


@on_ranks(3)
def test_bad_calls_raise_on_every_rank():
    good = BoundedCommunicator(None, 64)
    cases = [
        (
            lambda: BoundedCommunicator(None, 64 + rank()).all_reduce(torch.ones(3)),
            "max_chunk_bytes is 64 on rank 0 but 65",
        ),
        (lambda: BoundedCommunicator(None, 8).all_reduce(torch.ones(3)), "3 ranks need at least 12 bytes"),
        (lambda: good.broadcast(torch.ones(1 + rank())), "numel is 1 on rank 0 but 2"),
        (lambda: good.broadcast(torch.ones(1), src=3), "src=3"),
        (lambda: good.all_gather(torch.ones(6 + (rank() == 1)), torch.ones(2)), "rank 1: .* must have 6"),
        (lambda: good.all_reduce(torch.ones(1), "median"), "'median' is unknown"),
    ]
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()
    good.all_reduce(mean := torch.tensor(float(rank())), "avg")
    assert mean.item() == 1.0


@on_ranks(3)
def test_a_subgroup():
    group = dist.new_group([1, 2])
    if rank():
        BoundedCommunicator(group, "1kB").broadcast(value := torch.tensor(rank()), src=1)
        assert value.item() == 2


@on_ranks(3)
def test_an_optimizer_keeps_the_limit_for_a_parameter_a_thousand_times_larger():
    weight = nn.Parameter(batch(rank(), shape=(12001,)))
    codes = nn.Parameter(torch.arange(100) * (1 + rank()), requires_grad=False)
    with Spy() as spy:
        optimizer = zerorng.optim.SGD([weight, codes], lr=1.0, max_chunk_bytes=48, transport="process_group")
        (weight * (1 + rank())).sum().backward()
        optimizer.step()
    assert len(spy.sizes) > 3000 and max(spy.sizes) == optimizer.last_step.largest_chunk_bytes == 48
    assert torch.equal(weight, batch(0, shape=(12001,)) - (world() + 1) / 2) and torch.equal(codes, torch.arange(100))


def test_sizes_as_people_write_them():
    assert list(map(parse_chunk_bytes, [5, "16MiB", "1.5 kB", "2gib", "300"])) == [5, 2**24, 1500, 2**31, 300]
    for bad in (0, -4, 1.5, True, "16M", "", None):
        with pytest.raises(ValueError, match="is not a size"):
            parse_chunk_bytes(bad)


@on_ranks(3)
def test_rank_world_size_and_device_are_the_groups():
    everyone, pair = BoundedCommunicator(None, 64), dist.new_group([1, 2])
    assert (everyone.rank, everyone.world_size, everyone.device) == (rank(), 3, torch.device("cpu"))
    if rank() == 0:
        with pytest.raises(ValueError, match="Rank 0 is not in this group"):
            BoundedCommunicator(pair, 64)
    else:
        communicator = BoundedCommunicator(pair, 64)
        assert (communicator.rank, communicator.world_size) == (rank() - 1, 2)
