"""Checks of start-up, results against plain torch, failure and exit."""

from __future__ import annotations

import os
import time
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zerorng
from gpu.check import SKIPPED
from gpu.rank import Job
from gpu.support import OPTIONS, digest, flat, gathered, loss_of, mlp, require, require_match, start
from zerorng._cli.main import main as command
from zerorng._ops import backend

_HYPERPARAMETERS = {"SGD": {"lr": 0.1, "momentum": 0.9}, "AdamW": {"lr": 0.01, "eps": 1e-5}}
_CLIP = 0.1  # below the norm of the gradient
_kept: list[object] = []  # Optimizers that are to be alive at exit, as a script's are.


def start_up(job: Job) -> str:
    device = start(job).device
    require(device.type == ("cuda" if job.has_gpu else "cpu"), f"init() chose {device}.")
    require(not job.has_gpu or device.index == int(os.environ["LOCAL_RANK"]), f"init() chose {device}.")
    dist.all_reduce(total := torch.ones(1, device=device))
    require(total.item() == job.size, f"An all_reduce of ones gave {total.item()}.")
    return f"{dist.get_backend_config()}; kernels: {backend.describe(device)}"


def follow_torch(job: Job, name: str, *switched_on: str) -> str:
    """SGD is unclipped, because clipping and Adam would each hide a gradient of the wrong scale."""
    clip = None if name == "SGD" else _CLIP
    ours, sharded, plain, reference = _twins(job, name, max_grad_norm=clip, **dict.fromkeys(switched_on, True))
    for step in range(5):
        loss_of(ours, step, job.rank).backward()
        sharded.step()
        sharded.zero_grad()
    for step in range(5):
        for rank in range(job.size):
            (loss_of(plain, step, rank) / job.size).backward()
        if clip is not None:
            nn.utils.clip_grad_norm_(plain.parameters(), clip)
        reference.step()
        reference.zero_grad()
    return require_match(ours.parameters(), plain.parameters())


def unequal_work(job: Job) -> str:
    ours, sharded, plain, reference = _twins(job, "SGD")
    norms = []
    for model, optimizer, ranks in ((ours, sharded, [job.rank]), (plain, reference, range(job.size))):
        for step in range(3):
            for rank in ranks:
                for call in range(1 + rank % 2):
                    (loss_of(model, step, rank, call) / len(ranks)).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), _CLIP))
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(flat(norms[:3]), flat(norms[3:]), rtol=1e-4, atol=0)
    if job.rank == 0:
        states = [optimizer.state_dict()["state"] for optimizer in (sharded, reference)]
        torch.testing.assert_close(*states, check_device=False)
    return require_match(ours.parameters(), plain.parameters())


def overflow(job: Job) -> None:
    device = start(job).device
    model = mlp(device).half()
    optimizer = zerorng.optim.AdamW(model.parameters(), **OPTIONS)
    scaler, digests = torch.amp.GradScaler(device.type, init_scale=256.0), []
    for step in range(3):
        scaler.scale(loss_of(model, step, job.rank) * (1e9 if (step, job.rank) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        digests.append(digest(model.parameters()))
    require(digests[0] == digests[1] != digests[2], f"Only the second step was to be skipped: {digests}.")
    require(scaler.get_scale() == 128, f"The scale is {scaler.get_scale()}, and not 128.")
    require(all(other == digests for other in gathered(digests)), "The ranks' weights differ.")


def linger(job: Job) -> None:
    """The last task of its job. The script has used a group of its own, and does not destroy it."""
    model, optimizer, *_ = _twins(job, "AdamW")
    _kept.append(optimizer)
    (loss := loss_of(model, job.rank)).backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
    if job.rank == 0:
        time.sleep(3)
        moments = flat(state["exp_avg_sq"] for state in optimizer.state_dict()["state"].values())
        require(moments.gt(0).all() and len(moments) == len(flat(model.parameters())), "The state has gaps.")


def lose_a_rank(job: Job) -> str:
    """Rank 1 dies with status 0, so that torchrun leaves it to rank 0 to notice, and to exit."""
    model, optimizer, *_ = _twins(job, "AdamW", max_grad_norm=_CLIP)
    try:
        for step in range(10):
            if step == 2:
                dist.all_reduce(ready := torch.ones(1, device=model[0].weight.device))
                ready.item()
                died_at = time.monotonic()
                if job.rank == 1:
                    job.report("training:lose_a_rank", None)
                    model[0].weight.register_hook(lambda _: os._exit(0))
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
    except zerorng.PeerError as error:
        require("rank 1 died" in str(error), f"The error does not name the rank: {error}")
        return f"after {time.monotonic() - died_at:.1f} s"
    raise RuntimeError("Rank 0 trained on alone.")


def never_wait(job: Job) -> str | None:
    model, optimizer, *_ = _twins(job, "AdamW", max_grad_norm=_CLIP)
    for step in range(5):  # The first steps compile, allocate and learn the order of gradients.
        loss = loss_of(model, step)
        if job.has_gpu and step == 4:
            torch.cuda.set_sync_debug_mode("error")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if not job.has_gpu:
        return f"{SKIPPED}there is no GPU"
    torch.cuda.set_sync_debug_mode("default")
    return None


def refuse_capture(job: Job) -> str | None:
    """The last task of its job, because a capture that has failed may spoil the stream."""
    if not job.has_gpu:
        return f"{SKIPPED}there is no GPU"
    weight = nn.Parameter(torch.ones(1000, device=start(job).device))
    _kept.append(zerorng.optim.SGD([weight]))
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            (weight * 2).sum().backward()
    except RuntimeError:
        if "can't be captured in a CUDA graph" in traceback.format_exc():  # Ending the capture may raise in turn.
            return None
        raise
    raise RuntimeError("The capture went through, so a replay would skip the exchange of gradients.")


def doctor(job: Job) -> None:
    require(command(["doctor"]) == 0, "A self-test failed.")


def _twins(job: Job, name: str, **options: Any) -> tuple[nn.Sequential, Any, nn.Sequential, torch.optim.Optimizer]:
    """A model with a sharded optimizer, and a copy with torch's."""
    device = start(job).device
    ours, plain = mlp(device), mlp(device)
    sharded = getattr(zerorng.optim, name)(
        ours.parameters(), model=ours, **_HYPERPARAMETERS[name], **OPTIONS, **options
    )
    for param in ours.parameters() if job.has_gpu else ():
        param.register_hook(_hold_up_the_gpu)
        param.register_post_accumulate_grad_hook(_spoil_freed_memory)
    return ours, sharded, plain, getattr(torch.optim, name)(plain.parameters(), **_HYPERPARAMETERS[name])


def _hold_up_the_gpu(_: torch.Tensor) -> None:
    """The host then runs far ahead, so a missing wait between streams shows in the result."""
    torch.cuda._sleep(5_000_000)


def _spoil_freed_memory(param: torch.Tensor) -> None:
    """A gradient that was freed before another stream had read it then turns into NaN."""
    _ = [torch.full_like(param, torch.nan) for _ in range(4)]
