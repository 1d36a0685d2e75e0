"""One optimizer, sharded, against its own run in one process: through a save, and a resume at another size."""

import functools
import io
import random
import warnings

import numpy as np
import torch
from torch import nn

import zerorng
from tests.twins import batch, digest, gathered

STEPS, SAVED_AT, MICROBATCHES = 9, 5, 2
MATCHES, REFUSED, BROKEN, FAILS, WRONG = "matches", "refused", "fails without zerorng", "fails", "WRONG"


def network():
    """A kernel, a matrix large enough to be quantised, one that ranks cut unevenly, and vectors."""
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(64, 80), nn.LayerNorm(80), nn.Tanh(), nn.Linear(80, 11)
    return nn.Sequential(*layers)


def loss_of(model, step, index):
    return (model(batch(step, index, shape=(5, 2, 6, 6))) - batch(index, step, shape=(5, 11))).square().mean()


@torch.enable_grad()
def _backward(model, step, is_sharded):
    model.zero_grad()
    for index in zerorng.microbatches(MICROBATCHES) if is_sharded else range(MICROBATCHES):
        loss_of(model, step, index).backward()
    for param in () if is_sharded else model.parameters():
        param.grad /= MICROBATCHES
    return loss_of(model, step, 0).detach()


def train(model, optimizer, steps):
    is_sharded = isinstance(optimizer, zerorng.ShardedOptimizer)
    name = optimizer._zerorng.config.class_name if is_sharded else type(optimizer).__name__
    needs_closure = name.endswith(("Closure", "AliG", "SAM"))
    getattr(optimizer, "train", lambda: None)()
    for step in steps:
        closure = functools.partial(_backward, model, step, is_sharded)
        closure()
        # Only the first replica has the seeds of the plain run.
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(step + (1000 * torch.distributed.get_rank() if is_sharded else 0))
        optimizer.step(*[closure] * needs_closure)
        model.zero_grad()
    getattr(optimizer, "eval", lambda: None)()


def copied(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def weights(model, optimizer):
    held = {param for group in optimizer.param_groups for param in group["params"]}
    return [param.detach().clone() for param in model.parameters() if param in held]


def plain_run(build):
    """Its weights at the save and at the end, and what it saved."""
    optimizer = build(model := network())
    train(model, optimizer, range(SAVED_AT))
    run = {"middle": weights(model, optimizer), "saved": copied([model.state_dict(), optimizer.state_dict()])}
    optimizer = build(model := network())
    for target, state in zip((model, optimizer), copied(run["saved"]), strict=True):
        target.load_state_dict(state)
    train(model, optimizer, range(SAVED_AT, STEPS))
    return run | {"end": weights(model, optimizer)}


def error_of(got, wanted, starts):
    """The largest distance of a tensor from the plain run's, as a part of the way that it has come."""
    pairs = zip(got, wanted, starts, strict=True)
    return max(float((ours - its).norm() / (its - start).norm().clamp(min=1e-30)) for ours, its, start in pairs)


def first_half(build, folder):
    """The outcome so far, the partition, and the error or its cause."""
    try:
        plain = plain_run(build)
        if not all(each.isfinite().all() for each in plain["end"]):
            raise FloatingPointError("Its weights are not finite.")
    except Exception as error:
        return BROKEN, "", repr(error)
    model = network()
    try:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            optimizer = zerorng.shard(build(model), model=model, timeout=60)
    except ValueError as error:
        return REFUSED, "", str(error)
    told = [str(each.message) for each in heard if "resumable" in str(each.message)]
    start = weights(model, optimizer)
    train(model, optimizer, range(SAVED_AT))
    zerorng.save(folder / "sharded", model=model, optimizer=optimizer)
    if torch.distributed.get_rank() == 0:
        torch.save(plain | {"gathered": [model.state_dict(), optimizer.state_dict()]}, folder / "plain.pt")
    return _judged(model, optimizer, plain["middle"], start, *told)


def second_half(build, folder):
    """Resume from zerorng's checkpoint, from the plain run's state dict, and in one process from zerorng's."""
    plain, outcomes = torch.load(folder / "plain.pt", weights_only=False), []
    for source in ("checkpoint", "saved", "gathered"):
        optimizer = build(model := network())
        start = weights(model, optimizer)
        if source != "gathered":
            zerorng.shard(optimizer, model=model, timeout=60)
        if source == "checkpoint":
            zerorng.load(folder / "sharded", model=model, optimizer=optimizer)
        else:
            for target, state in zip((model, optimizer), plain[source], strict=True):
                target.load_state_dict(state)
        train(model, optimizer, range(SAVED_AT, STEPS))
        outcomes.append(_judged(model, optimizer, plain["end"], start))
    outcome, _, error = max(outcomes, key=lambda each: (each[0] != MATCHES, str(each[2])))
    return outcome, outcomes[0][1], error


def _judged(model, optimizer, wanted, start, *told):
    error = error_of(got := weights(model, optimizer), wanted, start)
    is_right = error <= 1e-4 and len(set(gathered(digest(got)))) == 1
    partition = getattr(optimizer, "partition", "")
    getattr(optimizer, "close", lambda: None)()
    return MATCHES if is_right and not told else FAILS if told else WRONG, partition, told[0] if told else error
