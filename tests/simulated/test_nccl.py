"""The life of zerorng's private NCCL group, through the lines that CUDA takes."""

import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.simulated import nccl
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import Pair, loss_of
from tests.simulated.watch import counting
from tests.twins import mlp, rank
from zerorng.comm._transports import choice


@on_simulated(2)
def test_optimizers_share_one_unlisted_group_whose_watchdog_follows_the_longest_timeout():
    zerorng.init(7, device=DEVICE)
    made, listed = len(nccl.backends), dist.get_pg_count()
    optimizers = [zerorng.optim.SGD(mlp().to(DEVICE).parameters(), timeout=seconds) for seconds in (100, 7200, 50)]
    (backend,) = nccl.backends[made:]
    assert backend.timeout == timedelta(seconds=7230) and dist.get_pg_count() == listed
    assert {optimizer.transport for optimizer in optimizers} == {"process_group"}


def lose_a_peer():
    zerorng.init(7, device=DEVICE)
    model = mlp().to(DEVICE)
    optimizer = zerorng.optim.AdamW(model.parameters(), max_chunk_bytes=2048)
    with pytest.raises(zerorng.PeerError, match="rank 1 died"):
        for step in range(3):
            if (step, rank()) == (2, 1):
                model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            loss_of(model, step).backward()
            optimizer.step(), optimizer.zero_grad()
    while not nccl.backends[-1].is_aborted:  # Another thread does it, and the launcher's time limit ends this loop.
        os.sched_yield()
    return [backend.is_aborted for backend in nccl.backends]


def test_a_survivor_names_a_dead_peer_and_aborts_only_its_own_group():
    assert run_simulated(2, lose_a_peer, may_die=[1])[0] == [False, True]


@pytest.mark.parametrize("ring_is_lighter", [False, True])
@on_simulated(2)
def test_16_bit_gradients_take_the_way_with_fewer_bytes(ring_is_lighter):
    with mock.patch.object(choice, "ring_is_lighter", lambda hosts: list(hosts) == [2] and ring_is_lighter):
        pair = Pair(model=torch.nn.Linear(7, 256, bias=False).bfloat16(), max_chunk_bytes=2**20)
    with counting() as counts:
        pair.backward()
    pair.step()
    pair.check()
    assert counts.collectives == {"reduce_scatter" if ring_is_lighter else "all_to_all": 1}
    assert pair.optimizer.last_step.gradient_bytes_sent == 7 * 128 * (4 if ring_is_lighter else 2)


@on_simulated(1, 2)
def test_runs_of_microbatches_race_with_nothing_and_never_wait():
    pair = Pair(max_chunk_bytes=1024)
    for step in range(3):
        with counting() as counts:
            for index in zerorng.microbatches(7, per_exchange=2):
                loss_of(pair.model, step, index).backward()
        assert not counts.host_waits
        loss = sum(loss_of(pair.plain_model, step, index) for index in range(7)) / 7
        for master, gradient in zip(
            pair.masters, torch.autograd.grad(loss, pair.plain_model.parameters()), strict=True
        ):
            master.grad = gradient
        pair.step()
    pair.check()
