"""What zerorng assumes of torch's private interfaces."""

import gc
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

from tests.ranks import on_ranks
from zerorng._compat import autograd, callers, distributed, optimizers
from zerorng._compat.modules import live_modules


def test_the_end_of_the_outermost_backward_and_what_it_reaches():
    first, inner, unused = (torch.ones(1, requires_grad=True) for _ in range(3))
    events, ids = [], []

    def in_inner_pass(_):
        ids.append(autograd.backward_id())
        autograd.after_backward(lambda: events.append("end"))

    def in_outer_pass(_):
        ids.append(autograd.backward_id())
        events.append((autograd.will_get_gradient(first), autograd.will_get_gradient(unused)))

    inner.register_post_accumulate_grad_hook(in_inner_pass)
    (hidden := first * 2).register_hook(in_outer_pass)
    checkpoint(lambda x: x * inner, hidden, use_reentrant=True).backward()
    assert events == [(True, False), "end"]
    assert len({*ids, -1}) == 3 and autograd.backward_id() == -1


def test_a_step_without_hooks():
    weight, calls = torch.zeros(1, requires_grad=True), []
    weight.grad = torch.ones(1)
    with register_optimizer_step_pre_hook(lambda *_: calls.append("hook")):
        optimizers.step_without_hooks(torch.optim.SGD([weight], lr=1.0))
    assert (weight.item(), calls) == (-1.0, [])


def test_distributed_checkpoint_is_recognised_from_inside_a_state_dict_hook():
    model, seen = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(callers.distributed_checkpoint_options()))
    optimizer.state_dict()
    get_optimizer_state_dict(model, optimizer)
    assert seen[0] is None and seen[1].flatten_optimizer_state_dict is False
    assert len(optimizers.state_dict_hooks(optimizer, "state_dict_pre")) == 1


@on_ranks(2)
def test_groups():
    assert distributed.group_timeout(None) == timedelta(seconds=60)
    assert distributed.group_timeout(dist.new_group(timeout=timedelta(seconds=77))) == timedelta(seconds=77)
    group = distributed.unlisted_group("test", 1 - dist.get_rank(), 2, "cpu", timedelta(seconds=30))
    assert distributed.listed_group_count() == 2 and distributed.group_timeout(group) == timedelta(weeks=1)
    dist.broadcast(value := torch.tensor(dist.get_rank()), group_src=0, group=group)
    assert value.item() == 1


def test_the_search_for_modules_keeps_nothing_alive():
    gc.collect()
    gc.disable()
    try:
        module, other = torch.nn.Sequential(), torch.nn.Parameter(torch.ones(1))
        references = [weakref.ref(module), weakref.ref(other)]
        assert any(found is module for found in live_modules())
        del module, other
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
