"""An optimizer on fewer ranks than the job has, as for the experts of a mixture."""

import math

import pytest
import torch
import torch.distributed as dist

import zerorng
from tests.ranks import on_ranks
from tests.twins import rank


@pytest.mark.filterwarnings("ignore:Step . has a non-finite gradient")
@on_ranks(2)
def test_a_backward_pass_divides_by_the_groups_size_and_a_loop_by_its_count_and_a_skip_is_the_groups_own():
    zerorng.init(1)
    own_group = [dist.new_group([each]) for each in range(2)][rank()]
    shared, expert = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizers = zerorng.optim.SGD([shared], lr=1.0), zerorng.optim.SGD([expert], lr=1.0, process_group=own_group)

    def step():
        before = shared.item(), expert.item()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return before[0] - shared.item(), before[1] - expert.item()

    (shared + expert).sum().backward()
    assert step() == (1.0, 1.0)
    for _ in zerorng.microbatches(4):
        (shared + expert).sum().backward()
    assert step() == (1.0, 0.5)  # Two of the four micro-batches reached this expert.
    (shared + expert * (math.nan if rank() else 1.0)).sum().backward()
    assert step() == (1.0, 0.0 if rank() else 1.0)
    assert [optimizer.last_step.skipped for optimizer in optimizers] == [False, rank() == 1]
