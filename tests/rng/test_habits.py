"""Scripts that count on draws that they won't get are told once, and correct ones hear nothing."""

import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, random_split

import zerorng
from tests.ranks import Pool, run_ranks
from tests.rng.support import draw_all, heard, layout
from zerorng import rng
from zerorng.rng import _hooks


@pytest.fixture(scope="module")
def pool():
    ranks = Pool(2)
    yield ranks
    ranks.close()


class Script:
    """The parts of a training script. Each case below puts them in some order."""

    def __init__(self, draws, path):
        zerorng.init(seed=1, draws=draws)
        self.model, self.path = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Dropout(0.5)), path

    def build(self, kind=zerorng.optim.SGD):
        self.optimizer = kind(self.model.parameters(), lr=0.1)

    def train(self, before=lambda: None, after=lambda: None, steps=4, looping=True):
        for _ in range(steps):
            before()
            for _ in zerorng.microbatches(3) if looping else range(1):
                self.model(torch.ones(4)).sum().backward()
            self.optimizer.step(), self.optimizer.zero_grad()
            after()

    def stock(self, **options):
        self.build(torch.optim.SGD)
        self.train(looping=False, **options)

    def resume(self, threads):
        zerorng.save(self.path, model=self.model)
        zerorng.init(seed=1)
        torch.set_num_threads(threads)
        self.build()
        zerorng.load(self.path, model=self.model)
        self.train()


def split(**options):
    return list(random_split(range(20), [10, 10], **options)[0])


def loader():
    return iter(DataLoader([0]))


def reseed():
    torch.manual_seed(8 + dist.get_rank())


def lazy_shuffle():
    return [(random.sample(range(9), 9), np.random.rand()) for _ in zerorng.microbatches(2)]


def noise():
    return torch.randn(3, 4)


def permute(length=50):
    return torch.randperm(length)


def shuffle(generator):
    generator.shuffle(list(range(500)))


def plain(script, *draws, **options):
    """Draws between building the optimizer and training with no loop over micro-batches."""
    script.build()
    for draw in draws:
        draw()
    script.train(looping=False, **options)


def jitter():
    return random.gauss(0, 1), np.random.randn(30)


SPLIT, STOCK, LOOP, THREADS = "random_split()", "plain torch optimizer", "before its zerorng.microbatches()", "thread"
CASES = {
    "a split below the optimizer": (None, SPLIT, lambda s: (s.build(), split(), split())),
    "a split after training": (None, SPLIT, lambda s: (s.build(), s.train(), split())),
    "a split above the optimizer": (None, None, lambda s: (split(), s.build(), s.train())),
    "a split with a generator": (None, None, lambda s: (s.build(), split(generator=rng.generator("split")))),
    "a split after a manual seed": (None, None, lambda s: (s.build(), torch.manual_seed(0), split())),
    "a split in a fork": (None, None, lambda s: (s.build(), rng.fork("shared")(split)(), rng.fork("data")(split)())),
    "a split, declared same": ("same", None, lambda s: (s.build(), split(), s.train())),
    "a split, declared different": ("different", None, lambda s: (s.build(), split(), s.train())),
    "a permutation below the optimizer": (None, "torch.randperm(50)", lambda s: plain(s, permute)),
    "one beside mixup": (None, "torch.randperm(50)", lambda s: plain(s, permute, before=lambda: permute(8))),
    "one for a later fold": (None, "torch.randperm(50)", lambda s: (plain(s), permute(), plain(s))),
    "mixup": (None, None, lambda s: (plain(s, before=permute), permute(3), s.train(looping=False))),
    "a shuffling loader": (None, None, lambda s: plain(s, lambda: list(DataLoader(range(50), shuffle=True)))),
    "a permutation, declared different": ("different", None, lambda s: plain(s, permute)),
    "Python's shuffle": (None, "Python's global", lambda s: plain(s, lambda: shuffle(random), before=jitter)),
    "NumPy's shuffle": (None, "NumPy's global", lambda s: plain(s, lambda: shuffle(np.random), before=jitter)),
    "NumPy's, for a later fold": (None, "NumPy's global", lambda s: (plain(s), shuffle(np.random), plain(s))),
    "a shuffle after a seed": (None, None, lambda s: plain(s, lambda: random.seed(0), lambda: shuffle(random))),
    "a shuffle, declared same": ("same", None, lambda s: plain(s, lambda: shuffle(np.random))),
    "augmentation that is a batch ahead": (None, None, lambda s: plain(s, jitter, before=jitter)),
    "stock optimizers": (None, STOCK, lambda s: s.stock()),
    "stock optimizers and no dropout": (None, None, lambda s: (s.model.eval(), s.stock(before=loader))),
    "stock optimizers that advance": (None, None, lambda s: s.stock(after=rng.advance)),
    "stock optimizers, declared same": ("same", None, lambda s: s.stock()),
    "stock optimizers, declared different": ("different", None, lambda s: s.stock()),
    "noise before the loop": (None, LOOP, lambda s: (s.build(), s.train(noise))),
    "a scalar before the loop": (None, LOOP, lambda s: (s.build(), s.train(lambda: torch.rand(()), steps=3))),
    "NumPy before the loop": (None, LOOP, lambda s: (s.build(), s.train(np.random.rand))),
    "noise, declared same": ("same", None, lambda s: (s.build(), s.train(noise))),
    "noise, declared different": ("different", None, lambda s: (s.build(), s.train(noise))),
    "shared noise": (None, None, lambda s: (s.build(), s.train(rng.fork("shared")(noise)))),
    "noise and no loop": (None, None, lambda s: (s.build(), s.train(noise, looping=False))),
    "a loader's iterator each step": (None, None, lambda s: (s.build(), s.train(loader))),
    "a sample now and then": (None, None, lambda s: (s.build(), noise(), s.train(), noise(), s.train())),
    "init after the optimizer": (None, "`init` stream", lambda s: (s.build(), zerorng.init(1), s.train(looping=False))),
    "that, then seed + rank": (None, None, lambda s: (s.build(), zerorng.init(1), reseed(), s.train(looping=False))),
    "a seeded generator in a loop": (None, "left as seeded", lambda s: (s.build(), random.seed(0), lazy_shuffle())),
    "one that no loop draws from": (None, None, lambda s: (s.build(), random.seed(0), s.train())),
    "unequal threads": (None, THREADS, lambda s: (torch.set_num_threads(1 + dist.get_rank()), s.build(), s.train())),
    "a resume with more threads": (None, THREADS, lambda s: (s.build(), s.train(), s.resume(2))),
    "a resume with as many": (None, None, lambda s: (s.build(), s.train(), s.resume(1))),
}


