"""`microbatches(n, per_exchange=k)`, against sums that are made by hand in one process."""

import contextlib
import copy
import logging
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, batch, digest, loss_of, mlp, rank, world
from zerorng._plan.runs import runs_of

SHAPES = [(7, 2), (8, 4), (5, 3), (2, 5), (6, 1)]  # even and ragged runs, and idle replicas


class Awkward(nn.Module):
    """A tied weight, and heads that each micro-batch may leave out."""

    def __init__(self):
        super().__init__()
        self.first, self.dropout = nn.Linear(7, 131), nn.Dropout(0.3)
        self.heads = nn.ModuleList(nn.Linear(7, 23) for _ in range(3))

    def forward(self, *labels):
        hidden = self.dropout(self.first(batch(*labels).to(self.first.weight.dtype)).tanh()) @ self.first.weight
        return self.heads[labels[-1] % 3](hidden).float().square().mean()


def test_runs_cover_each_microbatch_once_and_in_order():
    assert [runs_of(7, 2, replica, 3) for replica in range(3)] == [
        [range(2), range(6, 7)],
        [range(2, 4)],
        [range(4, 6)],
    ]
    assert runs_of(2, 5, 1, 2) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@on_ranks(1, 3)
def test_the_gradient_is_the_sum_of_the_runs_sums(dtype):
    torch.manual_seed(0)
    model = Awkward().to(dtype).eval()
    plain, optimizer = copy.deepcopy(model), zerorng.optim.SGD(model.parameters(), lr=0.1, max_chunk_bytes=2000)
    for count, length in SHAPES:
        for index in zerorng.microbatches(count, per_exchange=length):
            model(index).backward()
        for param, twin in zip(model.parameters(), plain.parameters(), strict=True):
            own = [torch.autograd.grad(plain(index), twin, allow_unused=True)[0] for index in range(count)]
            runs = [
                [each.float() for each in own[at : at + length] if each is not None] for at in range(0, count, length)
            ]
            if any(runs):
                assert torch.equal(optimizer.full_grad(param), sum(map(sum, runs)) / count)
            else:
                assert param.grad is None
        optimizer.zero_grad()


def one_pass(model, step, index):
    (loss := model(step, index)).backward()
    return loss


def some_without_backward(model, step, index):
    return one_pass(model, step, index) if index % 4 in (0, 2) else model(step, index)


def two_passes(model, step, index):
    model.heads[0](batch(index).to(model.first.weight.dtype)).sum().backward(inputs=[model.heads[0].bias])
    (loss := model(step, index)).backward(inputs=[p for p in model.parameters() if p is not model.heads[0].bias])
    return loss


def recomputed(model, step, index):
    (loss := checkpoint(model, step, index, use_reentrant=False)).backward()
    return loss


def train(folder=None, stop=None, **options):
    """The records and the weights after each step. With a folder, it resumes there or saves at `stop`."""
    results, told = [], []
    logging.getLogger("zerorng").addFilter(lambda record: told.append(record) if record.levelno > 20 else None)
    for number, work in enumerate([one_pass, some_without_backward, two_passes, recomputed]):
        zerorng.init(seed=7)
        model = Awkward().to([torch.float32, torch.bfloat16][number % 2])
        own, loose = list(model.parameters())[:-2], torch.optim.SGD(model.heads[2].parameters(), lr=0.1)
        optimizer = zerorng.optim.AdamW(own, lr=0.01, model=model, max_grad_norm=0.3, **options)
        path = folder and folder / str(number)
        start = zerorng.load(path, model=model, optimizer=optimizer)["step"] if path and not stop else 0
        for step, (count, length) in list(enumerate(SHAPES))[start:stop]:
            loop = zerorng.microbatches(count, per_exchange=length)
            for index in loop:
                loop.record(loss=work(model, step, index))
                if step % 2:
                    loop.add_weight(index + 3)
            optimizer.step(), loose.step(), model.zero_grad()
            results.append((step, loop.means["loss"], optimizer.last_step.grad_norm, digest(model.parameters())))
        if stop:
            zerorng.save(path, model=model, optimizer=optimizer, step=stop)
    assert not told
    return results


