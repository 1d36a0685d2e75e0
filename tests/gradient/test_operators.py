"""torch's own operator samples, with `p.grad` for every float32 tensor. `make sweep-operators` plays all of them."""

import os

import pytest

from tests.ranks import run_ranks

STRIDE = int(os.environ.get("ZERORNG_OPERATOR_STRIDE", "40"))
SAMPLES = 2 if STRIDE > 1 else 3


def sweep(*arguments):
    from tests.gradient import op_samples  # Importing the samples takes seconds.

    return op_samples.sweep(*arguments)


@pytest.mark.timeout(0)
@pytest.mark.parametrize("size", [2, 3])
def test_every_sample_matches_a_plain_tensor(size):
    matched, others = run_ranks(size, sweep, STRIDE, size % STRIDE, SAMPLES, limit_s=120 + 3600 // STRIDE)[0]
    print(f"{size} ranks: {matched} match, and {sum(map(len, others.values()))} do not: {others}")
    assert matched > 1000 / STRIDE and not others
