"""`draws=` as a training script meets it, on real processes."""

import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, random_split

import zerorng
from tests.ranks import run_ranks
from tests.rng.support import draw_all
from tests.simulated.device import DEVICE
from tests.simulated.launch import run_simulated
from zerorng import rng


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(64, 8), torch.nn.Linear(8, 64)
        self.dropout, self.masks = torch.nn.Dropout(0.5), []

    def forward(self, x):
        x = self.dropout(self.down(self.up(x)))
        self.masks.append(tuple(x[0].ne(0).tolist()))
        return x


def build(seed, tensor_parallel):
    layout = zerorng.init(seed=seed, tensor_parallel=tensor_parallel, draws="same")
    model = Model()
    parallelize_module(model, layout.mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return layout, model, zerorng.optim.SGD(model.parameters(), lr=0.1)


def split_and_train(layout, model, optimizer):
    found = [list(random_split(range(20), [10, 10])[0])]
    for _ in range(2):
        model(torch.ones(1 + layout.dp_rank, 64)).mean().backward()
        found.append(draw_all())
        rng.check()
        optimizer.step(), optimizer.zero_grad()
    return found


def train_and_save(path):
    warnings.simplefilter("error", RuntimeWarning)
    layout, model, optimizer = build(1, 2)
    before = split_and_train(layout, model, optimizer)
    if layout.dp_rank == 0:
        model(torch.ones(3, 64))  # evaluation on one replica, with dropout on
    before.append(draw_all())
    zerorng.save(path, model=model, optimizer=optimizer)
    del model.masks[2:]
    after, masks = split_and_train(layout, model, optimizer), model.masks
    optimizer.close()
    assert resume(path, 1) == (after, masks[2:])
    return before, after, masks


def resume(path, seed):
    layout, model, optimizer = build(seed, 2)
    zerorng.load(path, model=model, optimizer=optimizer)
    return split_and_train(layout, model, optimizer), model.masks


def test_same_on_two_tensor_groups_and_after_a_resume_on_one(tmp_path):
    before, after, masks = zip(*run_ranks(4, train_and_save, tmp_path / "run"), strict=True)
    assert before == (before[0],) * 4 and after == (after[0],) * 4 and before[0][0] != after[0][0]
    assert masks[0] == masks[1] and masks[2] == masks[3] and len({*masks[0], *masks[2]}) == 8
    assert run_ranks(2, resume, tmp_path / "run", 1) == [(after[0], masks[0][2:])] * 2


def seed_plus_rank():
    warnings.simplefilter("error", RuntimeWarning)
    with pytest.raises(zerorng.RankMismatchError, match="draws"):
        zerorng.init(seed=1, draws="same" if dist.get_rank() else None)
    zerorng.init(seed=1, draws="different")
    order = next(iter(DataLoader(range(50), 50, shuffle=True))).tolist()
    files, generator = random.sample(range(50), 50), np.random.default_rng(np.random.randint(2**31))
    model = torch.nn.Linear(4, 4)
    built = model.weight.tolist()
    zerorng.optim.SGD(model.parameters(), lr=0.1)
    rng.check()
    return (order, files, generator.random(), built), model.weight.tolist()


def test_different_gives_each_replica_its_data_and_the_first_ones_weights():
    (first, first_weights), (second, second_weights) = run_ranks(2, seed_plus_rank)
    assert all(ours != theirs for ours, theirs in zip(first, second, strict=True))
    assert first_weights == second_weights == first[-1]


class OnBoth(Model):
    def forward(self, x):
        return zerorng.nn.dropout(super().forward(x), 0.2) * torch.rand(()).item()


def on_the_device():
    found = []
    for reentrant in (None, False, True):
        zerorng.init(seed=1, draws="same")
        model = OnBoth().to(DEVICE)
        built = torch.rand(4, device=DEVICE).tolist()
        optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            x = torch.ones(1 + dist.get_rank(), 64, device=DEVICE, requires_grad=True)
            (model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)).mean().backward()
            common = built, draw_all()
            optimizer.step(), optimizer.zero_grad()
        found.append((common, model.up.weight.tolist(), model.masks[0]))
        optimizer.close()
    assert found == [found[0]] * 3
    return found[0]


def test_same_with_an_accelerator_whose_thread_recomputes():
    first, second = run_simulated(2, on_the_device)
    assert first[:2] == second[:2] and first[2] != second[2]
