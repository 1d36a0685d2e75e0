"""Randomness as a training script meets it: through init, the optimizer and microbatches, on real processes."""

import io
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import zerorng
from tests.ranks import run_ranks
from zerorng import data, rng

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def mask(dropout=torch.nn.functional.dropout):
    return tuple(dropout(torch.ones(4096), 0.5).bool().tolist())


def step(model, optimizer):
    model(torch.ones(4)).sum().backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
    optimizer.zero_grad()
    return [str(warning.message) for warning in caught]


def masks_on_a_mesh(names):
    layout = zerorng.init(seed=5, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
    model = torch.nn.Linear(4, 4)
    found = {"replica": layout.dp_rank, "weights": tuple(model.weight.flatten().tolist()), "steps": [], "notices": []}
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    for number in range(3):
        if number == 1 and layout.tp_rank == 0:
            iter(DataLoader([0]))
        masks = {"stock": mask(), "own": mask(zerorng.nn.dropout)}
        with rng.fork("tensor"):
            masks["tensor"] = mask()
        with rng.fork("dropout"):
            masks["forked"] = mask(zerorng.nn.dropout)
        if number == 1:
            with pytest.raises(RuntimeError, match="'dropout' has drifted"):
                rng.check()
        else:
            rng.check()
        found["steps"].append(masks)
        found["notices"].append(step(model, optimizer))
    return found


def test_masks_on_two_replicas_of_two_tensor_ranks():
    layouts = [run_ranks(4, masks_on_a_mesh, names) for names in [("dp", "tp"), ("tp", "dp")]]
    for ranks in layouts:
        ranks.sort(key=lambda rank: rank["replica"])
        assert len({rank["weights"] for rank in ranks}) == 1
        for number in range(3):
            stock, own, tensor, forked = zip(*(rank["steps"][number].values() for rank in ranks), strict=True)
            assert own[0] == own[1] != own[2] == own[3]
            assert len(set(tensor)) == 4
            assert forked[0] == forked[1] != forked[2] == forked[3]
            assert (stock[0] == stock[1] != stock[2] == stock[3]) == (number != 1)
            assert 0.45 < np.mean(np.equal(stock[0], stock[2])) < 0.55
            assert any(rank["notices"][number] for rank in ranks) == (number == 1)
        assert len({masks["stock"] for masks in ranks[0]["steps"]}) == 3
    assert [rank["steps"] for rank in layouts[0]] == [rank["steps"] for rank in layouts[1]]


def build_without_init(seed):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    before = torch.get_rng_state()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1, seed=seed)
    step(model, optimizer)
    return torch.equal(torch.get_rng_state(), before), mask(), sum("mask" in str(w.message) for w in caught)


def build_unseeded_then_seeded():
    return build_without_init(None), build_without_init(1)


def test_equal_masks_are_warned_of_once_and_the_optimizers_seed_cures_them():
    unseeded, seeded = zip(*run_ranks(2, build_unseeded_then_seeded), strict=True)
    assert [(untouched, warned) for untouched, _, warned in unseeded] == [(True, 1), (True, 0)]
    assert unseeded[0][1] == unseeded[1][1]
    assert seeded[0][1] != seeded[1][1]
    assert [warned for _, _, warned in seeded] == [0, 0]


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((4,), index / 24) + torch.randn(4) * random.random() + float(np.random.rand())


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 16), torch.nn.Linear(16, 1)

    def block(self, x):
        with rng.fork("tensor"):
            x = torch.nn.functional.dropout(self.first(x), 0.3)
        return zerorng.nn.dropout(x, 0.3)

    def forward(self, x):
        return self.second(torch.nn.functional.dropout(checkpoint(self.block, x, use_reentrant=False), 0.3))


def train(workers, saved=None, looping=True):
    """Up to step 6, with 3 steps to an epoch. Returns the weights, and what was saved before each step."""
    zerorng.init(seed=11 if saved is None else 99)
    model = Model()
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.1, max_grad_norm=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    objects, start, saves = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, 0, {}
    if saved is not None:
        state = torch.load(io.BytesIO(saved), weights_only=True)
        start = state["step"]
        for name, target in objects.items():
            target.load_state_dict(state[name])
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    batches = iter(data.loader(Augmented(), 2, 4, start_step=start, **options))
    for number in range(start, 6):
        buffer = io.BytesIO()
        torch.save({"step": number} | {name: source.state_dict() for name, source in objects.items()}, buffer)
        saves[number] = buffer.getvalue()
        for _ in zerorng.microbatches(4) if looping else range(4 // dist.get_world_size()):
            model(next(batches)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    optimizer.close()
    return [parameter.tolist() for parameter in model.parameters()], saves


def train_from_each(workers, starts):
    return [train(workers, saved)[0] for saved in starts]


def test_shuffled_augmented_training_is_one_run_on_any_replicas_workers_and_resume():
    ((expected, saves),) = run_ranks(1, train, 0)
    starts = [None, saves[2], saves[3]]  # from scratch, in mid-epoch, and at an epoch's end
    for size, workers in [(2, 2), (3, 0)]:
        assert run_ranks(size, train_from_each, workers, starts) == [[expected] * 3] * size


def train_and_resume_without_a_loop():
    weights, saves = train(0, looping=False)
    return weights, [train(0, saves[number], looping=False)[0] for number in (0, 2, 3)]


def test_a_plain_loop_resumes_exactly_on_as_many_replicas():
    for weights, resumed in run_ranks(2, train_and_resume_without_a_loop):
        assert resumed == [weights] * 3
