"""Two trainings in two threads, whose gradients both come from autograd's one device thread."""

from concurrent.futures import ThreadPoolExecutor

import torch

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import loss_of
from tests.twins import mlp


@on_simulated(1)
def test_each_thread_gets_the_run_that_it_has_alone():
    def train(model, count):
        torch.set_num_threads(1)  # A new thread has the default number, and would round its products otherwise.
        optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            for index in zerorng.microbatches(count) if count else [0]:
                loss_of(model, step, index).backward()
            optimizer.step()
            optimizer.zero_grad()
        return [param.tolist() for param in model.parameters()]

    counts = (0, 3)
    alone = [train(mlp().to(DEVICE), count) for count in counts]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, [mlp().to(DEVICE) for _ in counts], counts)) == alone
    torch.accelerator.synchronize()
