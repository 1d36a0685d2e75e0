"""The packed tables hold what an ordered dict would, in so little room that a long run's memory stays flat."""

import gc
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.rng.support import draw, forked, train_as
from zerorng import rng
from zerorng.nn import _keys, dropout
from zerorng.rng import _hooks, _tokens
from zerorng.rng._recent import RecentKeys, RecentStates
from zerorng.rng._streams import Coordinates, Interval, MaskCounter, TrackerState

both_modes = pytest.mark.parametrize("reentrant", [False, True])

KEYS = [0, 1, 2, 2**53, 2**53 + 1, 2**63, 2**64 - 2, 2**64 - 1]  # as floats, some would be equal
counts = st.sampled_from([0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**70])
texts = st.sampled_from(["", "ab", "0" * 64, "a1" * 32, "A1" * 32, "a1" * 33, "no key"])
states = st.builds(
    TrackerState,
    st.builds(Interval, st.sampled_from(KEYS), counts, st.none() | counts, st.booleans(), texts),
    st.builds(Coordinates, counts, counts),
    st.sampled_from(["dropout", "data"]),
    texts,
    st.sampled_from([(), (("data", 1),)]),
    st.sampled_from([(), (("data", "key"),)]),
    st.booleans(),
    st.none() | st.builds(MaskCounter, texts, counts),
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 5), st.lists(st.tuples(st.sampled_from(KEYS), states), min_size=8, max_size=20))
def test_the_most_recent_states_come_back_exactly(capacity, entries):
    table, expected = RecentStates(capacity), {}
    for key, state in entries:
        table.put(key, state)
        expected.pop(key, None)
        expected = dict([*expected.items(), (key, state)][-capacity:])
        assert repr([table.get(key) for key in KEYS]) == repr([expected.get(key) for key in KEYS])  # tokens hash it


def region(x):
    with rng.fork("tensor"):
        return dropout(x, 0.5)


def mask():
    return dropout(torch.ones(128), 0.5).tolist()


@pytest.mark.parametrize("manual_seeds", [False, True])
def test_steps_leave_nothing_behind_but_slots(manual_seeds, monkeypatch):
    def bytes_after(steps):
        for step in steps:
            _hooks.loop_started()
            _hooks.microbatch_started(0)
            if manual_seeds:
                torch.manual_seed(step)
            forked("data")
            _keys.next_key()
            _hooks.loop_finished()
            _hooks.step_finished()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    train_as()
    bytes_after([0])  # the first fork imports the compiler
    tracemalloc.start()
    try:
        monkeypatch.setattr(_keys, "_forward_keys", RecentKeys(_keys.CAPACITY))
        rng.reset()
        train_as()
        early, late = bytes_after(range(50)), bytes_after(range(50, 350))
    finally:
        tracemalloc.stop()
    assert late - early < 300 * 128  # a pointer for each of a step's six states; whole ones would take 3,000 bytes
    assert late < 1.5 * 2**20  # with the arrays at their full size, though most pages are not touched yet


@both_modes
def test_thousands_of_forks_between_a_forward_and_its_backward(reentrant):
    train_as()
    x = torch.ones(256, requires_grad=True)
    y = checkpoint(region, x, use_reentrant=reentrant)
    for _ in range(_tokens.CAPACITY // 2 - 2):
        with rng.fork("data"):
            pass
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_generator_state_of_many_steps_ago_gives_that_steps_numbers():
    train_as()
    mask()
    state = torch.get_rng_state()
    expected = mask(), forked("data"), draw(), mask()
    for _ in range(2000):
        rng.advance()
        _keys.next_key()
    torch.set_rng_state(state)
    assert (mask(), forked("data"), draw(), mask()) == expected
