"""A recomputation whose state is gone must raise: with another state its gradient would be wrong."""

import functools

import pytest
import torch

from tests.rng.support import forked, layout, train_as
from tests.rng.test_recomputation import assert_replayed, both_modes, forward, region
from zerorng import rng
from zerorng.rng import _hooks, _tokens

pytestmark = both_modes
CAPACITY = 32


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr(_tokens, "CAPACITY", CAPACITY)
    rng.reset()
    train_as()


def assert_refused(x, y):
    with pytest.raises(RuntimeError, match="can't be replayed"):
        y.sum().backward()
        assert torch.equal(x.grad, y), "The gradient is wrong."


def use_seeds(count):
    for seed in range(100, 100 + count):
        torch.manual_seed(seed)
        forked("tensor")


def test_a_state_that_is_forgotten_and_put_back_within_a_step(reentrant):
    state = torch.get_rng_state()
    early = forward(reentrant)
    for _ in range(CAPACITY):
        forked("tensor")
    torch.set_rng_state(state)
    assert_replayed(*forward(reentrant))
    assert_refused(*early)


@pytest.mark.parametrize("used_again", [False, True])
@pytest.mark.parametrize("cause", ["other seeds", "load", "reseed", "reset"])
def test_a_manual_seed_that_is_forgotten(reentrant, cause, used_again):
    torch.manual_seed(0)
    early = forward(reentrant)
    if cause == "other seeds":
        use_seeds(CAPACITY)
    elif cause == "load":
        _hooks.load_seed_and_clock(2, 5, layout())
    else:
        if cause == "reset":
            rng.reset()
        train_as(seed=2)
    if used_again:
        torch.manual_seed(0)
        assert_replayed(*forward(reentrant))
    assert_refused(*early)


def test_an_old_manual_seed_that_is_used_again_is_kept(reentrant):
    torch.manual_seed(0)
    forked("tensor")
    use_seeds(CAPACITY - 1)
    torch.manual_seed(0)
    pair = forward(reentrant)
    torch.manual_seed(1)
    forked("tensor")
    assert_replayed(*pair)


def test_new_manual_seeds_go_on_working_in_a_full_table(reentrant):
    def two_seeds(step, x):
        for seed in (2 * step, 2 * step + 1):
            torch.manual_seed(seed)
            x = x * (region(torch.ones(256)) + 1)
        return x

    for step in range(CAPACITY):
        assert_replayed(*forward(reentrant, functools.partial(two_seeds, step)))
        rng.advance()
