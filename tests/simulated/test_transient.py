"""On one accelerator, gradients take memory only from backward to `zero_grad()`, as in plain torch."""

import pytest
import torch
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair, inputs_for, loss_of
from tests.simulated.watch import counting


@on_simulated(1)
def test_the_peak_is_plain_torchs():
    """Activations take as much as the gradients. The plain-torch kernels' temporaries are ten tensors' worth."""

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
    plain = peak_and_rest(lambda params: torch.optim.AdamW(params, foreach=False))
    ours = peak_and_rest(zerorng.optim.AdamW)
    assert ours[0] <= plain[0] + 12 and ours[1] <= plain[1] + 4, (ours, plain)


@pytest.mark.parametrize("how", ["given", "viewed", "hooked", "assigned"])
@on_simulated(1)
def test_a_tensor_that_the_program_still_has_does_not_become_a_shard(how):
    zerorng.init(7, device=DEVICE)
    weight, kept = nn.Parameter(torch.zeros(300, device=DEVICE)), [torch.ones(300, device=DEVICE)]
    optimizer = zerorng.optim.SGD([weight], lr=1.0)
    if how == "assigned":
        weight.grad = kept[0]
    elif how == "hooked":
        hook = weight.register_post_accumulate_grad_hook(lambda param: kept.append(param.grad))
        (weight * 1).backward(torch.ones_like(weight))
        hook.remove()
    else:
        (weight if how == "given" else weight.view(3, 100)).backward(
            kept[0] if how == "given" else kept[0].view(3, 100)
        )
    weight.grad.mul_(0.5) if how != "assigned" else optimizer.full_grad(weight)
    (weight * 2).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    assert weight.unique().tolist() == [-3 if how == "assigned" else -2.5]
    assert kept[-1].unique().tolist() == [1]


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
