"""Checks that a run gives the same bits on any number of ranks, across a resume, and on the GPU as on the CPU."""

from __future__ import annotations

import torch
from torch import nn

import zerorng
from gpu.check import SKIPPED
from gpu.rank import Job
from gpu.support import OPTIONS, digest, loss_of, mlp, numbers, require, start

_STEPS, _SAVED_AT, _MICROBATCHES = 4, 2, 5
_EXPECTED, _CHECKPOINT = "digest", "checkpoint"
_NO_GPU = f"{SKIPPED}there is no GPU"


def unbroken(job: Job) -> str:
    first, second = _train(job), _train(job)
    require(first == second, f"Two runs ended on {first} and {second}.")
    (job.folder / _EXPECTED).write_text(first)
    return first


def same_and_saved(job: Job) -> str:
    return _require_expected(job, _train(job, saves=True))


def offloaded(job: Job) -> str:
    """The gather overlaps too, so that all the streams are at work."""
    return _require_expected(job, _train(job, offload=True, overlap_gather=True)) if job.has_gpu else _NO_GPU


def resume(job: Job) -> str:
    return _require_expected(job, _train(job, resumes=True))


def as_on_the_cpu(job: Job) -> None:
    """The gradients are given, since matrix products round otherwise on a GPU. Without one, the CPU meets itself."""
    on_gpu, on_cpu = (_update_and_drop(job, device) for device in (start(job).device, torch.device("cpu")))
    require(on_gpu == on_cpu, f"These differ: {[name for name in on_cpu if on_gpu[name] != on_cpu[name]]}.")


def _update_and_drop(job: Job, device: torch.device) -> dict[str, str]:
    digests = {}
    cases = [("AdamW", torch.float32, 32), ("AdamW", torch.bfloat16, 32), ("SGD", torch.float32, 32)]
    for name, dtype, bits in [*cases, ("AdamW", torch.bfloat16, 8), ("AdamW", torch.float16, 16)]:
        start(job)
        params = [nn.Parameter(numbers(size, shape=[size]).to(device, dtype)) for size in (70_001, 5, 4096)]
        optimizer = getattr(zerorng.optim, name)(params, lr=0.01, weight_decay=0.1, max_grad_norm=1.0, state_bits=bits)
        for step in range(3):
            torch.autograd.backward(params, [numbers(step, shape=param.shape).to(param) for param in params])
            optimizer.step()
            optimizer.zero_grad()
        digests[f"{name} in {dtype}, with {bits}-bit state"] = digest(params)
        optimizer.close()
    start(job)
    return digests | {"dropout": digest([zerorng.nn.dropout(numbers(shape=(33, 1001)).to(device), 0.3)])}


def _train(job: Job, *, saves: bool = False, resumes: bool = False, **options: bool) -> str:
    """One layer is bf16, for the masters."""
    model = mlp(start(job, deterministic=True).device, dropout=True)
    model[0].bfloat16().register_forward_hook(lambda _, __, output: output.float())
    optimizer = zerorng.optim.AdamW(model.parameters(), model=model, lr=0.01, max_grad_norm=0.1, **OPTIONS, **options)
    if resumes:
        zerorng.load(job.folder / _CHECKPOINT, model=model, optimizer=optimizer)
    for step in range(_SAVED_AT if resumes else 0, _STEPS):
        if saves and step == _SAVED_AT:
            zerorng.save(job.folder / _CHECKPOINT, model=model, optimizer=optimizer)
        for index in zerorng.microbatches(_MICROBATCHES, per_exchange=1 + step % 2):
            loss_of(model, step, index).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.close()
    return digest(model.parameters())


def _require_expected(job: Job, found: str) -> str:
    expected = (job.folder / _EXPECTED).read_text()
    require(found == expected, f"Rank {job.rank} ended on {found}, and one rank alone on {expected}.")
    return found
