"""torch's own operator samples, with `p.grad` for every float32 tensor. `make sweep-operators` plays all of them."""

import os

import pytest
import torch
import torch.nn.functional as F

from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, batch

STRIDE = int(os.environ.get("ZERORNG_OPERATOR_STRIDE", "80"))
SAMPLES = 2 if STRIDE > 1 else 3


def sweep(*arguments):
    from tests.gradient import op_samples  # Importing the samples takes seconds.

    return op_samples.sweep(*arguments)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("size", [2, 3])
def test_every_sample_matches_a_plain_tensor(size):
    matched, others = run_ranks(size, sweep, STRIDE, size % STRIDE, SAMPLES, limit_s=120 + 3600 // STRIDE)[0]
    print(f"{size} ranks: {matched} match, and {sum(map(len, others.values()))} do not: {others}")
    assert matched > 1000 / STRIDE
    for name, outcomes in others.items():  # These change the gradient's shape in place, if only for a moment.
        assert all("rearranged in place" in each or (name, each[:6]) == ("matmul (out)", "raises") for each in outcomes)


@on_ranks(2)
def test_batch_norm_writes_to_its_statistics():
    twins = Twins()
    twins.backward()
    twins.both(lambda m, _: F.batch_norm(batch(0, shape=(4, 131)), m[0].bias.grad, torch.ones(131), training=True))
    twins.step()
