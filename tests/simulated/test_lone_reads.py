"""A peer's thread reads its shards on a stream of its own, which must have seen the sums and the edits."""

import threading
from unittest import mock

import torch
import torch.distributed as dist

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import loss_of
from tests.twins import mlp, rank
from zerorng._grads import powers


@on_simulated(2)
def test_a_lone_read_beside_an_all_reduce_gives_what_all_ranks_read():
    zerorng.init(7, device=DEVICE)
    model = mlp().to(DEVICE)
    optimizer = zerorng.optim.SGD(model.parameters(), max_chunk_bytes=2048, timeout=20)

    def read():
        return optimizer.grad_norms(), optimizer.full_grad(model[0].weight).tolist()

    for step in range(2):
        loss_of(model, step, rank()).backward()
        for change in (lambda: None, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01), optimizer.step):
            change()
            alone = read() if rank() == step else None
            dist.all_reduce(torch.ones(1, device=DEVICE))
            assert alone in (read(), None)
        optimizer.zero_grad()


@on_simulated(2)
def test_a_peer_that_is_in_step_already_does_nothing_for_a_lone_read_on_its_own_stream():
    """With NCCL that stream may be waiting in an all-reduce which the reader starts only after its read."""
    zerorng.init(7, device=DEVICE)
    model = mlp().to(DEVICE)
    optimizer, threads = zerorng.optim.SGD(model.parameters(), timeout=20), set()

    def noting(name):
        real = getattr(powers, name)
        return mock.patch.object(
            powers, name, lambda *args: (threads.add((name, threading.current_thread().name)), real(*args))[1]
        )

    with zerorng.join():
        for step in range(1 + rank()):
            optimizer.zero_grad()
            loss_of(model, step, rank()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            if rank() == 1:
                torch.testing.assert_close(torch.tensor([*optimizer.grad_norms().values()]).norm().item(), 0.01)
            with noting("power_sums"):
                optimizer.step()
    assert threads == (set() if rank() else {("power_sums", "zerorng-state")})
