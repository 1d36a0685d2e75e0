import copy
import io
import random

import numpy as np
import pytest
import torch

from tests.rng.support import draw, draw_all, forked, layout, train_as
from zerorng import rng
from zerorng.rng import _hooks


def through_a_file(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True)


def future():
    now = [random.gauss(0, 1), np.random.randn(), torch.randn(1).item(), draw_all(), forked("noise"), forked("init")]
    rng.advance()
    return [*now, draw_all(), forked("noise"), forked("init"), rng.current_stream()]


def get_under_way():
    train_as(2**64 - 1, dp=1)
    rng.add_stream("noise", "replica", seed=4)
    future()


def mid_loop():
    _hooks.loop_started()
    _hooks.microbatch_started(2)
    forked("noise")


@pytest.mark.parametrize("then", [draw, mid_loop, lambda: torch.manual_seed(3), lambda: rng.switch("noise")])
@pytest.mark.filterwarnings("ignore:The optimizer.s seed=5 has no effect")
def test_every_generator_continues_and_saving_changes_nothing(then):
    get_under_way()
    then()
    expected = future()
    get_under_way()
    then()
    state = through_a_file(_hooks.local_state())
    assert future() == expected
    rng.reset()
    _hooks.load_local_state(state)
    _hooks.optimizer_built(5, layout(dp=1))
    assert future() == expected


def test_a_state_without_a_seed_restores_the_generators():
    state, expected = through_a_file(_hooks.local_state()), draw_all()
    _hooks.load_local_state(state)
    assert draw_all() == expected
    assert not _hooks.is_seeded()


def test_numpys_generator_may_be_another_kind():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        rng.seed_all(1)
        state, expected = through_a_file(_hooks.local_state()), draw_all()
        _hooks.load_local_state(state)
        assert draw_all() == expected
        rng.seed_all(1)
        assert draw_all() == expected
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.parametrize("load", [_hooks.load_local_state, _hooks.load_resharded_state])
def test_a_state_from_before_the_optimizer_does_not_put_replicas_back_on_init(load):
    _hooks.start(1, layout(dp=1))
    state = _hooks.local_state()
    _hooks.optimizer_built(None, layout(dp=1))
    expected = draw_all()
    load(state)
    assert draw_all() == expected


def paths(value, prefix=()):
    for name, item in value.items():
        yield (*prefix, name)
        if isinstance(item, dict) and name not in ("counts", "streams", "accelerator"):
            yield from paths(item, (*prefix, name))


def damaged_copies(state):
    for *parents, name in paths(state):
        for damage in ("missing", "type", "size"):
            broken = parent = copy.deepcopy(state)
            for step in parents:
                parent = parent[step]
            if damage == "missing" and name not in (
                "accelerator",
                "has_gauss",
                "gauss",
                "masks",
                "threads",
                "host_seeded",
            ):
                del parent[name]
            elif damage == "type" and name != "building":
                parent[name] = [[]]
            elif damage == "size" and isinstance(parent[name], torch.Tensor):
                parent[name] = parent[name][:100]
            else:
                continue
            yield broken
    yield from (None, [], state | {"format": 2}, state | {"torch": torch.zeros_like(state["torch"])})


def test_damage_is_refused_before_anything_changes():
    get_under_way()
    state = _hooks.local_state()
    train_as(2)
    expected = draw_all()
    train_as(2)
    for broken in damaged_copies(state):
        for use in (_hooks.check_local_state, _hooks.load_local_state, _hooks.load_resharded_state):
            with pytest.raises(ValueError, match="random state is damaged"):
                use(broken)
    assert (draw_all(), _hooks.seed_and_clock()) == (expected, (2, 0))


def test_resharding_is_repeatable_distinct_and_does_not_replay_the_start():
    def resumed(dp, tp=0):
        train_as(99, dp=dp, tp=tp)
        _hooks.load_resharded_state(state)
        return (*draw_all(), forked("noise"))

    train_as(1)
    rng.add_stream("noise", "replica")
    start = (*draw_all(), forked("noise"))
    rng.advance()
    state, next_draw = _hooks.local_state(), draw()
    values = [resumed(dp) for dp in range(3)]
    assert values == [resumed(dp, tp=1) for dp in range(3)]
    assert values[0][0] == next_draw
    assert len(set(start).union(*values)) == 16
