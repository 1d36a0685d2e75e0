"""How often a steady step waits for the control channel. Each wait costs a network latency, so none may creep in."""

import sys
from unittest import mock

import pytest
import torch

import zerorng
from tests.ranks import run_ranks
from tests.released.training import make_parameters
from zerorng.comm._control.endpoint import Endpoint

ROUND_TRIPS = {"plain": 2, "max_grad_norm": 2, "clip_grad_norm_": 3, "four micro-batches a rank": 6}
WARM_UP_STEPS, COUNTED_STEPS = 2, 3
EXPECTED = {kind: [count] * COUNTED_STEPS for kind, count in ROUND_TRIPS.items()}


def count_round_trips(kind, transport, device):
    """The waits for the control channel in each step after the warm-up."""
    params = [torch.nn.Parameter(param.detach().to(device)) for param in make_parameters(torch.float32)]
    limit = 1.0 if kind == "max_grad_norm" else None
    optimizer = zerorng.optim.AdamW(params, max_grad_norm=limit, transport=transport, seed=0)
    counts = []
    for _ in range(WARM_UP_STEPS + COUNTED_STEPS):
        with mock.patch.object(Endpoint, "receive", autospec=True, side_effect=Endpoint.receive) as receive:
            for index in zerorng.microbatches(8) if kind == "four micro-batches a rank" else [0]:
                sum((param * (index + 1)).sum() for param in params).backward()
            if kind == "clip_grad_norm_":
                torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        counts.append(receive.call_count)
    optimizer.close()
    return counts[WARM_UP_STEPS:]


def count_all(transport, device="cpu"):
    return {kind: count_round_trips(kind, transport, device) for kind in ROUND_TRIPS}


@pytest.mark.parametrize("transport", ["shared_memory", "sockets", "process_group"])
def test_a_steady_step_on_two_ranks_makes_the_released_number_of_round_trips(transport):
    if transport != "process_group" and sys.platform != "linux":
        pytest.skip("this transport needs Linux")
    assert run_ranks(2, count_all, transport) == [EXPECTED] * 2