@pytest.fixture(scope="module")
def one_replica():
    return run_ranks(1, train)[0]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {}),
        (2, {"transport": "sockets", "max_chunk_bytes": 600}),
        (3, {"transport": "process_group", "max_chunk_bytes": 2000}),
        (4, {"max_chunk_bytes": 3000}),
    ],
)
def test_the_same_bits_on_any_number_of_replicas(one_replica, size, options):
    assert run_ranks(size, train, **options) == [one_replica] * size


def test_the_same_bits_across_a_resume_at_another_size(one_replica, tmp_path):
    run_ranks(3, train, tmp_path, 2)
    assert run_ranks(2, train, tmp_path)[0] == [row for row in one_replica if row[0] >= 2]


@on_ranks(2)
def test_a_run_is_sent_once_and_during_its_last_pass():
    model = mlp()
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    loss_of(model, 0).backward()
    optimizer.step(), optimizer.zero_grad()
    once, pending = optimizer.last_step.gradient_bytes_sent, optimizer._zerorng.parts().grads.pending
    for index in zerorng.microbatches(16, per_exchange=4):
        loss_of(model, index).backward()
        assert len(pending) == (0 if index % 4 == 3 else 6)
    optimizer.step()
    assert optimizer.last_step.gradient_bytes_sent == 2 * once


@pytest.mark.parametrize("no_sync", ["around", "inside"])
@on_ranks(2)
def test_with_no_sync(no_sync):
    twins = Twins()
    with twins.optimizer.no_sync() if no_sync == "around" else contextlib.nullcontext():
        for index in zerorng.microbatches(7, per_exchange=2):
            with twins.optimizer.no_sync() if index % 3 else contextlib.nullcontext():
                loss_of(twins.model, index).backward()
    (sum(loss_of(twins.plain_model, index) for index in range(7)) / 7).backward()
    twins.step()
    twins.train(1)


@on_ranks(1, 2)
def test_misuse_raises_on_every_rank_and_changes_nothing():
    twins = Twins()
    model, optimizer = twins.model, twins.optimizer

    def loop(inside):
        for index in zerorng.microbatches(6, per_exchange=3):
            loss_of(model, index).backward()
            if inside(index):
                break

    for message, inside in [
        ("in the middle", lambda index: model.zero_grad() if index == 1 else None),
        ("in the middle", lambda index: model[0].bias.grad.mul_(2) is None if index % 3 == 0 else None),
        ("inside a microbatches", lambda index: optimizer.step() if index == 0 else None),
        ("before its end", lambda index: True),
    ]:
        with pytest.raises(RuntimeError, match=message):
            loop(inside)
            optimizer.step()
        optimizer.zero_grad()
        twins.check()
    for length in (0, 1.5, True, None):
        with pytest.raises(ValueError, match=f"per_exchange={length} must be a whole number"):
            zerorng.microbatches(4, per_exchange=length)
    if world() > 1:
        with pytest.raises(zerorng.RankMismatchError, match="per_exchange is 1 on rank 0 but 2 on rank 1"):
            list(zerorng.microbatches(4, per_exchange=1 + rank()))
    twins.train(1)


@on_ranks(1, 3)
def test_the_loader_follows_the_runs_and_tells_of_other_ones():
    zerorng.init(seed=3)
    loader = zerorng.data.loader(list(range(100)), 2, 7, per_exchange=2)
    batches = iter(loader)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for step in range(2):
            for index in zerorng.microbatches(7, per_exchange=2):
                assert next(batches).tolist() == loader.batch_sampler.indices(step, index)
        assert not told
        for _ in zerorng.microbatches(7):
            next(batches)
    assert rank() or "per_exchange=2 is read by a loop over zerorng.microbatches(7, per_exchange=1)" in str(told[0])
