"""Reading and editing optimizer state on the simulated device."""

import math
import time
import warnings

import torch
import torch.distributed as dist

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair
from tests.simulated.test_device_norm import backward, build
from tests.simulated.watch import counting
from tests.twins import rank
from zerorng._ops import fast_paths
from zerorng.optim import _state_fetch


@on_simulated(2)
def test_edits_have_no_races_and_torchs_result():
    for options in ({}, {"partition": "tensors"}):
        pair = Pair("AdamW", {"lr": 1e-3}, **options)
        pair.train(2)
        for param, master in zip(pair.model.parameters(), pair.masters, strict=True):
            with pair.optimizer.full_state(param) as state:
                assert (state["exp_avg"].device, state["step"].device.type) == (param.device, "cpu")
                state["exp_avg"].mul_(0.5)
            pair.optimizer.state[param]["exp_avg_sq"] = torch.ones_like(param)
            pair.plain.state[master]["exp_avg"].mul_(0.5), pair.plain.state[master]["exp_avg_sq"].fill_(1)
        pair.train(2)
        pair.check()


@on_simulated(2)
def test_a_lone_state_dict_waits_for_a_peers_edit_and_its_stream():
    warnings.filterwarnings("error", ".*state_dict")
    _state_fetch._HELD_UP_S, _state_fetch._POLL_S = 15, 0  # This device takes fifty polls to finish.
    for options in ({}, {"partition": "tensors"}):
        pair = Pair("AdamW", {"lr": 1e-3}, **options)
        pair.train(1)
        time.sleep(0.2 * rank())
        for optimizer in (pair.optimizer, pair.plain):
            for state in optimizer.state.values():
                state["exp_avg"].mul_(-3)
        if rank() == 0:
            pair.check_state()
        dist.barrier()


@on_simulated(2)
def test_ranks_without_a_slice_take_back_skipped_steps_and_wait_for_none():
    zerorng.init(7, device=DEVICE)
    params, optimizer = build(fast_paths.NAMES)
    warnings.filterwarnings("ignore", "Step .* has a non-finite gradient")
    for expected in (4, 8):  # The second time, the program has seen the state.
        for step, flaw in enumerate([(0, math.nan), None, None, (0, math.nan), None, None, (1, math.inf)]):
            backward(params, step, flaw)
            with counting() as counts:
                optimizer.step(), optimizer.zero_grad()
            assert step < 2 or not counts.host_waits
        assert [float(optimizer.state[param]["step"]) for param in params] == [expected] * 3
        assert not optimizer._zerorng.state.edits.counts(optimizer._zerorng.state.changes.version)
