"""`overlap_gather=True` on the simulated device: every reader waits, on whichever stream, and the host never does."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zerorng
from tests.simulated.device import DEVICE
from tests.simulated.launch import on_simulated
from tests.simulated.pair import Pair, loss_of, on_stream
from tests.simulated.watch import counting, take_races
from tests.twins import mlp, rank


class Net(nn.Module):
    """A tied weight, one that is used outside its module, and one that is not contiguous."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.body = nn.Linear(7, 64), nn.Sequential(*(nn.Linear(64, 64) for _ in range(2)))
        self.borrowed, self.turned = nn.Linear(64, 64, bias=False), nn.Parameter(torch.randn(64, 64).t() / 8)

    def forward(self, inputs):
        return F.linear(self.body(self.first(inputs)), self.borrowed.weight) @ self.turned @ self.first.weight


def overlapping(name="SGD", hyper=None, model=None, **options):
    return Pair(name, hyper, model or Net(), names_model=True, overlap_gather=True, max_chunk_bytes=2048, **options)


@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("NAdam", {}), ("AdamW", {"partition": "tensors"})])
@on_simulated(2)
def test_training(name, options):
    pair = overlapping(name, None if name == "SGD" else {"lr": 1e-3}, max_grad_norm=0.1, **options)
    pair.train()
    pair.check()


@on_simulated(2)
def test_the_host_never_waits():
    pair = overlapping(model=mlp(torch.bfloat16), max_grad_norm=0.1)
    pair.train(17)  # In the first steps, replicas are compared.
    with counting() as counts:
        pair.train(2)
    assert not counts.host_waits


@on_simulated(2)
def test_a_module_does_not_wait_for_later_weights():
    """The later weight's memory is read behind its guard's back, which must race."""
    pair = overlapping(model=nn.Sequential(nn.Linear(7, 64), *(nn.Linear(64, 64) for _ in range(3))))
    memory = pair.model[-1].weight.untyped_storage()
    pair.train(2)
    pair.model[0](torch.ones(7, device=DEVICE))
    assert not take_races()
    torch.empty(0, device=DEVICE).set_(memory).sum()
    assert take_races()


@on_simulated(2)
def test_readers_on_other_streams():
    pair, other = overlapping(), torch.Stream(DEVICE)
    average = [torch.zeros_like(param) for param in pair.model.parameters()]
    for _ in range(2):
        pair.train(1)
        other.wait_stream(torch.accelerator.current_stream())
        with other, torch.no_grad():
            torch._foreach_lerp_(average, list(pair.model.parameters()), 0.5)
        loss_of(pair.model, 0)  # The other stream has taken off the guards.
        torch.accelerator.current_stream().wait_stream(other)
    pair.train(1)
    with on_stream(torch.Stream(DEVICE)), torch.no_grad():
        loss_of(pair.model, 0)
    pair.check()


@on_simulated(2)
def test_two_steps_with_no_forward_pass_between():
    pair = overlapping()
    pair.backward()
    pair.optimizer.step(), pair.plain.step()
    pair.step()
    pair.check()


@on_simulated(2)
def test_saving_and_loading(tmp_path):
    pair = overlapping()
    pair.train(2)
    zerorng.save(tmp_path / "saved", model=pair.model, optimizer=pair.optimizer)
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step(), pair.optimizer.zero_grad()
    zerorng.load(tmp_path / "saved", model=pair.model, optimizer=pair.optimizer)
    pair.train(1)
    torch.testing.assert_close(pair.model.state_dict(), pair.plain_model.state_dict(), check_device=False)


@on_simulated(2)
def test_reading_the_gradient_after_the_step():
    pair = overlapping()
    for _ in range(3):
        pair.backward()
        pair.optimizer.step()
        pair.model.first.weight.grad.clone()
        pair.optimizer.zero_grad(), pair.step_plain()
    pair.check()


@on_simulated(2)
def test_a_cuda_stream_that_waited_only_for_the_step_reads_after_the_forward_pass():
    pair, other = overlapping(), torch.Stream(DEVICE)
    for _ in range(2):
        pair.train(1)
        with contextlib.suppress(Exception):  # How `torch.cuda.Stream.wait_stream` ends. There is no CUDA here.
            torch.cuda.Event.wait(None, other)
        other.wait_stream(torch.accelerator.current_stream())
        loss_of(pair.model, 0)
        with other:
            [param.clone() for param in pair.model.parameters()]
        torch.accelerator.current_stream().wait_stream(other)
