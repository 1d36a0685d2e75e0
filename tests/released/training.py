"""Short training runs whose bits depend on zerorng alone, and not on the CPU, the threads or torch's version.

Weights and gradients are made from integers, and no operation here rounds but a conversion to the parameter's dtype.
"""

import hashlib
import itertools
from typing import NamedTuple

import torch

import zerorng
from tests.twins import rank

# Tensors that are cut across ranks and chunks, tensors that fall to one rank, and sizes around a kernel's block.
SHAPES = [(131, 7), (1,), (13, 131), (129,), (3, 5, 7), (), (2503,), (127,)]
SMALL_CHUNK_BYTES = 3000
MICROBATCHES = [5, 1, 3, 4]  # In each step. With one, some ranks have no work.
UNUSED = (2, 3)  # In this step, this parameter has no gradient.
GRADIENT_SCALES = [2.0**-10, 2.0**-20, 2.0**-8, 2.0**-13]  # The second step is too small to be clipped.
HYPERPARAMETERS = {
    # Powers of these betas are exact in float64, so the C library's pow() has nothing to round.
    "AdamW": {"lr": 0.01, "betas": (0.875, 1 - 2.0**-7), "weight_decay": 0.1},
    "SGD": {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
}
JOBS = [(1, "auto"), *itertools.product([2, 3], ["shared_memory", "sockets", "process_group"])]


class Case(NamedTuple):
    optimizer: str
    dtype: str
    loop: str
    clipping: str
    chunks: str


CASES = [
    Case(*values)
    for values in itertools.product(
        HYPERPARAMETERS,
        ["float32", "bfloat16"],
        ["plain", "microbatches"],
        ["unclipped", "clipped"],
        ["one-chunk", "many-chunks"],
    )
]


def pattern(shape, *labels):
    """Float32 numbers in [-1024, 1024) that use all 24 bits, so that the order of a sum shows in its result."""
    numel = torch.Size(shape).numel()
    data = bytearray(hashlib.shake_128(repr(labels).encode()).digest(3 * numel))
    low, middle, high = torch.frombuffer(data, dtype=torch.uint8).long().view(3, numel)
    return ((low + (middle << 8) + (high << 16) - 2**23).float() * 2.0**-13).view(shape)


def make_parameters(dtype):
    return [torch.nn.Parameter((pattern(shape, "weight", n) * 2.0**-10).to(dtype)) for n, shape in enumerate(SHAPES)]


def backward(params, step, batch):
    """A backward pass in which each parameter's gradient is exactly its pattern."""
    terms = [
        (param * (pattern(param.shape, step, batch, n) * GRADIENT_SCALES[step]).to(param.dtype)).sum()
        for n, param in enumerate(params)
        if (step, n) != UNUSED
    ]
    sum(terms).backward()


def train(case, transport):
    """A digest of the weights after every step."""
    params = make_parameters(getattr(torch, case.dtype))
    optimizer = getattr(zerorng.optim, case.optimizer)(
        [{"params": params[:5]}, {"params": params[5:], "weight_decay": 0.0}],
        **HYPERPARAMETERS[case.optimizer],
        max_grad_norm=1.0 if case.clipping == "clipped" else None,
        max_chunk_bytes=SMALL_CHUNK_BYTES if case.chunks == "many-chunks" else None,
        transport=transport,
        seed=0,
    )
    digest = hashlib.sha256()
    for step, count in enumerate(MICROBATCHES):
        if case.loop == "microbatches":
            for index in zerorng.microbatches(count):
                backward(params, step, index)
        else:
            for index in range(1 + step % 2):
                backward(params, step, (rank(), index))
        optimizer.step()
        optimizer.zero_grad()
        _require_as_named(case, transport, optimizer, step)
        for param in params:
            digest.update(param.detach().float().numpy().astype("<f4").tobytes())
    optimizer.close()
    return digest.hexdigest()[:24]


def train_all(transport):
    """Every case's digest by its name. The cases share one set of processes."""
    return {" ".join(case): train(case, transport) for case in CASES}


def _require_as_named(case, transport, optimizer, step):
    report = optimizer.last_step
    assert not report.skipped
    assert report.clipped == (case.clipping == "clipped" and step != 1)
    assert optimizer.transport == ("none" if transport == "auto" else transport)
    if transport != "auto" and case.chunks == "many-chunks":
        assert report.chunks > 4
