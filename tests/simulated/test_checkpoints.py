"""Saving from the simulated device, and loading onto it."""

import signal

import pytest
import torch
from torch import nn

import zerorng
from tests.checkpoint.support import same, watching_bytes
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import Pair, loss_of, on_stream
from tests.simulated.watch import counting
from tests.twins import rank, world


def save_now(path, **objects):
    zerorng.save(path, **objects)
    return lambda: None


def save_while_training(path, **objects):
    return zerorng.save_in_background(path, **objects).wait


@pytest.mark.parametrize("save", [save_now, save_while_training])
@on_simulated(2)
def test_a_loaded_run_follows_plain_torch(tmp_path, save):
    old = Pair("AdamW", {"lr": 1e-3})
    with on_stream(torch.Stream(DEVICE)):
        old.train(2)
        wait = save(tmp_path, model=old.model, optimizer=old.optimizer)
        old.train(1)
    wait()
    old.check()

    new = Pair("AdamW", {"lr": 1e-3})
    for _ in range(2):
        new.replay(), new.step_plain()
    with on_stream(torch.Stream(DEVICE)):
        zerorng.load(tmp_path, model=new.model, optimizer=new.optimizer)
    new.check_state()
    new.train(1)
    new.check()


def train(steps, load=None, save=None):
    """Masks come from the device's generator and from zerorng's dropout, and bf16 weights have masters."""
    zerorng.init(8 if load else 7, device=DEVICE, deterministic=True)
    model = nn.Sequential(nn.Linear(7, 531), nn.Dropout(0.2), nn.Linear(531, 5), zerorng.nn.Dropout(0.1))
    model.to(DEVICE, torch.bfloat16)
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.1, max_chunk_bytes=5000 * world())
    if load:
        zerorng.load(load, model=model, optimizer=optimizer)
    for step in steps:
        for index in zerorng.microbatches(3):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()
    if save:
        zerorng.save(save, model=model, optimizer=optimizer)
    return [param.detach().cpu() for param in model.parameters()], optimizer.state_dict()["state"]


def test_a_run_resumes_at_another_size_with_the_same_bits(tmp_path):
    (expected,) = run_simulated(1, train, range(4))
    run_simulated(3, train, range(2), save=tmp_path / "half")
    assert same(run_simulated(2, train, range(2, 4), load=tmp_path / "half"), [expected] * 2)


@on_simulated(2)
def test_the_devices_generator_resumes(tmp_path):
    zerorng.init(1, device=DEVICE)
    torch.rand(3, device=DEVICE)
    zerorng.save(tmp_path)
    expected = torch.rand(3, device=DEVICE)
    zerorng.init(2, device=DEVICE)
    zerorng.load(tmp_path)
    assert torch.equal(torch.rand(3, device=DEVICE), expected)


@on_simulated(4)
def test_a_background_save_brings_only_this_ranks_share_to_the_host(tmp_path):
    zerorng.init(1, device=DEVICE)
    model = nn.Sequential(*[nn.Linear(257, 257) for _ in range(16)]).to(DEVICE)
    model[:8].requires_grad_(False)
    optimizer = zerorng.optim.AdamW(model[8:].parameters())
    model(torch.ones(1, 257, device=DEVICE)).sum().backward()
    optimizer.step()
    weight_bytes = sum(param.nbytes for param in model.parameters())
    with watching_bytes() as seen, counting() as counts:
        pending = zerorng.save_in_background(tmp_path, model=model, optimizer=optimizer)
    pending.wait()
    share = 2 * weight_bytes / world()  # The moments of half the model are as large as the whole.
    assert 0.85 * share < seen["copied"] < 1.15 * share
    assert seen["hashed"] < weight_bytes / 100
    assert counts.peak_bytes - counts.live_bytes < weight_bytes / 4


@on_simulated(2)
def test_a_replica_that_differs_in_one_bit_gets_its_own_tensor_back(tmp_path):
    def made():
        noise = torch.randint(256, (70_001,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        tensors = [noise.to(DEVICE, copy=True)[first:] for first in (0, 0, 1, 4)]
        for tensor, place in zip(tensors, (0, -1, 65_536, 65_535), strict=True):
            tensor[place] ^= 128 * rank()
        return tensors

    zerorng.save(tmp_path, tensors=made())
    assert same(zerorng.load(tmp_path)["tensors"], [tensor.cpu() for tensor in made()])


@pytest.mark.parametrize("tensor_parallel", [1, 2])
@on_simulated(2)
def test_a_signal_to_one_rank_reaches_all_in_the_next_step(tensor_parallel):
    zerorng.init(1, device=DEVICE, tensor_parallel=tensor_parallel)
    weight = nn.Parameter(torch.ones(300, device=DEVICE))
    optimizer = zerorng.optim.AdamW([weight], max_grad_norm=1.0)
    with zerorng.StopOnSignal() as stop:
        for step in range(4):
            weight.sum().backward()
            if (step, rank()) == (3, 1):
                signal.raise_signal(signal.SIGTERM)
            optimizer.step(), optimizer.zero_grad()
            assert stop.requested == (step == 3)
