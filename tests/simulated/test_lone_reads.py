"""A peer's thread reads its shards on a stream of its own, which must have seen the sums and the edits."""

import torch
import torch.distributed as dist

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import loss_of
from tests.twins import mlp, rank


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
