"""The weights that the first release trained, bit for bit. digests.json never changes."""

import json
import sys
from pathlib import Path

import pytest

from tests.ranks import run_ranks
from tests.released.training import CASES, JOBS, train_all

RELEASED = json.loads(Path(__file__).with_name("digests.json").read_text())


@pytest.mark.parametrize(("size", "transport"), JOBS)
def test_weights_have_the_released_bits(size, transport):
    if transport in ("shared_memory", "sockets") and sys.platform != "linux":
        pytest.skip("this transport needs Linux")
    expected = RELEASED[str(size)]
    assert len(expected) == len(CASES)
    for digests in run_ranks(size, train_all, transport):
        assert digests == expected


def test_the_plain_torch_kernels_give_the_released_bits():
    for digests in run_ranks(2, train_all, "process_group", env={"ZERORNG_KERNELS": "torch"}):
        assert digests == RELEASED["2"]
