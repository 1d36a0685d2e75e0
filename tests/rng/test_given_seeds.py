"""A seed that the program gave is used, or the program is told."""

import copy
import random

import numpy as np
import pytest
import torch

import zerorng
from tests.rng.support import heard
from zerorng import rng
from zerorng._compat import cpu_generator


def build(name="AdamW", **options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Dropout(0.5))
    return model, getattr(zerorng.optim, name)(model.parameters(), lr=0.1, **options)


def train(model, optimizer, steps=2):
    masks = []
    for _ in range(steps):
        output = model(torch.ones(4))
        output.sum().backward()
        optimizer.step(), optimizer.zero_grad()
        masks.append(tuple(output.ne(0).tolist()))
    return masks


@pytest.mark.parametrize("seed", [0, 2**63 + 5])
@pytest.mark.parametrize("set_seed", [torch.manual_seed, rng.seed_all])
def test_a_seed_from_before_init_is_the_runs(set_seed, seed):
    set_seed(seed)
    zerorng.init()
    found = train(*build())
    zerorng.init(seed=seed)
    assert train(*build()) == found
    zerorng.init()
    assert rng.identity().seed != seed


def seed_numpy_and_draw(seed):
    np.random.seed(seed)
    np.random.permutation(1000)


def seed_python_and_draw(seed):
    random.seed(seed)
    random.random()


def test_numpys_seed_from_before_init_is_the_runs_if_torch_has_none(monkeypatch):
    monkeypatch.setattr(cpu_generator, "_SEED_AT_IMPORT", torch.manual_seed(2**60 + 1).initial_seed())
    np.random.seed(7)
    zerorng.init()
    assert rng.identity().seed == 7


@pytest.mark.parametrize("own_seed", [None, 5])
def test_pythons_and_numpys_draws_go_on_past_the_optimizer_if_they_are_the_same(own_seed):
    def draws(between):
        zerorng.init(seed=1, draws="same")
        if own_seed:
            random.seed(own_seed), np.random.seed(own_seed)
        first = random.random(), np.random.rand()
        between()
        return first, (random.random(), np.random.rand())

    with heard() as notices:
        assert draws(lambda: train(*build())) == draws(lambda: None)
    assert notices == []


def test_many_draws_before_the_optimizer_are_not_taken_for_a_seed():
    zerorng.init(seed=1)
    np.random.rand(3_000_000)
    with heard() as notices:
        build()
    assert notices == []


@pytest.mark.parametrize(
    ("set_seed", "call", "draws"),
    [
        (torch.manual_seed, "torch.manual_seed(5)", None),
        (torch.manual_seed, "torch.manual_seed(5)", "same"),
        (random.seed, "random.seed()", None),
        (np.random.seed, "np.random.seed(5)", None),
        (seed_python_and_draw, "random.seed()", None),
        (seed_numpy_and_draw, "np.random.seed()", None),
    ],
)
def test_a_seed_between_init_and_the_optimizer_is_told_of_unless_it_is_the_runs(set_seed, call, draws):
    for seed, expected in [(5, [f"{call} came after zerorng was seeded"]), (1, [])]:
        zerorng.init(seed=1, draws=draws)
        set_seed(seed)
        with heard() as notices:
            torch.nn.Dropout()(torch.ones(4))
            train(*build(), 3)
        assert [notice.partition(",")[0] for notice in notices] == expected


