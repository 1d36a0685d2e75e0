"""Checks under tensor parallelism, on two replicas of two ranks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zerorng
from gpu.rank import Job
from gpu.support import OPTIONS, digest, gathered, loss_of, mlp, require, require_match, start
from zerorng import rng

_HIDDEN = 510
_ALL, _PAIRS, _NONE = [0, 0, 0, 0], [0, 0, 2, 2], [0, 1, 2, 3]  # For each rank, the first that draws as it does.
_SHARING = {"init": _ALL, "shared": _ALL, "dropout": _PAIRS, "data": _PAIRS, "tensor": _NONE, "expert": _NONE}


def _start(job: Job) -> zerorng.Layout:
    return start(job, tensor_parallel=2, deterministic=True)  # A later task needs that from before CUDA starts.


def seed_groups(job: Job) -> None:
    ones = torch.ones(1000, device=_start(job).device)
    optimizer = zerorng.optim.SGD([nn.Parameter(ones.clone())], **OPTIONS)
    masks = {"stock dropout": nn.Dropout(0.5)(ones), "zerorng's dropout": zerorng.nn.Dropout(0.5)(ones)}
    for name in _SHARING:
        with rng.fork(name):
            masks[name] = F.dropout(ones, 0.5)
    for name, mask in masks.items():
        digests = gathered(digest([mask]))
        found, expected = [digests.index(each) for each in digests], _SHARING.get(name, _PAIRS)
        require(found == expected, f"In {name}, the ranks draw as ranks {found} do, and not as {expected}.")
    optimizer.close()


def follow_torch(job: Job) -> str:
    layout = _start(job)
    ours, plain = mlp(layout.device, _HIDDEN), mlp(layout.device, _HIDDEN)
    parallelize_module(ours, layout.mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    sharded = zerorng.optim.SGD(ours.parameters(), model=ours, lr=1.0, max_grad_norm=0.1, **OPTIONS)
    reference = torch.optim.SGD(plain.parameters(), lr=1.0)
    for step in range(3):
        loss_of(ours, step, layout.dp_rank).backward()
        for replica in range(layout.dp_size):
            (loss_of(plain, step, replica) / layout.dp_size).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        for optimizer in (sharded, reference):
            optimizer.step()
            optimizer.zero_grad()
    sharded.close()
    return require_match([param.full_tensor() for param in ours.parameters()], plain.parameters(), _HIDDEN)
