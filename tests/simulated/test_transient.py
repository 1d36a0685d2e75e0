"""On one accelerator, gradients take memory only from backward to `zero_grad()`, as in plain torch."""

import gc

import pytest
import torch
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair, inputs_for, loss_of
from tests.simulated.watch import counting
from zerorng.comm._transports import choice


@on_simulated(1)
def test_the_peak_is_plain_torchs():
    """Activations take as much as the gradients. A chunk and the plain-torch kernels' temporaries come on top."""

    def peak_and_rest(make):
        with counting() as before:
            model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(60))).to(DEVICE)
        optimizer = make(model.parameters())
        for _ in range(2):
            with counting() as counts:
                model(inputs_for(model, shape=(64, 64))).sum().backward()
                optimizer.step(), optimizer.zero_grad()
        return [(size - before.live_bytes) / model[0].weight.nbytes for size in (counts.peak_bytes, counts.live_bytes)]

    zerorng.init(7, device=DEVICE)
    choice.default_chunk_bytes = lambda _: 64 * 64 * 4  # As on a GPU, a chunk is small beside the model.
    plain = peak_and_rest(lambda params: torch.optim.AdamW(params, foreach=False))
    ours = peak_and_rest(zerorng.optim.AdamW)
    assert ours[0] <= plain[0] + 12 and ours[1] <= plain[1] + 4, (ours, plain)


@on_simulated(1)
def test_zero_grad_frees_what_a_failed_pass_has_left():
    pair = Pair()
    pair.train(2)
    with counting() as before:
        hook = pair.model[0].weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(pair.model, 0).backward()
    hook.remove(), gc.collect()
    with counting() as after:
        pair.optimizer.zero_grad()
    assert after.live_bytes <= before.live_bytes
    pair.train(1)
    pair.check()


@on_simulated(1)
def test_a_gradient_that_is_kept_past_its_clear_and_unused_parameters():
    pair = Pair()
    pair.backward()
    kept, expected = pair.model[0].weight.grad, pair.masters[0].grad
    pair.step()
    pair.train(2, lambda model, _: loss_of(model[:1], pair.steps).backward())
    pair.train(1)
    torch.testing.assert_close(kept.clone().cpu(), expected)
    pair.check()
