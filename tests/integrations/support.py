"""Importing a framework takes seconds, so each file runs all its scenarios in one pair of ranks."""

import copy
import functools
import itertools
import os
import pickle
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from zerorng import rng

# Hugging Face's libraries read these when they are imported. TRL would otherwise report every trainer to a server.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


class Scenarios:
    """Functions of a folder that all scenarios share. Their results are looked up by name, and come by rank."""

    def __init__(self):
        self.together, self.alone = [], []

    def on_two_ranks(self, function):
        self.together.append(function)
        return function

    def on_one_process(self, function):
        """These come last, on rank 0, with no process group."""
        self.alone.append(function)
        return function

    def run(self, folder):
        first, second = run_ranks(2, _play, self.together, self.alone, folder, limit_s=280)
        return {name: [value, second[name]] if name in second else value for name, value in first.items()}


def name_the_job():
    """Set the variables that a launcher would have set for two ranks, and return their names."""
    rank = dist.get_rank()
    job = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # The group exists, so nothing connects.
    os.environ.update({name: str(value) for name, value in job.items()}, OMP_NUM_THREADS="1")
    return list(job)


def _play(together, alone, folder):
    rank, job, results = dist.get_rank(), name_the_job(), {}
    for function in together:
        rng.reset()
        results[function.__name__] = function(Path(folder))
        dist.barrier()
    dist.destroy_process_group()
    for name in job:
        os.environ.pop(name, None)
    for function in alone if rank == 0 else ():
        rng.reset()
        results[function.__name__] = function(Path(folder))
    return results


def refusal(function, *args, **kwargs):
    """The error that a call raises, as text."""
    try:
        function(*args, **kwargs)
    except (TypeError, ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


def with_warnings(function):
    """Add to a run's record the warnings that it gave. `notices` are those that it depends on the number of ranks."""

    @functools.wraps(function)
    def recording(*args, **kwargs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            record = function(*args, **kwargs)
        notices = [str(each.message) for each in caught if "on another number of ranks" in str(each.message)]
        others = [each for each in caught if str(each.message) not in notices]
        runtime = [str(each.message) for each in others if each.category is RuntimeWarning]
        return record | {"warnings": [str(each.message) for each in others], "runtime": runtime, "notices": notices}

    return recording


def signal_in_forward(model, rank, number):
    """Have one rank get SIGTERM in the model's forward pass of that number, counted from 1 while it trains."""
    passes = itertools.count(1)

    def hook(module, _):
        if module.training and (dist.get_rank(), next(passes)) == (rank, number):
            signal.raise_signal(signal.SIGTERM)

    model.register_forward_pre_hook(hook)


def weights_of(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_plain(model, loss_of):
    """The model, a copy and a pickled one all train alike with a stock optimizer, with no other rank taking part."""
    for name, param in model.named_parameters():
        assert param.grad is None and not param._backward_hooks and not param._post_accumulate_grad_hooks, name
    for module in model.modules():
        assert not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
        assert not type(module).__module__.startswith("zerorng")
    before, trained = weights_of(model), []
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        loss_of(each.eval()).backward()
        assert {type(param.grad) for param in each.parameters() if param.requires_grad} == {torch.Tensor}
        torch.optim.SGD(each.parameters(), lr=0.1).step()
        each.zero_grad()
        trained.append(weights_of(each))
    torch.testing.assert_close(trained, trained[:1] * 3, rtol=0, atol=0)
    assert any(not torch.equal(before[name], value) for name, value in trained[0].items())
    model.train().load_state_dict(before)


def state_numel(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.numel() for value in values if isinstance(value, torch.Tensor) and value.dim())


def assert_same_run(ours, stock, **tolerance):
    """Equal to float32 rounding, at every step and in the final weights."""
    assert len(stock["losses"]) > 1
    tolerance = tolerance or {"rtol": 1e-5, "atol": 1e-6}
    for key in ("losses", "norms", "rates", "weights"):
        torch.testing.assert_close(ours[key], stock[key], **tolerance, msg=lambda text, key=key: f"{key}: {text}")


def assert_equal_weights(one, other):
    torch.testing.assert_close(one["weights"], other["weights"], rtol=0, atol=0)


def assert_continues(resumed, unbroken):
    """Bit for bit, over the steps after the checkpoint."""
    assert 0 < len(resumed["losses"]) < len(unbroken["losses"])
    for key in ("losses", "norms", "rates"):
        assert resumed[key] == unbroken[key][-len(resumed[key]) :]
    assert_equal_weights(resumed, unbroken)


class Net(torch.nn.Module):
    """Odd sizes, with buffers, a frozen layer and dropout. `masks` has what the dropout dropped."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.frozen = torch.nn.Linear(5, 5).requires_grad_(False)
        self.body = torch.nn.Linear(5, 37, bias=False)
        self.norm = torch.nn.BatchNorm1d(37)
        self.dropout = torch.nn.Dropout(dropout)
        self.head = torch.nn.Linear(37, 3)
        self.masks = []

    def forward(self, inputs):
        # Reading a running statistic makes the loss depend on how buffers are synchronised.
        offset = self.norm.running_mean.clone()
        hidden = self.dropout(self.norm(self.body(self.frozen(inputs))).tanh() + offset)
        if self.training:
            self.masks.append(tuple((hidden == 0).flatten().tolist()))
        return self.head(hidden)


def regression_data(count=48):
    """Inputs, targets and each sample's number."""
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randn(count, 5, generator=generator), torch.randn(count, 3, generator=generator)
    return torch.utils.data.TensorDataset(inputs, targets, torch.arange(count))


class GlobalShuffle(torch.utils.data.Sampler):
    """A sampler as people write them: it relies on the global generator being equal on all ranks."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.randperm(self.count).tolist())


def regrouping(ddp_strategy):
    """Lightning's DDPStrategy, with each step's samples in the batches that zerorng's strategy makes of them."""

    class Regrouping(ddp_strategy):
        def process_dataloader(self, loader):
            trainer, size = self.lightning_module.trainer, loader.batch_size
            if not trainer.training or trainer.accumulate_grad_batches == 1:
                return loader

            class Sampler(type(loader.sampler)):
                def __iter__(self):
                    for step in torch.tensor(list(super().__iter__())).split(size * trainer.accumulate_grad_batches):
                        yield from step.view(size, -1).T.flatten().tolist()

            loader.sampler.__class__ = Sampler
            return loader

    return Regrouping


class SelfShuffling(torch.utils.data.IterableDataset):
    """Every rank reads all of it, and a framework deals out what comes."""

    def __iter__(self):
        order = torch.randperm(48).tolist()
        random.shuffle(order)
        return iter(np.random.permutation(order).tolist())


def split_and_draws():
    """What a script that gave all ranks one seed takes to be equal on them."""
    held_out = torch.utils.data.random_split(range(100), [80, 20])[1].indices
    return held_out, torch.nn.Linear(3, 1).weight.tolist(), random.random(), np.random.rand()


def assert_epochs_cover(records, count):
    """Two epochs, in different orders, each of which has every sample once over the two ranks."""
    first, second = (records[0]["seen"][half] + records[1]["seen"][half] for half in _halves(count))
    assert sorted(first) == sorted(second) == list(range(count))
    assert first != second


def _halves(count):
    return slice(count // 2), slice(count // 2, None)


def assert_distinct_masks(records):
    masks = records[0]["masks"] + records[1]["masks"]
    assert len(set(masks)) == len(masks) > 4