def play(name, path):
    torch.set_num_threads(1)
    draws, _, act = CASES[name]
    with heard() as notices:
        act(script := Script(draws, path))
    getattr(script.optimizer, "close", lambda: None)()
    return [notice for notice in notices if "model=" not in notice]


@pytest.mark.parametrize("name", CASES)
def test_notices(pool, name, tmp_path):
    first, second = pool.run(play, name, tmp_path / "run")
    words = CASES[name][1]
    assert [words in notice for notice in first if words] == [True] * bool(words) and len(first) == bool(words)
    assert second == []


def permutations():
    torch.manual_seed(0)
    own, out = torch.Generator().manual_seed(1), torch.empty(0, dtype=torch.int32)
    drawn = [torch.randperm(n, dtype=dtype) for n in (0, 1, 301) for dtype in (None, torch.int16, torch.float32)]
    drawn += [torch.randperm(9, generator=own), torch.randperm(9, generator=None), torch.randperm(9, out=out)]
    drawn.append(torch.randperm(9, dtype=torch.float64, requires_grad=True))
    return [(each.dtype, each.requires_grad, each.tolist()) for each in drawn]


def permutations_before_and_after_init():
    before = permutations()
    zerorng.init(seed=1)
    assert permutations() == before
    with pytest.raises(RuntimeError, match="must be non-negative"):
        torch.randperm(-1)


def test_watching_permutations_changes_none():
    run_ranks(2, permutations_before_and_after_init)


def seed_plus_rank(draws):
    torch.manual_seed(3 + dist.get_rank())
    with heard() as notices:
        zerorng.init(draws=draws)
    return rng.identity().seed, ['draws="different"' in notice for notice in notices]


def test_seeds_that_differed_before_init(pool):
    assert pool.run(seed_plus_rank, None) == [(3, [True]), (3, [])]
    assert pool.run(seed_plus_rank, "different") == [(3, []), (3, [])]


def train_with_host_draws():
    torch.set_num_threads(1)
    zerorng.init(seed=1, draws="same")
    model = torch.nn.Linear(4, 4)
    optimizer = zerorng.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        inputs = noise() * random.random()
        for index in zerorng.microbatches(3):
            model(inputs[index] * np.random.beta(1, 1) + random.gauss(0, 1)).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    optimizer.close()
    return model.weight.tolist(), draw_all()


def test_draws_in_and_before_a_loop_give_the_same_bits_on_any_replicas(pool):
    threads = torch.get_num_threads()
    try:
        assert pool.run(train_with_host_draws) == [train_with_host_draws()] * 2
    finally:
        torch.set_num_threads(threads)


def test_python_and_numpy_are_a_microbatchs_own_and_go_on_after_the_loop():
    def run(count):
        rng.seed_all(1, stream="dropout")
        found = [(json.dumps(rng.identity().as_dict()), draw_all()) for _ in zerorng.microbatches(count)]
        return found, draw_all()

    (one, after_one), (three, after_three) = run(1), run(3)
    assert one == three[:1] and after_one == after_three
    assert len({value for _, values in three for value in values}) == 9
    rng.seed_all(1, stream="dropout")
    assert draw_all()[1:] == after_one[1:]
    with rng.replay(json.loads(three[2][0])):
        assert draw_all() == three[2][1]


@pytest.mark.parametrize("drawn", [0, 3, 5000])
def test_generators_that_the_program_seeded_stay_its_own_in_a_loop_and_after_a_load(drawn):
    def run(act):
        rng.seed_all(1, stream="dropout")
        act()
        np.random.rand(drawn), random.getrandbits(32 * drawn)
        states = rng.gather_states()
        found = lazy_shuffle()
        rng.load_states(states)
        assert lazy_shuffle() == found
        return found

    own, own_numpy = random.Random(0), np.random.RandomState(0)
    own_numpy.rand(drawn), own.getrandbits(32 * drawn)
    expected = [(own.sample(range(9), 9), own_numpy.rand()) for _ in range(2)]
    assert run(lambda: (random.seed(0), np.random.seed(0))) == expected
    assert run(lambda: None) == run(lambda: (random.random(), np.random.randn()))


def test_generators_that_the_program_puts_back_at_a_resume_are_not_taken_for_seeded():
    rng.seed_all(1, stream="dropout")
    for _ in range(2):
        draw_all(), lazy_shuffle(), rng.advance()
    saved, python, numpy = _hooks.seed_and_clock(), random.getstate(), np.random.get_state()
    expected = lazy_shuffle()
    _hooks.start(2, layout())
    _hooks.load_seed_and_clock(*saved, layout())
    random.setstate(python), np.random.set_state(numpy)
    assert lazy_shuffle() == expected
