"""What runs on a rank: the names that a script finds, and the record of what it drew, saw and heard.

zerorng draws other numbers than DDP, so weights can be compared only on equal draws. Every draw therefore passes
through `drawn`. The port runs first. Under DDP, `drawn` then records DDP's own value, and returns the port's.
"""

import collections
import contextlib
import copy
import functools
import gc
import logging
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

import zerorng
from zerorng import _layout

_UNSEEDED = torch.get_rng_state()
X, Y = torch.randn(64, 11, generator=torch.Generator().manual_seed(0)).split([8, 3], 1)


@dataclass
class Record:
    """One rank's run of one script."""

    draws: dict = field(default_factory=lambda: collections.defaultdict(list))
    sights: dict = field(default_factory=lambda: collections.defaultdict(list))
    parameters: dict = field(default_factory=dict)
    warnings: list = field(default_factory=list)
    error: str = ""


class Body(nn.Module):
    def __init__(self, buffers):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 16)
        self.third = nn.Linear(16, 16)
        self.norm = nn.BatchNorm1d(16) if buffers == "batch norm" else nn.Identity()
        self.register_buffer("features", torch.randn(8, 8) / 3 if buffers == "constant" else None)
        self.register_buffer("mean", torch.zeros(8) if buffers == "running mean" else None)

    def forward(self, x):
        if self.features is not None:
            x = x @ self.features
        if self.mean is not None:
            if self.training:
                self.mean.lerp_(x.mean(0), 0.3)
            x = x - self.mean
        return self.third(self.second(self.norm(self.first(x)).tanh()).tanh())


class Head(nn.Linear):
    """With `branches`, some batches use one more parameter than others."""

    def __init__(self, branches):
        super().__init__(16, 3)
        self.rare = nn.Parameter(torch.zeros(3)) if branches else None

    def forward(self, x, is_rare):
        return super().forward(x) + (self.rare if is_rare and self.rare is not None else 0)


class Net(nn.Module):
    def __init__(self, drawn, buffers, dropout, branches):
        super().__init__()
        self.body, self.head = Body(buffers), Head(branches)
        self.dropout = nn.Dropout(0.5) if dropout else None
        self._drawn = drawn

    def forward(self, x):
        is_rare, x = x[0, 0] > 0.3, self.body(x)
        if self.dropout is not None and self.training:
            x = x * self._drawn("mask", self.dropout(torch.ones_like(x)))
        return self.head(x, is_rare)


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_pretrained(model):
    generator = torch.Generator().manual_seed(1)
    floats = {name: value for name, value in model.body.state_dict().items() if value.is_floating_point()}
    values = {name: torch.rand(value.shape, generator=generator) - 0.5 for name, value in floats.items()}
    model.body.load_state_dict({n: v.abs() + 0.5 if "var" in n else v / 2 for n, v in values.items()}, strict=False)


def pretrained_teacher():
    """A model that DDP never wraps. Building it draws, and loading it makes it equal on all ranks."""
    teacher = nn.ModuleDict({"body": Body("none")})
    load_pretrained(teacher)
    return teacher.body.requires_grad_(False)


def in_the_order_of_a_set(parameters):
    """A set of tensors is ordered by address. Here rank 1 swaps two weights of one shape, so that runs repeat."""
    parameters = list(parameters)
    first, second = (place for place, parameter in enumerate(parameters) if parameter.shape == (16, 16))
    if dist.get_rank() == 1:
        parameters[first], parameters[second] = parameters[second], parameters[first]
    return parameters


def saved(model, optimizers):
    """The tensors of a checkpoint. A state goes by its parameter's name, since its number depends on the order."""
    tensors, names = dict(model.state_dict()), {parameter: name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for number, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{names[held[number]]} {key}": value for key, value in state.items()}
    return tensors


@torch.no_grad()
def update_average(average, model):
    for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(parameter, 0.1)


def play(text, replayed=None):
    """Run a script as a new process would, and return this rank's `Record`. `replayed` has each rank's draws."""
    rank, record = dist.get_rank(), Record()
    names = _names(record, {} if replayed is None else replayed[rank])
    _start_afresh(rank)
    with _listening(record.warnings):
        try:
            exec(compile(text, "script.py", "exec"), names)
            record.parameters = {name: value.detach().clone() for name, value in names["model"].named_parameters()}
            if rank == 0:  # Under DDP, the other ranks' buffers are their own until the next forward pass.
                names["seen"]("buffers", dict(names["model"].named_buffers()))
            for optimizer in names["optimizers"]:
                if isinstance(optimizer, zerorng.ShardedOptimizer):
                    optimizer.close()
        except Exception as error:
            record.error = f"{type(error).__name__}: {error}"
    names.clear()
    return record


def _start_afresh(rank):
    gc.collect()
    gc.freeze()  # The next collection then looks at one script's objects, and not at all of torch's.
    zerorng.rng.reset()
    _layout.install(None)
    random.seed(100 + rank)
    np.random.seed([100, rank])  # like the state that NumPy starts with, and unlike one that a program has set
    torch.set_rng_state(_UNSEEDED)
    torch.rand(1 + rank)


def _names(record, replayed):
    def drawn(name, value):
        place = len(record.draws[name])
        record.draws[name].append(copy.deepcopy(value))
        return replayed[name][place] if place < len(replayed.get(name, ())) else value

    def built(model):
        model.load_state_dict(drawn("weights", model.state_dict()))
        return model

    def seen(name, value):
        record.sights[name].append(copy.deepcopy(value))

    helpers = [drawn, built, seen, seed_everything, load_pretrained, in_the_order_of_a_set, saved, update_average]
    helpers += [pretrained_teacher, data.DataLoader, data.DistributedSampler, data.RandomSampler, data.random_split]
    modules = {"copy": copy, "random": random, "np": np, "torch": torch, "dist": dist, "zerorng": zerorng}
    others = {"F": nn.functional, "DDP": nn.parallel.DistributedDataParallel, "X": X, "Y": Y, "rank": dist.get_rank()}
    others |= {"Net": functools.partial(Net, drawn), "__name__": "script"}
    return {helper.__name__: helper for helper in helpers} | modules | others


@contextlib.contextmanager
def _listening(heard):
    """Collect Python's warnings, and those of zerorng's logger."""
    handler, logger = logging.Handler(logging.WARNING), logging.getLogger("zerorng")
    handler.emit = lambda entry: heard.append(entry.getMessage())
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    logger.removeHandler(handler)
    heard += [str(warning.message) for warning in caught]
