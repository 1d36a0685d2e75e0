"""The life of zerorng's private NCCL group, through the lines that CUDA takes."""

import os
import signal
from datetime import timedelta

import pytest
import torch.distributed as dist

import zerorng
from tests.simulated import nccl
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated, run_simulated
from tests.simulated.pair import loss_of
from tests.twins import mlp, rank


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
