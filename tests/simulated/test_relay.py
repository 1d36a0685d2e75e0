"""Whole tensors that reach their owners by way of even slices, against the same that go straight."""

from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import inputs_for, loss_of
from tests.twins import digest, gathered, mlp, rank, world
from zerorng._ops import fast_paths


def train(paths, name, dtype):
    """A layer joins late, and is left out of one step."""
    zerorng.init(7, device=DEVICE, deterministic=True)
    model, seen = mlp(dtype).to(DEVICE), []
    options = {"lr": 0.01, "partition": "tensors", "max_grad_norm": 0.1, "max_chunk_bytes": 2000}
    with fast_paths.only(*paths):
        optimizer = getattr(zerorng.optim, name)(model[:4].parameters(), **options)
    for step in range(4):
        if step == 1:
            model.zero_grad(), optimizer.add_param_group({"params": list(model[4].parameters())})
        loss_of(model[:3] if step == 2 else model, step, rank()).backward()
        if step == 3:
            seen += [optimizer.full_grad(model[2].weight), nn.utils.clip_grad_norm_(model.parameters(), 0.2)]
        optimizer.step(), optimizer.zero_grad()
    seen += [value for own in optimizer.state_dict()["state"].values() for value in own.values()]
    optimizer.close()
    return digest([*seen, *model.parameters()])


@on_simulated(3)
def test_a_relay_changes_no_bit():
    for name, dtype in [("Adafactor", torch.float32), ("AdamW", torch.bfloat16)]:
        assert train(fast_paths.NAMES, name, dtype) == train([], name, dtype)


@on_simulated(4)
def test_the_busiest_link_carries_its_share_and_one_more_hop():
    zerorng.init(7, device=DEVICE, deterministic=True)
    model = nn.Sequential(*[nn.Linear(128, 128, bias=False) for _ in range(8)]).to(DEVICE)
    optimizer, size, loads = zerorng.optim.Adafactor(model.parameters(), max_chunk_bytes=2**15), world(), []
    all_to_all = dist.all_to_all_single

    def spy(inbox, outbox, received, sent, *args, **kwargs):
        loads.append(max(sum(each) - each[rank()] for each in (received, sent)))
        return all_to_all(inbox, outbox, received, sent, *args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", spy):
        model(inputs_for(model, shape=(2, 128))).sum().backward()
        optimizer.step()
    ideal, report = 8 * 128 * 128 * (size - 1) / size, optimizer.last_step
    # The parameters' even hop is an all-gather, so these are the gradients' two hops and the parameters' first.
    assert np.max(gathered(loads), axis=0).sum() == ideal * (1 + 2 / size)
    assert report.gradient_bytes_sent == report.parameter_bytes_sent == 4 * ideal * (1 + 1 / size)