@pytest.mark.parametrize("draws", [None, "same", "different"])
def test_a_seed_after_the_optimizer_is_told_of_when_later_draws_ignore_it(draws):
    def notices_of(seeded_steps, dropout=True):
        zerorng.init(seed=1, draws=draws)
        model, optimizer = build()
        with heard() as notices:
            for step in range(4):
                if step in seeded_steps:
                    torch.manual_seed(5 + step)
                train(model.train(dropout), optimizer, 1)
        return notices

    (notice,) = notices_of([0])
    assert "torch.manual_seed(5)" in notice and "seed=1" in notice
    (notice,) = notices_of([2])
    assert "torch.manual_seed(7)" in notice
    assert notices_of(range(4)) == notices_of([0], dropout=False) == []


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_resetting_an_optimizer_goes_on_with_new_draws(name):
    zerorng.init(seed=1)
    masks = []
    for _ in range(2):  # The second is built in mid-run.
        model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Dropout(0.5))
        optimizer = zerorng.ShardedOptimizer(model.parameters(), getattr(torch.optim, name), lr=0.1)
        list(zerorng.microbatches(1))
        early = copy.deepcopy(optimizer.state_dict())
        for _ in range(3):
            optimizer.load_state_dict(early)
            masks += train(model, optimizer)
    assert len(set(masks)) == 12


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_going_back_to_a_trained_state_still_repeats(name):
    zerorng.init(seed=1)
    model, optimizer = build(name)
    train(model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    expected = train(model, optimizer)
    optimizer.load_state_dict(saved)
    assert train(model, optimizer) == expected
    with pytest.warns(RuntimeWarning, match="has been loaded before"):
        optimizer.load_state_dict(saved)
    for seed in (1, 2):  # The two cures.
        with heard() as notices:
            zerorng.init(seed=seed, keep_seed=True)
            optimizer.load_state_dict(saved)
            assert (train(model, optimizer) == expected) is (seed == 1)
        assert notices == []


@pytest.fixture
def loads(tmp_path):
    """Three ways to load a run of seed 7."""
    zerorng.init(seed=7)
    model, optimizer = build()
    train(model, optimizer)
    zerorng.save(tmp_path / "run", model=model, optimizer=optimizer)
    state = optimizer.state_dict()
    return [
        lambda model, optimizer: zerorng.load(tmp_path / "run", model=model, optimizer=optimizer),
        lambda model, optimizer: zerorng.load(tmp_path / "run", model=model),
        lambda model, optimizer: optimizer.load_state_dict(state),
    ]


@pytest.mark.parametrize(
    ("arguments", "expected", "is_told"),
    [
        ({"seed": 2}, (7, 2), True),
        ({"seed": 2, "keep_seed": True}, (2, 0), False),
        ({"seed": 7, "keep_seed": True}, (7, 2), False),
        ({"seed": 7}, (7, 2), False),
        ({}, (7, 2), False),
    ],
)
def test_loading_another_seed(loads, arguments, expected, is_told):
    for load in loads:
        zerorng.init(**arguments)
        objects = build()
        with heard() as notices:
            load(*objects), load(*objects)
        assert (rng.identity().seed, rng.identity().clock) == expected
        assert ["has seed 7, which replaces the seed=2" in notice for notice in notices] == [True] * is_told


def test_an_optimizers_seed_after_a_load_is_told_of(loads):
    model, _ = build()
    rng.reset()
    loads[1](model, None)
    with heard() as notices:
        build(seed=7), build(seed=3), build(seed=3)
    assert len(notices) == 1 and "seed=3 has no effect" in notices[0]


def test_keeping_no_seed_is_refused():
    with pytest.raises(ValueError, match="no seed to keep"):
        zerorng.init(keep_seed=True)


@pytest.mark.parametrize("bits", [31, 32])
def test_short_seeds(bits):
    rng.seed_all(1)
    before = torch.get_rng_state()
    for seeds in ([rng.seed_for(n, bits=bits) for n in range(64)], [rng.random_seed(bits=bits) for _ in range(64)]):
        assert max(seeds).bit_length() == bits and len(set(seeds)) > 60
        np.random.seed(max(seeds))
    assert rng.seed_for("x", bits=bits) == rng.seed_for("x") >> (63 - bits)
    assert torch.equal(torch.get_rng_state(), before)
    for bad in (0, 64, True, 31.0):
        with pytest.raises((ValueError, TypeError), match="bits="):
            rng.seed_for("x", bits=bad)
