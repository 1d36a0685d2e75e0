"""Saving and loading the ordinary way."""

import copy
import io
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import zerorng
from tests.ranks import on_ranks, run_ranks
from tests.twins import Twins, batch, digest, loss_of, mlp, rank


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@on_ranks(2, 3)
def test_it_goes_to_plain_torch_and_back():
    twins = Twins(name="AdamW", options={"seed": 5}, lr=0.001)
    assert twins.optimizer.state_dict()["state"] == {}
    twins.optimizer.load_state_dict(twins.optimizer.state_dict())
    twins.train(2)
    ours, theirs = through_a_file(twins.optimizer.state_dict()), through_a_file(twins.plain.state_dict())
    untouched = copy.deepcopy(theirs)
    twins.train(1)
    twins.plain.load_state_dict(ours)
    twins.optimizer.load_state_dict(theirs)
    twins.train(2)
    torch.testing.assert_close(theirs["state"], untouched["state"], rtol=0, atol=0)
    assert theirs["param_groups"] == untouched["param_groups"]
    twins.optimizer.param_groups[0]["lr"] = 0
    before = digest(twins.model.parameters())
    twins.backward()
    twins.optimizer.step()
    assert digest(twins.model.parameters()) == before


def run(steps, saved=None, optimizer_first=False, seed=1):
    zerorng.init(seed)
    model = nn.Sequential(nn.Linear(7, 131), nn.Dropout(0.2), nn.Linear(131, 3)).bfloat16()
    optimizer = zerorng.optim.AdamW(model.parameters(), lr=0.003, max_grad_norm=0.1)
    loads = list(zip([model, optimizer], saved or [], strict=False))
    for target, state in loads[::-1] if optimizer_first else loads:
        target.load_state_dict(state)
    for step in steps:
        for index in zerorng.microbatches(3):
            loss_of(model, step, index).backward()
        optimizer.step(), optimizer.zero_grad()
    return through_a_file([model.state_dict(), optimizer.state_dict()]) if rank() == 0 else None


def test_a_resume_at_another_size_keeps_masters_seed_and_clock():
    whole, half = run_ranks(1, run, range(4))[0], run_ranks(2, run, range(2))[0]
    for size, optimizer_first in ((3, False), (1, True)):
        resumed = run_ranks(size, run, range(2, 4), half, optimizer_first, seed=99)[0]
        torch.testing.assert_close([resumed[0], resumed[1]["state"]], [whole[0], whole[1]["state"]], rtol=0, atol=0)
        assert resumed[1]["param_groups"] == whole[1]["param_groups"]


def ask_late(peers, askers):
    twins = Twins(name="AdamW", lr=0.001)
    twins.train(1)
    twins.optimizer.consolidate_state_dict()
    is_asker = rank() in askers
    if peers == "destroy the group":
        dist.destroy_process_group()
    if is_asker:
        time.sleep(2.5 if peers == "end long before" else 0.3)
        torch.testing.assert_close(twins.optimizer.state_dict()["state"], twins.plain.state_dict()["state"])
    if peers == "sit in a barrier":
        dist.barrier()
    return True


@pytest.mark.parametrize("peers", ["sit in a barrier", "end", "end long before", "destroy the group"])
@pytest.mark.parametrize("askers", [{0}, {1, 2}])
def test_some_ranks_ask_whatever_the_others_do(peers, askers):
    assert run_ranks(3, ask_late, peers, askers, limit_s=30) == [True] * 3


def ask_the_dead():
    twins = Twins(name="AdamW", lr=0.001)
    twins.train(1)
    if rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)
    with pytest.raises(zerorng.PeerError, match="rank") as caught:
        twins.optimizer.state_dict()
    return str(caught.value)


def test_it_raises_where_a_peer_is_gone():
    assert "rank 2" in run_ranks(3, ask_the_dead, may_die=[2])[0]


@on_ranks(2)
def test_a_state_that_does_not_fit_changes_nothing():
    twins = Twins(name="AdamW", lr=0.001)
    twins.train(1)
    good = twins.optimizer.state_dict()
    wrong_shape, later = copy.deepcopy(good), copy.deepcopy(good)
    wrong_shape["state"][4]["exp_avg"] = torch.zeros(13, 3)
    later["state"][0]["step"] += 1
    cases = [
        (wrong_shape, r"has shape \(13, 3\)"),
        (torch.optim.AdamW(mlp()[0].parameters()).state_dict(), r"groups of \[2\]"),
        (torch.optim.SGD(mlp().parameters()).state_dict(), "not AdamW's"),
        (twins.model.state_dict(), "no optimizer's state dict"),
        (later, "at step 1 on rank 0 but .* at step 2 on rank 1"),
    ]
    for bad, message in cases:
        with pytest.raises(ValueError, match=message):
            twins.optimizer.load_state_dict(bad if rank() == 1 else good)
    twins.train(1)


def through_distributed_checkpoint(folder, name, hyper):
    def with_head():
        return nn.ModuleList([mlp(), nn.Linear(7, 50)])

    def work(model, who, scale):
        (loss_of(model[0], who) * scale + (model[1](batch(who)).mean() * scale if twins.steps > 1 else 0)).backward()

    twins = Twins(with_head(), name, options={"seed": 1}, **hyper)
    get_state_dict(twins.model, twins.optimizer)
    assert twins.optimizer.last_step is None and len(twins.optimizer.state) == 0
    twins.train(2, work)
    dcp.save(dict(zip("mo", get_state_dict(twins.model, twins.optimizer), strict=True)), checkpoint_id=folder)

    twins.model = with_head()
    twins.optimizer = getattr(zerorng.optim, name)(twins.model.parameters(), lr=9.0, **dict(list(hyper.items())[1:]))
    twins.sides[0] = (twins.model, twins.optimizer)
    loaded = dict(zip("mo", get_state_dict(twins.model, twins.optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(twins.model, twins.optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    assert twins.optimizer.last_step is None
    twins.train(2, work)
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict"):
        get_state_dict(twins.model, twins.optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))


@pytest.mark.parametrize(
    ("name", "hyper"),
    [("AdamW", {"lr": 0.001}), ("NAdam", {"lr": 0.001}), ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5})],
)
def test_distributed_checkpoints_helpers_take_no_hidden_step(tmp_path, name, hyper):
    run_ranks(2, through_distributed_checkpoint, tmp_path, name, hyper)
