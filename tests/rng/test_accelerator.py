"""The accelerator's generator: on a stand-in that starts lazily as CUDA does, and on a real one where there is one."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.rng.support import draw, train_as
from zerorng import nn, rng
from zerorng.rng import _generators, _hooks


class LazyDevice:
    def __init__(self):
        self.generator, self.running = torch.Generator(), False

    def is_initialized(self):
        return self.running

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self):
        self.running = True
        return self.generator.get_state()

    def set_rng_state(self, state):
        self.generator.set_state(state)

    def draw(self):
        self.running = True
        return torch.randint(2**62, (), generator=self.generator).item()


def attach(monkeypatch, module, kind="cuda"):
    accelerator = module and _generators.Accelerator(kind, module)
    monkeypatch.setattr(_generators, "_built_in_accelerator", lambda: accelerator)
    return module


@pytest.fixture
def device(monkeypatch):
    yield attach(monkeypatch, LazyDevice())
    monkeypatch.undo()


def test_the_device_follows_the_streams(device):
    def run(**place):
        train_as(**place)
        values = [device.draw()]
        with rng.fork("tensor"):
            values.append(device.draw())
        values.append(device.draw())
        _hooks.step_finished()
        return [*values, device.draw()]

    first = run()
    assert len(set(first + run(dp=1))) == 8
    assert [a == b for a, b in zip(run(tp=1), first, strict=True)] == [True, False, True, True]
    train_as()
    assert [device.draw(), device.draw()] == [first[0], first[2]]


def test_a_mask_does_not_lose_the_seed_of_a_device_that_has_not_started(device):
    train_as()
    nn.dropout(torch.ones(1), 0.5)
    with rng.fork("data"):
        pass
    value = device.draw()
    train_as()
    assert device.draw() == value


def test_a_device_is_not_started_and_may_start_inside_a_fork(device):
    train_as()
    with rng.fork("data"), rng.seeded(3):
        _hooks.fingerprint()
    state = _hooks.local_state()
    assert not device.running
    with rng.fork("init", "model"):
        device.draw()
    value = device.draw()
    train_as()
    assert device.draw() == value
    _hooks.load_local_state(state)
    assert device.draw() == value


def test_drift_on_the_device_shows_and_its_state_is_restored(device):
    train_as()
    device.draw()
    digest, states = _hooks.fingerprint(), rng.gather_states()
    expected = device.draw()
    assert _hooks.fingerprint() != digest
    rng.load_states(states)
    assert device.draw() == expected


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("missing", "no accelerator state, so this process's cuda generator was not restored"),
        ("no device", "cuda generator was not restored: this process has no cuda device"),
        ("other device", "cuda generator was not restored: this process has no cuda device"),
        ("size", "cuda generator was not restored: it has 16 bytes"),
    ],
)
def test_loading_says_what_was_not_restored(device, monkeypatch, problem, message):
    train_as()
    device.draw()
    states, expected = rng.gather_states(), draw()
    if problem == "missing":
        states[0]["accelerator"] = None
    elif problem == "size":
        states[0]["accelerator"]["state"] = torch.zeros(16, dtype=torch.uint8)
    else:
        attach(monkeypatch, None if problem == "no device" else LazyDevice(), "xpu")
    with pytest.warns(RuntimeWarning, match=message):
        rng.load_states(states)
    assert draw() == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("reentrant", [False, True])
def test_on_cuda(reentrant):
    def region(x):
        with rng.fork("tensor"):
            x = F.dropout(x, 0.5)
        return F.dropout(x, 0.5)

    def mask():
        x = torch.ones(4096, device="cuda", requires_grad=True)
        y = checkpoint(region, x, use_reentrant=reentrant)
        rng.advance()
        y.sum().backward()
        assert torch.equal(x.grad, y)
        return tuple(y.tolist())

    train_as()
    first, state, second = mask(), _hooks.local_state(), mask()
    _hooks.load_local_state(state)
    assert mask() == second != first
    train_as(dp=1)
    assert mask() != first
    train_as()
    assert mask() == first
    assert torch.equal(*(torch.rand(4, device="cuda", generator=rng.generator(1, device="cuda")) for _ in range(2)))
