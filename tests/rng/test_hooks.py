import dataclasses
import json

import pytest
import torch

from tests.rng.support import draw, draw_all, forked, layout, train_as
from zerorng import rng
from zerorng.rng import _hooks


def some():
    return [draw(), *(forked(name) for name in ("init", "dropout", "tensor", "data", "expert", "shared"))]


def loop(indices):
    _hooks.loop_started()
    draws = {}
    for index in indices:
        _hooks.microbatch_started(index)
        draws[index] = some()
    _hooks.loop_finished()
    return draws


def test_ranks_build_alike_and_then_replicas_part():
    def run(**place):
        _hooks.start(1, layout(**place))
        building = draw_all()
        assert rng.current_stream() == "init"
        _hooks.optimizer_built(None, layout(**place))
        assert rng.current_stream() == "dropout"
        return building, draw_all()

    first, other_replica = run(), run(rank=2, dp=1)
    assert run(rank=1, tp=1) == first
    assert other_replica[0] == first[0]
    assert len({*first[0], *first[1], *other_replica[1]}) == 9


def test_a_microbatch_depends_on_its_index_alone():
    train_as()
    expected = loop(range(4))
    for size in (2, 3, 5):
        for dp in range(size):
            train_as(rank=dp, dp=dp)
            for _ in range(dp):
                some()
            indices = range(dp, 4, size)
            assert loop(indices) == {index: expected[index] for index in indices}


def test_nothing_after_a_loop_depends_on_the_microbatches_run():
    afterwards = []
    for indices in ([], [0], [0, 1, 2]):
        train_as()
        loop(indices)
        afterwards.append(some())
    assert afterwards[0] == afterwards[1] == afterwards[2]


def test_loops_made_in_advance_do_not_share_draws():
    def run(indices):
        train_as()
        draws = []
        for _ in range(2):
            _hooks.loop_started()
        for _ in range(2):
            for index in indices:
                _hooks.microbatch_started(index)
                draws.append(draw())
            _hooks.loop_finished()
        return draws, draw()

    (inside, after), idle = run(range(2)), run([])
    assert len({*inside, after}) == 5
    assert idle == ([], after)


def test_an_unseeded_process_is_left_alone():
    torch.manual_seed(3)
    before = _hooks.local_state()
    _hooks.optimizer_built(None, layout())
    _hooks.loop_started()
    _hooks.microbatch_started(0)
    _hooks.loop_finished()
    _hooks.step_finished()
    digest = _hooks.fingerprint()
    after = _hooks.local_state()
    assert _hooks.seed_and_clock() is None
    assert torch.equal(after["torch"], before["torch"])
    assert torch.equal(after["python"]["words"], before["python"]["words"])
    draw()
    assert _hooks.fingerprint() != digest


def test_an_optimizers_seed_gives_the_run_that_init_would():
    _hooks.optimizer_built(1, layout(dp=1))
    values = draw_all(), some()
    train_as(dp=1)
    assert (draw_all(), some()) == values


def test_a_second_optimizer_changes_nothing():
    def run(second):
        train_as()
        _hooks.step_finished()
        some()
        second()
        return some(), draw_all(), _hooks.seed_and_clock()

    def refused():
        with pytest.raises(ValueError, match=r"seed=2.*already has seed 1"):
            _hooks.optimizer_built(2, layout())

    expected = run(lambda: None)
    assert run(lambda: _hooks.optimizer_built(1, layout(dp=3))) == expected
    assert run(refused) == expected
    assert run(lambda: _hooks.load_seed_and_clock(1, 1, layout())) == expected


def test_the_optimizer_places_a_tracker_seeded_before_the_process_group():
    rng.seed_all(1)
    _hooks.optimizer_built(None, layout(rank=3, dp=1, tp=1))
    values = draw_all(), some()
    train_as(rank=3, dp=1, tp=1)
    assert (draw_all(), some()) == values


@pytest.mark.parametrize("last", [_hooks.step_finished, lambda: loop([1])], ids=["step", "evaluation"])
@pytest.mark.parametrize("before", [rng.reset, lambda: _hooks.start(5, layout(dp=1)), lambda: train_as(1, dp=1)])
@pytest.mark.filterwarnings("ignore:The optimizer.s seed=77 has no effect")
def test_a_loaded_seed_and_clock_continue_the_run_and_win(before, last):
    train_as(dp=1)
    _hooks.step_finished()
    last()
    saved, expected = _hooks.seed_and_clock(), (some(), loop([1]))
    before()
    _hooks.load_seed_and_clock(*saved, layout(dp=1))
    _hooks.optimizer_built(77, layout(dp=1))
    assert (some(), loop([1])) == expected


@pytest.mark.parametrize("when", ["before", "first", "last", "after"])
@pytest.mark.parametrize(
    ("act", "drifts"),
    [
        (draw, True),
        (lambda: forked("data"), True),
        (lambda: forked("tensor"), False),
        (lambda: forked("data", 1), False),
    ],
)
def test_the_fingerprint_shows_drift_anywhere_in_the_step(when, act, drifts):
    def digests(tp):
        def at(point):
            if tp and point == when:
                act()

        train_as(rank=tp, tp=tp)
        at("before")
        _hooks.loop_started()
        for index, point in enumerate(["first", "last"]):
            _hooks.microbatch_started(index)
            at(point)
        _hooks.loop_finished()
        at("after")
        this_step = _hooks.fingerprint()
        _hooks.step_finished()
        return this_step, _hooks.fingerprint()

    (first, first_next), (second, second_next) = digests(0), digests(1)
    assert (first != second) == drifts
    assert first_next == second_next


def test_a_logged_identity_replays_its_microbatch_in_an_unseeded_process():
    train_as(2**64 - 1, rank=7, dp=1, pp=1, tp=1)
    rng.add_stream("noise", "tp")
    _hooks.step_finished()
    _hooks.loop_started()
    _hooks.microbatch_started(3)
    expected = some(), forked("noise")
    with rng.fork("tensor"):
        record = rng.identity()
    assert (record.seed, record.clock, record.microbatch, record.tp_rank) == (2**64 - 1, 2, 3, 1)
    assert record.stream_seeds == rng.streams()
    assert len({record, rng.identity()}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.clock = 0
    logged = json.loads(json.dumps(record.as_dict()))
    rng.reset()
    before = torch.get_rng_state()
    with rng.replay(logged):
        assert (some(), forked("noise")) == expected
        assert rng.identity() == record
    assert torch.equal(torch.get_rng_state(), before)
    for damage in ({"seed": 2**63}, {"stream_seeds": None}):
        with pytest.raises(ValueError, match="identity"), rng.replay(logged | damage):
            pass
    assert not _hooks.is_seeded()


@pytest.mark.parametrize("begin", [lambda: rng.seed_all(1), train_as, lambda: (train_as(), rng.advance())])
def test_replay_outside_a_loop_starts_at_the_step(begin):
    begin()
    expected = some()
    with rng.replay(rng.identity()):
        assert some() == expected
