"""How often a steady step waits for the control channel. Each wait costs a network latency, so none may creep in."""

import sys
from unittest import mock

import pytest
import torch

import zerorng
from tests.ranks import run_ranks
from tests.released.training import backward, make_parameters
from zerorng.comm._control.channel import Channel

ROUND_TRIPS = {"plain": 4, "max_grad_norm": 4, "clip_grad_norm_": 6, "four micro-batches a rank": 12}
WARM_UP_STEPS, COUNTED_STEPS = 2, 3


def count_round_trips(kind, transport):
    """The calls of `Channel.reduce` in each step after the warm-up."""
    params = make_parameters(torch.float32)
    limit = 1.0 if kind == "max_grad_norm" else None
    optimizer = zerorng.optim.AdamW(params, max_grad_norm=limit, transport=transport, seed=0)
    counts = []
    for _ in range(WARM_UP_STEPS + COUNTED_STEPS):
        with mock.patch.object(Channel, "reduce", autospec=True, side_effect=Channel.reduce) as reduce:
            for index in zerorng.microbatches(8) if kind == "four micro-batches a rank" else [0]:
                backward(params, 0, index)
            if kind == "clip_grad_norm_":
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        counts.append(reduce.call_count)
    optimizer.close()
    return counts[WARM_UP_STEPS:]


def count_all(transport):
    return {kind: count_round_trips(kind, transport) for kind in ROUND_TRIPS}


@pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
def test_a_steady_step_on_two_ranks_makes_the_released_number_of_round_trips(transport):
    if transport != "process_group" and sys.platform != "linux":
        pytest.skip("this transport needs Linux")
    expected = {kind: [count] * COUNTED_STEPS for kind, count in ROUND_TRIPS.items()}
    assert run_ranks(2, count_all, transport) == [expected] * 2
