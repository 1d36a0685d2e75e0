"""The usual gradient takes the short way to the reduction, and nothing that happens during the pass loses one."""

import contextlib
import copy
import functools
import gc
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zerorng
from tests.ranks import on_ranks
from tests.twins import Twins, batch, loss_of, mlp
from zerorng._engine.engine import Engine


@on_ranks(2)
def test_only_the_first_gradient_of_a_pass_goes_the_long_way():
    twins = Twins()
    with mock.patch.object(Engine, "gradient_arrived", autospec=True, side_effect=Engine.gradient_arrived) as long_way:
        for _ in range(3):
            twins.backward()
            twins.step()
    assert long_way.call_count == 3


def with_a_hook_midway(model, hook):
    """A loss whose backward pass calls `hook` after the last layer's gradients, and before the first's."""
    hidden = model[:2](batch("input"))
    hidden.register_hook(lambda _: hook())
    return model[2:](hidden).square().mean()


def fail(model, _):
    raise MemoryError


def add_a_hook(model, _):
    def double(param):
        param.grad.mul_(2)
        handle.remove()

    handle = model[0].weight.register_post_accumulate_grad_hook(double)


def clear_and_run_a_pass(model, no_sync):
    """That ends the open reduction, and opens no other."""
    model[4].bias.grad = None
    with torch.enable_grad(), no_sync():
        model[2].bias.sum().backward()


def run_a_checkpointed_pass(model, _):
    with torch.enable_grad():
        checkpoint(model, batch("inner").requires_grad_(), use_reentrant=True).sum().backward()


@pytest.mark.parametrize("midway", [fail, add_a_hook, clear_and_run_a_pass, run_a_checkpointed_pass])
def test_the_gradients_are_torchs_whatever_happens_midway(midway):
    ours = mlp()
    plain = copy.deepcopy(ours)
    optimizer = zerorng.optim.SGD(ours.parameters(), lr=0.0)
    for model, no_sync in ((ours, optimizer.no_sync), (plain, contextlib.nullcontext)):
        loss_of(model, "a first pass").backward()
        model.zero_grad()
        with pytest.raises(MemoryError) if midway is fail else contextlib.nullcontext():
            with_a_hook_midway(model, functools.partial(midway, model, no_sync)).backward()
    for own, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad if own.grad is None else own.grad.clone(), expected.grad)
    optimizer.close()


@pytest.mark.parametrize("has_hooks", [False, True], ids=["the short way", "the long way"])
def test_another_threads_pass_may_come_at_any_call_in_the_hook(has_hooks):
    params = [torch.nn.Parameter(torch.zeros(4)) for _ in range(4)]
    optimizer = zerorng.optim.SGD(params, lr=1.0)
    for param in params if has_hooks else ():
        param.register_post_accumulate_grad_hook(lambda _: None)
    moment, calls = 0, 1
    while moment < calls:
        other, calls = threading.Thread(target=params[3].sum().backward), 0

        def switch(frame, event, _, other=other, moment=moment):
            nonlocal calls
            if frame.f_code.co_filename.endswith(("shortcut.py", "hooks.py", "slots.py")) and event != "c_call":
                calls += 1
                if calls == moment + 1:
                    other.start()
                    other.join(0.01)  # It ends by then, unless it has to wait for this thread.

        loss = torch.cat(params[:3]).sum()
        sys.setprofile(switch)
        try:
            loss.backward()
        finally:
            sys.setprofile(None)
        if other.ident is None:
            other.start()
        other.join(30)
        optimizer.step()
        optimizer.zero_grad()
        moment += 1
        assert torch.cat(params).tolist() == [-moment] * 16
    assert moment > 20
    optimizer.close()


def test_an_optimizer_that_is_dropped_after_a_failed_pass_is_freed_at_once():
    model = mlp()
    optimizer, weight = zerorng.optim.SGD(model.parameters(), lr=0.1), weakref.ref(model[4].weight)
    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            with_a_hook_midway(model, functools.partial(fail, None, None)).backward()
        del optimizer, model
        assert weight() is None
    finally:
        gc.enable()
